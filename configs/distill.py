# A narrow CNN learns from the model that mnist_cnn.py trains. Run that config first.
custom_imports = dict(imports=['runner_pkg.examples'])
teacher_weights = 'work_dirs/mnist_cnn/epoch_6.pth'

model = dict(
    type='runner_pkg.examples.distillation.Distiller',
    student=dict(type='SmallCnn', widths=(4, 8)),
    teacher=dict(type='SmallCnn', widths=(32, 64)),
    teacher_weights=teacher_weights,
)
train_dataloader = dict(dataset=dict(type='MnistDigits', split='train'), batch_size=64)
val_dataloader = dict(dataset=dict(type='MnistDigits', split='test'), batch_size=250)
val_evaluator = dict(type='Accuracy')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-3))
train_cfg = dict(max_epochs=4)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
