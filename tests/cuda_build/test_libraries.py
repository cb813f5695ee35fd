"""Other libraries' models, from a config alone, against the Trainer or a hand-written loop."""

import copy

import pytest
import torch
from mmengine.evaluator import BaseMetric
from torch.utils.data import DataLoader

from runner_pkg import Runner
from runner_pkg.errors import InputError
from runner_pkg.state import sources

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]
IN_ORDER = dict(shuffle=False)
SENTENCES = ['fine', 'not at all what I had hoped for', 'a joy from start to end', 'dull'] * 3


def assert_same(first, second, atol=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


def by_trainer(model, folder, samples, collate, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=2,
        optim='sgd',
        max_grad_norm=0,
        save_strategy='no',
        report_to=[],
        use_cpu=True,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, collate, samples)
    trainer.get_train_dataloader = lambda: DataLoader(samples, 2, collate_fn=collate)
    trainer.train()
    return model


def test_lora_with_uneven_lengths_accumulates_and_schedules_as_under_the_trainer(tmp_path):
    import peft
    import transformers

    name = 'distilbert/distilgpt2'
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token='<|endoftext|>')
    samples = [dict(tokenizer(f'It was {each}')) for each in SENTENCES[:10]]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    base = dict(
        type='transformers.AutoModelForCausalLM.from_pretrained',
        pretrained_model_name_or_path=name,
        **dict.fromkeys(['resid_pdrop', 'embd_pdrop', 'attn_pdrop'], 0.0),
    )
    lora = dict(type='peft.LoraConfig', task_type='CAUSAL_LM', r=4, fan_in_fan_out=True)
    runner = Runner(
        dict(type='peft.get_peft_model', model=base, peft_config=lora),
        tmp_path / 'ours',
        device='cpu',
        train_dataloader=dict(IN_ORDER, dataset=samples, batch_size=2, collate_fn=collate),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05), accumulative_counts=5),
        param_scheduler=dict(
            type='transformers.get_cosine_schedule_with_warmup', num_warmup_steps=0
        ),
        train_cfg=dict(max_epochs=2),
        default_hooks=dict(checkpoint=None),
    )
    assert isinstance(runner.model, peft.PeftModel)
    # Without it, the Trainer counts GPT-2's first labels, which are never predicted.
    runner.model.get_base_model().loss_type = 'ForCausalLM'
    theirs = by_trainer(
        copy.deepcopy(runner.model),
        tmp_path / 'theirs',
        samples,
        collate,
        learning_rate=0.05,
        gradient_accumulation_steps=5,
        lr_scheduler_type='cosine',
    )
    assert_same(runner.train(), theirs, atol=1e-6)
    assert all(v.abs().max() > 1e-4 for k, v in theirs.named_parameters() if 'lora_B' in k)


def test_a_collator_gets_its_tokenizer_and_a_classifier_trains_with_dropout(tmp_path):
    import transformers

    source = dict(pretrained_model_name_or_path='distilbert/distilbert-base-uncased')
    tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    samples = [dict(tokenizer(each), label=index % 2) for index, each in enumerate(SENTENCES)]
    collate = dict(
        type='transformers.DataCollatorWithPadding',
        tokenizer=dict(source, type='transformers.AutoTokenizer.from_pretrained'),
    )
    loader = dict(IN_ORDER, dataset=samples, batch_size=4, collate_fn=collate)
    runner = Runner(
        dict(source, type='transformers.AutoModelForSequenceClassification.from_pretrained'),
        tmp_path,
        device='cpu',
        train_dataloader=loader,
        val_dataloader=dict(loader, batch_size=5),
        val_evaluator=dict(type='Accuracy'),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        train_cfg=dict(max_epochs=1),
        default_hooks=dict(checkpoint=None),
    )
    modes = []
    runner.model.dropout.register_forward_hook(lambda layer, *_: modes.append(layer.training))
    model = runner.train()
    assert modes == [True] * 3 + [False] * 3
    whole = transformers.DataCollatorWithPadding(tokenizer)(samples)
    output = model.eval()(**whole)
    right = 100 * (output.logits.argmax(1) == whole['labels']).float().mean().item()
    expected = {'loss': output.loss.item(), 'accuracy/top1': right}
    assert runner.val() == pytest.approx(expected, rel=1e-5)


def test_timms_optimizer_factory_gets_the_model(tmp_path):
    import timm.optim

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3))
    batch, options = (torch.randn(8, 4), torch.arange(8) % 3), dict(opt='lamb', weight_decay=0.5)
    ours = Runner(
        copy.deepcopy(model),
        tmp_path,
        device='cpu',
        loss=dict(type='CrossEntropyLoss'),
        train_dataloader=DataLoader([batch], batch_size=None),
        optim_wrapper=dict(optimizer=dict(options, type='timm.optim.create_optimizer_v2', lr=0.1)),
        train_cfg=dict(max_epochs=3),
    ).train()
    optimizer = timm.optim.create_optimizer_v2(model, lr=0.1, **options)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
    assert_same(ours, model)


