# DistilBERT learns which of two chapters of the Python manual a paragraph is from. It needs the
# `transformers` extra, and downloads the model (270 MB) on its first run.
source = dict(pretrained_model_name_or_path='distilbert/distilbert-base-uncased')
tokenizer = dict(source, type='transformers.AutoTokenizer.from_pretrained')
model = dict(
    source, type='transformers.AutoModelForSequenceClassification.from_pretrained', num_labels=2
)

paragraphs = dict(type='runner_pkg.examples.text.paragraphs_by_topic', tokenizer=tokenizer)
padding = dict(type='transformers.DataCollatorWithPadding', tokenizer=tokenizer)
train_dataloader = dict(dataset=dict(paragraphs, split='train'), batch_size=8, collate_fn=padding)
val_dataloader = dict(dataset=dict(paragraphs, split='val'), batch_size=16, collate_fn=padding)
val_evaluator = dict(type='Accuracy')

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=5e-5), clip_grad=dict(max_norm=1.0))
param_scheduler = dict(type='transformers.get_linear_schedule_with_warmup', num_warmup_steps=2)
train_cfg = dict(max_epochs=2)
randomness = dict(seed=0)

default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
custom_hooks = [dict(type='ExportHook', format='pretrained')]
