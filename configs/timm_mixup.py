# finetune_timm.py with random transforms and mixup.
_base_ = 'finetune_timm.py'

shift = dict(type='torchvision.transforms.v2.RandomAffine', degrees=10, translate=(0.1, 0.1))
augment = dict(type='torchvision.transforms.v2.Compose', transforms=[shift, *_base_.transforms])
train_dataloader = dict(dataset=dict(transforms=[augment]))

custom_step = dict(
    type='runner_pkg.examples.mixup.mixup_step',
    mix=dict(type='timm.data.Mixup', mixup_alpha=0.2, num_classes=_base_.num_classes),
)
