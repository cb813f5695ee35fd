# A byte-level language model on a packed stream of the Python manual, or of `text_file`. Muon, from
# torch 2.9 on, trains the blocks' matrices, and AdamW the rest.
custom_imports = dict(imports=['runner_pkg.examples'])
examples = 'runner_pkg.examples.packing'
text_file = None

model = dict(type='SmallTransformer', width=96, layers=2, length=64)

documents = dict(type=f'{examples}.paragraphs', path=text_file)
stream = dict(type=f'{examples}.PackedStream', length=64)
train_dataloader = dict(
    dataset=dict(stream, documents=dict(documents, split='train'), shuffle=True), batch_size=16
)
val_dataloader = dict(
    dataset=dict(stream, documents=dict(documents, split='val'), shuffle=False), batch_size=32
)

optim_wrapper = dict(
    optimizer=[
        dict(type='Muon', lr=0.02, params=['blocks.*weight', '!*.norm?']),
        dict(type='AdamW', lr=3e-3),
    ],
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type='CosineAnnealingLR', by_epoch=False)
train_cfg = dict(max_iters=600, val_interval=200)
randomness = dict(seed=0)

default_hooks = dict(logger=dict(interval=50), checkpoint=dict(interval=200, max_keep_ckpts=1))
custom_hooks = [dict(type=f'{examples}.TokensPerSecond', interval=50)]
