# T5 learns to rewrite dates, and is scored on the text that it generates. It needs the
# `transformers` extra, and downloads the model (240 MB) on its first run.
name = 'google-t5/t5-small'
examples = 'runner_pkg.examples.seq2seq'

model = dict(
    type='transformers.AutoModelForSeq2SeqLM.from_pretrained', pretrained_model_name_or_path=name
)
tokenizer = dict(
    type='transformers.AutoTokenizer.from_pretrained', pretrained_model_name_or_path=name
)
dates = dict(type=f'{examples}.dates', tokenizer=tokenizer)
padding = dict(type='transformers.DataCollatorForSeq2Seq', tokenizer=tokenizer)
train_dataloader = dict(
    dataset=dict(dates, split='train', size=640), batch_size=16, collate_fn=padding
)
val_dataloader = dict(dataset=dict(dates, split='val', size=64), batch_size=32, collate_fn=padding)

eval_step = dict(type=f'{examples}.generate', tokenizer=tokenizer)
val_evaluator = dict(type=f'{examples}.exact_match')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=1e-3), clip_grad=dict(max_norm=1.0))
train_cfg = dict(max_epochs=2)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1, save_best='exact_match', rule='greater'))
