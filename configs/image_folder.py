# Your own images, in a folder for each class:
#   python tools/train.py configs/image_folder.py --cfg-options data_root=photos num_classes=3
custom_imports = dict(imports=['runner_pkg.examples'])
data_root = None
num_classes = 10

model = dict(type='SmallCnn', in_channels=3, widths=(32, 64, 64), num_classes=num_classes)
loss = dict(type='CrossEntropyLoss')

images = dict(type='ImageFolders', data_root=data_root, num_classes=num_classes, size=56)
train_dataloader = dict(
    dataset=dict(images, split='train', transforms=[dict(type='RandomShift', pixels=3)]),
    batch_size=32,
)
val_dataloader = test_dataloader = dict(dataset=dict(images, split='val'), batch_size=64)
val_evaluator = test_evaluator = dict(type='Accuracy')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=1e-3))
param_scheduler = dict(type='CosineAnnealingLR', by_epoch=True, convert_to_iter_based=True)
train_cfg = dict(by_epoch=True, max_epochs=10)
randomness = dict(seed=0)

default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=2, save_best='accuracy/top1')
)
