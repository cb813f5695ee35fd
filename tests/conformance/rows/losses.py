"""Rows about the loss."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.conformance.job import Job, OwnLossJob, SampleCount, mlp, sgd
from tests.conformance.samples import BATCH_SIZE, CLASSES, TRAIN_SIZE, VOCABULARY, points, sequences


class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(CLASSES))

    def forward(self, features, labels):
        return F.cross_entropy(features, labels) + (features - self.centres[labels]).square().mean()


class LossWithParameters(Job):
    def build_loss(self):
        return CentreLoss()

    def build_optimizers(self):
        return [sgd([*self.model.parameters(), *self.loss.parameters()])]


class SequenceScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))

    def forward(self, input_ids, labels):
        logits = self.net(input_ids)
        per_token = F.cross_entropy(logits.transpose(1, 2), labels, reduction='none')
        return {'loss': F.softplus(per_token.sum(1) / 10).mean(), 'logits': logits}


class LossOverSequences(OwnLossJob):
    """As in DPO or CTC, the batch has `labels` for tokens, and the loss is a mean over samples."""

    def build_model(self):
        return SequenceScorer()

    def build_dataset(self, split):
        return sequences(split)

    def config(self):
        return dict(super().config(), val_evaluator=SampleCount())

    def target(self, batch):
        return batch['labels']

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


def masked_l1(output, target):
    """The last output has no label, so nothing may train it."""
    mask = torch.ones_like(output)
    mask[:, -1] = 0
    return F.l1_loss(output, target, weight=mask)


class MaskedL1(Job):
    def build_loss(self):
        return masked_l1

    def build_dataset(self, split):
        inputs, _ = points(split)
        return TensorDataset(inputs, inputs[:, :CLASSES].sin())

    def config(self):
        return dict(super().config(), val_evaluator=SampleCount())

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


class WeightedClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs, target, sample_weight):
        logits = self.net(inputs)
        losses = F.cross_entropy(logits, target, reduction='none')
        return {'loss': (losses * sample_weight).mean(), 'logits': logits}


class SampleWeights(OwnLossJob):
    """The batch's last field is not its target."""

    def build_model(self):
        return WeightedClassifier()

    def build_dataset(self, split):
        inputs, labels = points(split)
        return TensorDataset(inputs, labels, torch.linspace(0.1, 0.9, len(labels)))


class CompiledLoss(Job):
    """One function is compiled, as a fused loss is, and warmed up before training."""

    slow = compiles = True

    def build_loss(self):
        def focal_loss(logits, labels):
            losses = F.cross_entropy(logits, labels, reduction='none')
            return ((1 - (-losses).exp()) * losses).mean()

        compiled = torch.compile(focal_loss, backend='eager', dynamic=False)
        for size, training in product((BATCH_SIZE, TRAIN_SIZE % BATCH_SIZE), (True, False)):
            logits = torch.zeros(size, CLASSES, device=self.device, requires_grad=training)
            with torch.set_grad_enabled(training):
                compiled(logits, torch.zeros(size, dtype=torch.long, device=self.device))
        return compiled
