# Fine-tunes DistilGPT-2 on the Python manual, with no wrapper class. It needs the `transformers`
# extra, and downloads the model (350 MB) on its first run.
custom_imports = dict(imports=['runner_pkg.examples', 'transformers'])
name = 'distilbert/distilgpt2'
text_file = None

model = dict(
    type='transformers.AutoModelForCausalLM.from_pretrained', pretrained_model_name_or_path=name
)
# The embeddings, which the output layer shares, and the first three of the six blocks.
freeze = ['transformer.wte', 'transformer.wpe', 'transformer.h.[012]']

windows = dict(type='TextWindows', path=text_file, tokenizer=name, length=64)
train_dataloader = dict(
    dataset=dict(windows, split='train'), sampler=dict(type='InfiniteSampler'), batch_size=4
)
val_dataloader = dict(dataset=dict(windows, split='val'), batch_size=4, num_batch_per_epoch=5)
test_dataloader = dict(dataset=dict(windows, split='val'), batch_size=4)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=2e-4), clip_grad=dict(max_norm=1.0))
param_scheduler = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=5)
train_cfg = dict(by_epoch=False, max_iters=40, val_interval=20)
randomness = dict(seed=0)

default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=20, max_keep_ckpts=1)
)
