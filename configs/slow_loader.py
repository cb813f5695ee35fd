# The MNIST run with a costly augmentation and no loader workers. Train it to see a finding, and
# run `runner-pkg tune` on it to measure the fix.
_base_ = 'mnist_cnn.py'

model = dict(widths=(16, 32))
train_dataloader = dict(dataset=dict(transforms=[dict(type='ElasticDistortion', passes=2)]))
train_cfg = dict(max_epochs=2)
custom_hooks = []
