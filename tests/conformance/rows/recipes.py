"""The recipes that need an `eval_step`, an average or two optimizers, with very small models."""

import copy
import math

import torch
from torch.utils.data import DataLoader, TensorDataset

from runner_pkg.examples import diffusion, packing, seq2seq
from runner_pkg.examples.text import SmallTransformer
from runner_pkg.hooks import EMAHook
from tests.conformance.job import Job, OwnLossJob, SampleCount
from tests.conformance.samples import BATCH_SIZE, LENGTH, VOCABULARY, points, sequences

NEW_TOKENS = 3


class Numerals:
    """In place of a tokenizer: each token is written as its number."""

    pad_token_id = 0

    def batch_decode(self, rows, skip_special_tokens):
        return [' '.join(str(token) for token in row if token) for row in rows.tolist()]


def first_token_matches(preds, targets):
    pairs = zip(preds, targets, strict=True)
    return {'first': sum(a.split()[:1] == b.split()[:1] for a, b in pairs) / len(preds)}


class T5WithGeneratedText(OwnLossJob):
    imports = ('transformers.models.t5.modeling_t5',)
    slow = True

    def build_model(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = dict(vocab_size=VOCABULARY, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
        model.encoder.embed_tokens = model.shared  # where `going_back` plants its NaN
        model.generation_config.update(eos_token_id=None, suppress_tokens=[0])
        return model

    def build_dataset(self, split):
        return sequences(split)

    def config(self):
        generate = dict(type=seq2seq.generate, tokenizer=Numerals(), max_new_tokens=NEW_TOKENS)
        metrics = [SampleCount(), first_token_matches]
        optimizer = dict(optimizer=dict(type='SGD', lr=0.01))
        return dict(
            super().config(), eval_step=generate, val_evaluator=metrics, optim_wrapper=optimizer
        )

    def prediction_in(self, line):
        return [int(token) for token in line['pred'].split()]

    def build_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.01)]

    def predict(self, batch):
        return self.model.generate(batch['input_ids'], max_new_tokens=NEW_TOKENS)[:, 1:]

    def target(self, batch):
        return batch['labels']

    def weight(self, batch):
        return (batch['labels'] != -100).sum().item()

    def metrics(self, predictions, targets):
        first = (predictions[:, 0] == targets[:, 0]).float().mean().item()
        return {'count/samples': len(targets), 'first': first}


class DiffusionWithEma(Job):
    slow = True

    def __init__(self, device):
        super().__init__(device)
        self.hook, self.average = EMAHook(momentum=0.2), None

    def build_model(self):
        return diffusion.Diffusion(width=2)

    def build_loss(self):
        return None

    def build_dataset(self, split):
        inputs, classes = points(split)
        return TensorDataset(inputs.sigmoid().repeat(1, 4).view(-1, 1, 4, 4), classes)

    def user_state(self):
        average = getattr(self.hook, 'ema_model', None)
        return (average.module if average else self.average or self.model).state_dict()

    def config(self):
        return dict(
            super().config(),
            eval_step=diffusion.with_fixed_noise,
            val_evaluator=SampleCount(),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.02)),
            custom_hooks=[self.hook, diffusion.LogSamples(side=4, count=2, steps=2)],
        )

    def build_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)
        optimizer.register_step_post_hook(lambda *_: self._move_average())
        return [optimizer]

    @torch.no_grad()
    def _move_average(self):
        self.average = self.average or copy.deepcopy(self.model)
        for slow, fast in zip(self.average.parameters(), self.model.parameters(), strict=True):
            slow.lerp_(fast, 0.2)

    def _denoised(self, images):
        noise = torch.randn(1, 4, 4, generator=torch.Generator().manual_seed(0)).to(self.device)
        return self.model.denoise(images, noise, images.new_full((len(images),), math.pi / 4))

    def predict(self, batch):
        return self._denoised(batch[0])['pred']

    def compute_loss(self, batch):
        return self.model(batch[0]) if self.model.training else self._denoised(batch[0])['loss']

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


class PackedStreamWithMuon(OwnLossJob):
    slow = counts_steps = True
    # Muon rounds to bfloat16, and Adam's usual eps blows up the rounding of gradients that are 0.
    muon, adamw = dict(lr=2e-4), dict(lr=0.01, eps=1e-2)

    def build_model(self):
        return SmallTransformer(width=8, layers=1, heads=2, length=LENGTH - 1)

    def build_loader(self, split):
        documents = [record['input_ids'].tolist() for record in sequences(split)]
        stream = packing.PackedStream(documents[:19], LENGTH - 1, shuffle=split == 'train')
        if split == 'val':  # so that its order is the same on any number of ranks
            stream.rank, stream.ranks = 0, 1
        return DataLoader(stream if split == 'train' else list(stream), BATCH_SIZE)

    def config(self):
        optimizers = [
            dict(type='Muon', params=['blocks.*weight', '!*.norm?'], **self.muon),
            dict(type='AdamW', **self.adamw),
        ]
        return dict(
            super().config(),
            val_evaluator=SampleCount(),
            optim_wrapper=dict(optimizer=optimizers),
            custom_hooks=[packing.TokensPerSecond(interval=2)],
        )

    def build_optimizers(self):
        matrices = [weight for weight in self.model.blocks.parameters() if weight.ndim == 2]
        rest = [weight for weight in self.model.parameters() if weight not in set(matrices)]
        return [
            InTurn(torch.optim.Muon(matrices, **self.muon), torch.optim.AdamW(rest, **self.adamw))
        ]

    def before_epoch(self, epoch):
        self.train_loader.dataset.set_epoch(epoch)

    def target(self, batch):
        return batch['labels']

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


class InTurn:
    def __init__(self, *optimizers):
        self.optimizers = optimizers
        self.param_groups = [group for each in optimizers for group in each.param_groups]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
