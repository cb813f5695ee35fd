# A small 3D network on clips of moving MNIST digits, with its size and cost logged by layer.
_base_ = 'mnist_cnn.py'

model = dict(dims=3, widths=(8, 16))
train_dataloader = dict(dataset=dict(type='MovingDigits'), batch_size=32)
val_dataloader = dict(dataset=dict(type='MovingDigits'), batch_size=100)
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=2)
custom_hooks = [dict(type='ModelComplexityHook')]
