"""One contender on one recipe, for benchmarks/recipes.py: recipe_loops.py RECIPE CONTENDER FOLDER

All get the same model, data, optimizer and schedule. All validate and save as often as the recipe
says, each in its own way, and export a model of transformers at the end.
"""

import json
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, default_collate

CONFIGS = Path(__file__).parents[1] / 'configs'
marks = {}


@contextmanager
def marked(name):
    began = time.time()
    yield
    marks[name] = began, time.time()


@dataclass
class Job:
    """`model` returns its `loss` and its `logits`. `steps` are batches, in each of the `rounds`,
    which end with a validation."""

    model: torch.nn.Module
    train: Any
    val: Any
    batch_sizes: tuple[int, int]
    lr: float
    schedule: Any
    rounds: int
    steps: int
    collate: Any = default_collate
    accumulation: int = 1
    clip: float = 0.0
    saves_each_round: bool = True

    def optimizer_and_schedule(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.lr)
        return optimizer, self.schedule(optimizer, self.rounds * self.steps // self.accumulation)

    def loaders(self):
        train = DataLoader(self.train, self.batch_sizes[0], shuffle=True, collate_fn=self.collate)
        return train, DataLoader(self.val, self.batch_sizes[1], collate_fn=self.collate)

    def export(self, folder):
        for part in (self.model, getattr(self.collate, 'tokenizer', None)):
            if hasattr(part, 'save_pretrained'):
                part.save_pretrained(folder / 'pretrained')


def distilbert_classify():
    import transformers

    with marked('our_imports'):
        from runner_pkg.examples.text import paragraphs_by_topic
    name = 'distilbert/distilbert-base-uncased'
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, val = (paragraphs_by_topic(tokenizer, split) for split in ('train', 'val'))
    return Job(
        transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
        *(train, val, (8, 16), 5e-5),
        lambda optimizer, total: transformers.get_linear_schedule_with_warmup(optimizer, 2, total),
        rounds=2,
        steps=-(-len(train) // 8),
        collate=transformers.DataCollatorWithPadding(tokenizer),
        clip=1.0,
    )


def lora_gpt2():
    import peft
    import transformers

    with marked('our_imports'):
        from runner_pkg.examples.text import TextWindows
    name = 'distilbert/distilgpt2'
    lora = peft.LoraConfig(task_type='CAUSAL_LM', r=8, fan_in_fan_out=True)
    train, val = (TextWindows(split=split, tokenizer=name) for split in ('train', 'val'))
    return Job(
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora),
        *(train, Subset(val, range(20)), (2, 4), 2e-3),
        lambda optimizer, total: transformers.get_cosine_schedule_with_warmup(optimizer, 1, total),
        rounds=2,
        steps=40,
        accumulation=2,
        saves_each_round=False,
    )


class Mixed(torch.nn.Module):
    def __init__(self, net, mix):
        super().__init__()
        self.net, self.mix = net, mix

    def forward(self, images, labels):
        images, target = self.mix(images, labels) if self.training else (images, labels)
        logits = self.net(images)
        return {'loss': torch.nn.functional.cross_entropy(logits, target), 'logits': logits}


def named_fields(samples):
    return dict(zip(('images', 'labels'), default_collate(samples), strict=True))


def timm_mixup():
    import timm.data
    from torchvision.transforms import v2

    with marked('our_imports'):
        from runner_pkg.examples.mnist import MnistDigits
    plain = [v2.Resize(64), v2.RGB(), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    train = MnistDigits('train', transforms=[v2.Compose([v2.RandomAffine(10, (0.1, 0.1)), *plain])])
    net = timm.create_model('hf-hub:timm/resnet18.a1_in1k', pretrained=True, num_classes=10)
    return Job(
        Mixed(net, timm.data.Mixup(mixup_alpha=0.2, num_classes=10)),
        *(train, MnistDigits('test', transforms=plain), (32, 100), 1e-3),
        torch.optim.lr_scheduler.CosineAnnealingLR,
        rounds=2,
        steps=125,
        collate=named_fields,
    )


def by_hand(make, folder):
    job = make()
    model, (train, val) = job.model, job.loaders()
    optimizer, schedule = job.optimizer_and_schedule()
    with marked('training'):
        for number in range(1, job.rounds + 1):
            model.train()
            for step, batch in zip(range(1, job.steps + 1), train, strict=False):
                (model(**batch)['loss'] / job.accumulation).backward()
                if step % job.accumulation == 0:
                    if job.clip:
                        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
            model.eval()
            with torch.no_grad():
                total = sum(model(**batch)['loss'] * len(batch['labels']) for batch in val)
            if job.saves_each_round or number == job.rounds:
                frozen = {
                    k
                    for k, v in model.named_parameters(remove_duplicate=False)
                    if not v.requires_grad
                }
                weights = {k: v for k, v in model.state_dict().items() if k not in frozen}
                torch.save([weights, optimizer.state_dict()], folder / f'{number}.pth')
                (folder / f'{number - 1}.pth').unlink(missing_ok=True)
        job.export(folder)
    return float(total) / len(job.val)


def lightning(make, folder):
    import lightning as pl

    job = make()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model.train()

        def training_step(self, batch):
            return self.model(**batch)['loss']

        def validation_step(self, batch):
            self.log('loss', self.model(**batch)['loss'], batch_size=len(batch['labels']))

        def configure_optimizers(self):
            optimizer, schedule = job.optimizer_and_schedule()
            return [optimizer], [{'scheduler': schedule, 'interval': 'step'}]

    every = 1 if job.saves_each_round else job.rounds
    trainer = pl.Trainer(
        accelerator='cpu',
        default_root_dir=folder,
        max_epochs=job.rounds,
        limit_train_batches=job.steps,
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=job.clip,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        callbacks=[pl.pytorch.callbacks.ModelCheckpoint(every_n_epochs=every)],
    )
    with marked('training'):
        trainer.fit(Module(), *job.loaders())
        job.export(folder)
    return float(trainer.callback_metrics['loss'])


def trainer(make, folder):
    import transformers

    job = make()
    updates = job.steps // job.accumulation
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        max_steps=job.rounds * updates,
        per_device_train_batch_size=job.batch_sizes[0],
        per_device_eval_batch_size=job.batch_sizes[1],
        gradient_accumulation_steps=job.accumulation,
        max_grad_norm=job.clip,
        eval_strategy='steps',
        eval_steps=updates,
        save_steps=updates if job.saves_each_round else job.rounds * updates,
        save_total_limit=1,
        remove_unused_columns=False,
        label_names=['labels'],
        report_to=[],
        disable_tqdm=True,
    )
    built = transformers.Trainer(
        job.model,
        arguments,
        job.collate,
        job.train,
        job.val,
        optimizers=job.optimizer_and_schedule(),
    )
    with marked('training'):
        built.train()
        job.export(folder)
    return [each['eval_loss'] for each in built.state.log_history if 'eval_loss' in each][-1]


def runner_pkg(make, folder):
    from runner_pkg import Runner, load_config

    cfg = load_config(CONFIGS / f'{make.__name__}.py', ['device=cpu', f'work_dir={folder}'])
    runner = Runner.from_cfg(cfg)
    runner._build_lazy_parts()
    with marked('training'):
        runner.train()
    return runner.message_hub.get_scalar('val/loss').current()


RECIPES = {each.__name__: each for each in (distilbert_classify, lora_gpt2, timm_mixup)}
CONTENDERS = {each.__name__: each for each in (by_hand, runner_pkg, lightning, trainer)}

if __name__ == '__main__':
    recipe, contender, place = sys.argv[1:]
    torch.manual_seed(0)
    loss = CONTENDERS[contender](RECIPES[recipe], Path(place))
    Path(place, 'result.json').write_text(json.dumps({**marks, 'loss': loss}))
