_base_ = ['resnet.py']

custom_imports = dict(imports=['slow_transform'])
train_dataloader = dict(
    dataset=dict(
        pipeline=[dict(type='LoadImageFromFile'), dict(type='Dawdle'), dict(type='PackInputs')]
    )
)
