"""Rows about metrics."""

from mmengine.evaluator import BaseMetric
from torch import nn

from tests.conformance.job import Job, SampleCount
from tests.conformance.samples import CLASSES, VOCABULARY, sequences


class Torchmetrics(Job):
    """A macro average, which is no mean over batches."""

    imports = ('torchmetrics.classification',)

    def config(self):
        from torchmetrics.classification import MulticlassF1Score

        f1 = dict(type='TorchMetric', name='f1', metric=MulticlassF1Score(CLASSES))
        return dict(super().config(), val_evaluator=[f1, SampleCount()])

    def metrics(self, predictions, targets):
        from torchmetrics.functional.classification import multiclass_f1_score

        f1 = multiclass_f1_score(predictions, targets, CLASSES)
        return {'f1': f1.item(), 'count/samples': len(targets)}


class Tagger(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))

    def forward(self, tokens):
        return super().forward(tokens).transpose(1, 2)


class TokenAccuracy(BaseMetric):
    default_prefix = 'token'

    def process(self, data_batch, data_samples):
        for sample in data_samples:
            scores, target = sample['pred'].cpu(), sample['target'].cpu()
            self.results += (scores.argmax(0) == target)[target != -100].tolist()

    def compute_metrics(self, results):
        return {'accuracy': sum(results) / len(results), 'count': len(results)}


class MetricOverTokens(Job):
    """The metric adds a result for each token, and torch's loss ignores the padding."""

    def build_model(self):
        return Tagger()

    def build_dataset(self, split):
        return [(record['input_ids'], record['labels']) for record in sequences(split)]

    def config(self):
        return dict(super().config(), val_evaluator=TokenAccuracy())

    def weight(self, batch):
        return (self.target(batch) != -100).sum().item()

    def metrics(self, predictions, targets):
        correct = (predictions.argmax(1) == targets)[targets != -100]
        return {'token/accuracy': correct.float().mean().item(), 'token/count': len(correct)}
