_base_ = ['mmdet::detr/detr_r18_8xb2-500e_coco.py']

model = dict(
    num_queries=5,
    backbone=dict(init_cfg=None, base_channels=8),
    neck=dict(in_channels=[64]),
    encoder=dict(num_layers=1),
    decoder=dict(num_layers=1),
    bbox_head=dict(num_classes=10),
    test_cfg=dict(max_per_img=5),
)
digits = dict(
    data_root='data/digits',
    ann_file='coco.json',
    data_prefix=dict(img='images'),
    metainfo=dict(classes=tuple('0123456789')),
    pipeline=[
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='Resize', scale=(64, 64)),
        dict(type='PackDetInputs'),
    ],
)
train_dataloader = dict(dataset=digits, batch_size=8, num_workers=1)
val_dataloader = dict(dataset=digits, batch_size=8, num_workers=1)
val_evaluator = dict(ann_file='data/digits/coco.json')
train_cfg = dict(max_epochs=2, val_interval=2)
default_hooks = dict(logger=dict(interval=2))
randomness = dict(seed=0)