class Boxes(BaseMetric):
    default_prefix = 'boxes'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        self.seen = list(results)
        return {'images': len(results)}


def test_a_detector_trains_on_its_dict_of_losses_and_a_metric_gets_its_boxes(tmp_path):
    torch.manual_seed(0)
    target = {'boxes': torch.tensor([[20.0, 30, 120, 150]]), 'labels': torch.tensor([1])}
    samples = [(torch.rand(3, 160, 160 + 8 * index), target) for index in range(4)]
    loader = dict(IN_ORDER, dataset=samples, batch_size=2, collate_fn=dict(type='list_collate'))
    metric = Boxes()
    runner = Runner(
        dict(
            type='torchvision.models.detection.ssdlite320_mobilenet_v3_large',
            weights_backbone=None,
            num_classes=2,
        ),
        tmp_path,
        device='cpu',
        train_dataloader=loader,
        val_dataloader=loader,
        val_evaluator=[metric],
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        train_cfg=dict(max_epochs=1),
    )
    model = copy.deepcopy(runner.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for pair in (samples[:2], samples[2:]):
        optimizer.zero_grad()
        sum(model(*map(list, zip(*pair, strict=True))).values()).backward()
        optimizer.step()
    assert_same(runner.train(), model)
    expected = model.eval()([image for image, _ in samples[:2]])
    torch.testing.assert_close([each['pred'] for each in metric.seen[:2]], expected)
    torch.testing.assert_close([each['target'] for each in metric.seen], [target] * 4)


@pytest.mark.parametrize('dora', [False, True])
def test_an_exported_adapter_loads_in_peft_and_with_load_from(tmp_path, dora):
    import peft
    import transformers

    name = 'distilbert/distilbert-base-uncased'
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    samples = [dict(tokenizer(each), label=index % 2) for index, each in enumerate(SENTENCES)]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(samples, 6, collate_fn=collate)

    def base():
        return transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def runner_of(folder, alpha=16, **settings):
        lora = peft.LoraConfig(
            task_type='SEQ_CLS', lora_alpha=alpha, target_modules=['q_lin'], use_dora=dora
        )
        model = peft.get_peft_model(base(), lora)
        return Runner(model, tmp_path / folder, device='cpu', test_dataloader=loader, **settings)

    runner = runner_of(
        'run',
        train_dataloader=loader,
        optim_wrapper=dict(optimizer=dict(type='Adam', lr=0.01)),
        train_cfg=dict(max_epochs=1),
        default_hooks=dict(checkpoint=None),
        custom_hooks=[dict(type='ExportHook', format='pretrained')],
    )
    runner.train()
    expected, folder = runner.test()['loss'], str(tmp_path / 'run/pretrained')
    reloaded = peft.PeftModel.from_pretrained(base(), folder).eval()
    assert reloaded(**collate(samples)).loss.item() == pytest.approx(expected, rel=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(folder)('dull') == tokenizer('dull')
    assert runner_of('again', load_from=folder).test()['loss'] == expected
    with pytest.raises(InputError, match='lora_alpha=16, and the model lora_alpha=8'):
        runner_of('other', alpha=8, load_from=folder).test()
    with pytest.raises(InputError, match='holds an adapter, and the model has none'):
        Runner(base(), tmp_path / 'bare', device='cpu').load_checkpoint(folder)


def test_torchvision_names_lead_to_its_own_urls(monkeypatch):
    from torchvision.models import ResNet50_Weights

    monkeypatch.setattr(sources, '_download', lambda url: url)
    assert sources.fetch('torchvision://resnet50') == ResNet50_Weights.IMAGENET1K_V1.url
    newer = sources.fetch('torchvision://resnet50.IMAGENET1K_V2')
    assert newer == ResNet50_Weights.IMAGENET1K_V2.url
    with pytest.raises(InputError, match='Did you mean'):
        sources.fetch('torchvision://resnet5O')


@pytest.mark.parametrize('family', ['Bart', 'Llama'])
def test_validation_counts_the_labels_that_a_causal_model_predicts(tmp_path, family):
    import transformers

    sizes = dict(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, decoder_layers=1)
    if family == 'Llama':
        del sizes['decoder_layers']
    config = getattr(transformers, f'{family}Config')(vocab_size=20, **sizes)
    torch.manual_seed(0)
    model, tokens = (
        getattr(transformers, f'{family}ForCausalLM')(config),
        torch.randint(3, 20, (3, 8)),
    )
    labels = tokens.masked_fill(torch.arange(8) >= torch.tensor([[2], [8], [3]]), -100)
    samples = [dict(input_ids=x, labels=y) for x, y in zip(tokens, labels, strict=True)]
    loss = Runner(model, tmp_path, device='cpu', val_dataloader=DataLoader(samples)).val()['loss']
    assert loss == pytest.approx(model(input_ids=tokens, labels=labels).loss.item(), rel=1e-6)
