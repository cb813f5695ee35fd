"""Rows on transformers, which only `make test-slow` installs. They download nothing."""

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


class TransformersQuestionAnswering(OwnLossJob):
    """BERT, whose loss has two terms, and ignores the answers that truncation has cut off."""

    imports = ('transformers.models.bert.modeling_bert',)
    slow = True

    def build_model(self):
        from transformers import BertConfig, BertForQuestionAnswering

        sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        return BertForQuestionAnswering(BertConfig(vocab_size=VOCABULARY, **sizes))

    def build_dataset(self, split):
        rows = []
        for number, row in enumerate(sequences(split)):
            at = LENGTH + 1 if number % 6 == 1 else number % (LENGTH - 1)
            rows.append(dict(input_ids=row['input_ids'], start_positions=at, end_positions=at + 1))
        return rows

    def config(self):
        return dict(super().config(), val_evaluator=SampleCount())

    def predict(self, batch):
        return self.forward(batch)['start_logits']

    def prediction_in(self, line):
        return line['pred']['start_logits']

    def target(self, batch):
        return batch['start_positions']

    def weight(self, batch):
        return (batch['start_positions'] < LENGTH).sum().item()

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}
