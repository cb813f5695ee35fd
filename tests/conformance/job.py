"""What a row is: the objects of one job, its keys for the Runner, and its hand-written steps."""

import torch
from mmengine.evaluator import BaseMetric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.conformance.samples import BATCH_SIZE, CLASSES, FEATURES, points


def mlp(outputs=CLASSES):
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, outputs))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


class SampleCount(BaseMetric):
    default_prefix = 'count'

    def process(self, data_batch, data_samples):
        self.results += [1] * len(data_samples)

    def compute_metrics(self, results):
        return {'samples': len(results)}


class Job:
    """A small classifier. A row overrides what it does in another way.

    Each process builds the job anew, and then either gives `config()` to the Runner or trains it
    with `loop.py`, which calls the methods of the last section.
    """

    imports = ()  # of libraries that take long to import; without one, the row is skipped
    slow = False
    compiles = False  # whether it calls torch.compile
    counts_steps = False  # whether the run has `max_iters`, and not `max_epochs`
    prepare = None  # a function that writes the row's files into a folder, once for all its runs

    def __init__(self, device):
        self.device = device
        self.model = self.build_model()
        self.loss = self.build_loss()
        self.train_loader = self.build_loader('train')
        self.val_loader = self.build_loader('val')

    # The objects

    def build_model(self):
        return mlp()

    def build_loss(self):
        return nn.CrossEntropyLoss()

    def build_dataset(self, split):
        return TensorDataset(*points(split))

    def build_loader(self, split):
        return DataLoader(self.build_dataset(split), BATCH_SIZE, shuffle=split == 'train')

    def user_state(self):
        """Tensors and numbers outside the weights that must come out the same too."""
        return {}

    # For the Runner

    def config(self):
        return dict(
            model=self.model,
            loss=self.loss,
            train_dataloader=self.train_loader,
            val_dataloader=self.val_loader,
            val_evaluator=[dict(type='Accuracy'), SampleCount()],
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
        )

    def accumulating(self, optim_wrapper, batches):
        return {**optim_wrapper, 'accumulative_counts': batches}

    def prediction_in(self, line):
        """Of a line of the file that `predict` writes."""
        return line['pred']

    # By hand

    def build_optimizers(self):
        return [sgd(self.model.parameters())]

    def to_device(self, batch):
        if isinstance(batch, list | tuple):
            return [field.to(self.device) for field in batch]
        return {name: field.to(self.device) for name, field in batch.items()}

    def predict(self, batch):
        return self.model(batch[0])

    def target(self, batch):
        return batch[1]

    def compute_loss(self, batch):
        return self.loss(self.predict(batch), self.target(batch))

    def weight(self, batch):
        """What the batch's loss is a mean over."""
        return len(self.target(batch))

    def metrics(self, predictions, targets):
        correct = predictions.argmax(1) == targets
        return {'accuracy/top1': 100 * correct.float().mean().item(), 'count/samples': len(targets)}

    def train_mode(self):
        self.model.train()

    def before_epoch(self, epoch):
        pass

    def step(self, loop, batch):
        loop.update(self.compute_loss(batch), self.weight(batch))

    def after_validation(self, metrics):
        pass


class OwnLossJob(Job):
    """Its model returns a dict with `loss` and `logits`."""

    def build_loss(self):
        return None

    def forward(self, batch):
        if isinstance(batch, list | tuple):
            return self.model(*batch)
        return self.model(**batch)

    def predict(self, batch):
        return self.forward(batch)['logits']

    def compute_loss(self, batch):
        return self.forward(batch)['loss']

    def prediction_in(self, line):
        return line['pred']['logits']
