# A small byte-level language model, trained by iterations on the Python manual.
# For your own text: --cfg-options text_file=book.txt
custom_imports = dict(imports=['runner_pkg.examples'])
text_file = None

model = dict(type='SmallTransformer', width=96, layers=2, length=64)

windows = dict(type='TextWindows', path=text_file, length=64)
train_dataloader = dict(
    dataset=dict(windows, split='train'), sampler=dict(type='InfiniteSampler'), batch_size=16
)
val_dataloader = test_dataloader = dict(dataset=dict(windows, split='val'), batch_size=32)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-3), clip_grad=dict(max_norm=1.0))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
train_cfg = dict(by_epoch=False, max_iters=600, val_interval=200)
randomness = dict(seed=0)

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50),
    checkpoint=dict(
        type='CheckpointHook', by_epoch=False, interval=200, max_keep_ckpts=2, save_best='loss'
    ),
)
