_base_ = ['mmpretrain::resnet/resnet18_8xb16_cifar10.py']

model = dict(backbone=dict(stem_channels=8, base_channels=8), head=dict(in_channels=64))
digits = dict(
    _delete_=True,
    type='CustomDataset',
    data_root='data/digits/classes',
    pipeline=[dict(type='LoadImageFromFile'), dict(type='PackInputs')],
)
train_dataloader = dict(dataset=digits, num_workers=0)
val_dataloader = dict(dataset=digits, num_workers=0)
optim_wrapper = dict(optimizer=dict(lr=0.02))
train_cfg = dict(max_epochs=10, val_interval=10)
default_hooks = dict(logger=dict(interval=2), checkpoint=dict(interval=10))
randomness = dict(seed=0)
