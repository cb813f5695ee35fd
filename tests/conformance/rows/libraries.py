"""A row on transformers, which only `make test-slow` installs. It downloads nothing."""

from tests.conformance.job import OwnLossJob, SampleCount
from tests.conformance.samples import (
    LENGTH,
    VOCABULARY,
    sequences,
)


class TransformersCausalLm(OwnLossJob):
    """GPT-2, with dropout, a tied head, padded labels and transformers' warm-up."""

    imports = ('transformers.models.gpt2.modeling_gpt2', 'transformers.optimization')
    slow = True
    schedule = dict(num_warmup_steps=3)

    def build_model(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = dict(vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=8, n_layer=1, n_head=2)
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        return GPT2LMHeadModel(config)

    def build_dataset(self, split):
        return sequences(split)

    def config(self):
        scheduler = dict(type='transformers.get_constant_schedule_with_warmup', **self.schedule)
        return dict(super().config(), val_evaluator=SampleCount(), param_scheduler=scheduler)

    def build_optimizers(self):
        from transformers import get_constant_schedule_with_warmup

        (optimizer,) = super().build_optimizers()
        self.scheduler = get_constant_schedule_with_warmup(optimizer, **self.schedule)
        return [optimizer]

    def target(self, batch):
        return batch['labels']

    def weight(self, batch):
        return (batch['labels'][:, 1:] != -100).sum().item()  # the first is never predicted

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}

    def step(self, loop, batch):
        if loop.update(self.compute_loss(batch), self.weight(batch)):
            self.scheduler.step()
