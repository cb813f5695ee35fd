# torchvision's Faster R-CNN learns, from scratch, to find a digit in a small scene. It needs the
# `examples` extra and torchvision.
model = dict(
    type='torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn',
    weights_backbone=None,
    num_classes=11,
    min_size=128,
    rpn_post_nms_top_n_train=32,
    rpn_post_nms_top_n_test=16,
)

scenes = dict(type='runner_pkg.examples.detection.DigitScenes')
lists = dict(type='list_collate')
train_dataloader = dict(
    dataset=dict(scenes, split='train', count=400), batch_size=4, collate_fn=lists
)
val_dataloader = dict(dataset=dict(scenes, split='test', count=48), batch_size=8, collate_fn=lists)
val_evaluator = dict(type='runner_pkg.examples.detection.Found')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-4))
train_cfg = dict(max_epochs=2)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
