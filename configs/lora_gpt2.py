# LoRA on DistilGPT-2, on the Python manual or on `text_file`. It needs the `transformers` extra
# and peft, and downloads the model (350 MB) on its first run.
custom_imports = dict(imports=['runner_pkg.examples'])
name = 'distilbert/distilgpt2'
text_file = None

model = dict(
    type='peft.get_peft_model',
    model=dict(
        type='transformers.AutoModelForCausalLM.from_pretrained', pretrained_model_name_or_path=name
    ),
    peft_config=dict(type='peft.LoraConfig', task_type='CAUSAL_LM', r=8, fan_in_fan_out=True),
)

windows = dict(type='TextWindows', path=text_file, tokenizer=name, length=64)
train_dataloader = dict(dataset=dict(windows, split='train'), batch_size=2)
val_dataloader = dict(dataset=dict(windows, split='val'), batch_size=4, num_batch_per_epoch=5)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=2e-3), accumulative_counts=2)
param_scheduler = dict(type='transformers.get_cosine_schedule_with_warmup', num_warmup_steps=1)
train_cfg = dict(max_iters=80, val_interval=40)
randomness = dict(seed=0)

save_frozen = False
custom_hooks = [dict(type='ExportHook', format='pretrained')]
