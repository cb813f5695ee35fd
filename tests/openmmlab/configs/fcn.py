_base_ = ['mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py']

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(32, 32)),
    backbone=dict(stem_channels=8, base_channels=8),
    decode_head=dict(in_channels=64, channels=16, num_classes=2),
    auxiliary_head=dict(in_channels=32, channels=8, num_classes=2),
)
digits = dict(
    _delete_=True,
    type='BaseSegDataset',
    data_root='data/digits',
    data_prefix=dict(img_path='images', seg_map_path='masks'),
    img_suffix='.png',
    metainfo=dict(classes=('paper', 'ink'), palette=[[0, 0, 0], [255, 255, 255]]),
    pipeline=[
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='PackSegInputs'),
    ],
)
train_dataloader = dict(dataset=digits, batch_size=8, num_workers=1)
val_dataloader = dict(dataset=digits, num_workers=1)
train_cfg = dict(max_iters=60, val_interval=60)
default_hooks = dict(logger=dict(interval=10))
randomness = dict(seed=0)
