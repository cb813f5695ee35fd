"""Rows about optimizers and schedules."""

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.optim.swa_utils import SWALR

from runner_pkg.hooks import Hook
from tests.conformance.job import Job, sgd
from tests.conformance.loop import average_gradients


class OptimizerObject(Job):
    """The script builds AdamW with two groups, and a schedule that moves after each update."""

    def __init__(self, device):
        super().__init__(device)
        matrices = [p for p in self.model.parameters() if p.ndim > 1]
        biases = [p for p in self.model.parameters() if p.ndim == 1]
        groups = [{'params': matrices}, {'params': biases, 'weight_decay': 0.0}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
        self.scheduler = OneCycleLR(self.optimizer, max_lr=0.05, total_steps=1000, pct_start=0.01)

    def user_state(self):
        return {'lr': self.scheduler.get_last_lr()}

    def config(self):
        return dict(
            super().config(),
            optim_wrapper=dict(optimizer=self.optimizer),
            param_scheduler=dict(scheduler=self.scheduler, by_epoch=False),
        )

    def build_optimizers(self):
        return [self.optimizer]

    def step(self, loop, batch):
        if loop.update(self.compute_loss(batch), self.weight(batch)):
            self.scheduler.step()


class ScheduleByEpoch(Job):
    def __init__(self, device):
        super().__init__(device)
        self.optimizer = sgd(self.model.parameters())
        self.scheduler = StepLR(self.optimizer, step_size=1, gamma=0.5)

    def user_state(self):
        return {'lr': self.scheduler.get_last_lr()}

    def config(self):
        return dict(
            super().config(),
            optim_wrapper=dict(optimizer=self.optimizer),
            param_scheduler=dict(scheduler=self.scheduler, by_epoch=True),
        )

    def build_optimizers(self):
        return [self.optimizer]

    def after_validation(self, metrics):
        self.scheduler.step()


class ScheduleOnPlateau(Job):
    """No validation gains enough, so each but the first halves the rate."""

    arguments = dict(factor=0.5, patience=0, threshold=0.9)

    def config(self):
        kind = 'torch.optim.lr_scheduler.ReduceLROnPlateau'
        scheduler = dict(type=kind, monitor='loss', **self.arguments)
        return dict(super().config(), param_scheduler=scheduler)

    def build_optimizers(self):
        optimizer = sgd(self.model.parameters())
        self.scheduler = ReduceLROnPlateau(optimizer, **self.arguments)
        return [optimizer]

    def after_validation(self, metrics):
        self.scheduler.step(metrics['loss'])


class Lbfgs(Job):
    """Its step takes a closure, and calls it more than once."""

    arguments = dict(lr=0.05, max_iter=2, max_eval=3, history_size=2)

    def config(self):
        optimizer = dict(type='LBFGS', **self.arguments)
        return dict(super().config(), optim_wrapper=dict(optimizer=optimizer))

    def build_optimizers(self):
        return [torch.optim.LBFGS(self.model.parameters(), **self.arguments)]

    def step(self, loop, batch):
        (optimizer,) = loop.optimizers

        def closure():
            optimizer.zero_grad()
            loss = self.compute_loss(batch)
            loss.backward()
            average_gradients(self.model.parameters(), weight=1)
            return loss

        optimizer.step(closure)


class Projector:
    """Keeps the entries that were largest in the first gradient."""

    def __init__(self, gradient):
        self.mask = gradient.abs() >= gradient.abs().mean()


class ProjectedSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, dict(lr=lr))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group['params']:
                state = self.state[parameter]
                if 'projector' not in state:
                    state['projector'] = Projector(parameter.grad)
                parameter -= group['lr'] * parameter.grad * state['projector'].mask


class ObjectInOptimizerState(Job):
    """As GaLore's optimizers keep their projectors."""

    def config(self):
        (optimizer,) = self.build_optimizers()
        return dict(super().config(), optim_wrapper=dict(optimizer=optimizer))

    def build_optimizers(self):
        return [ProjectedSGD(self.model.parameters(), lr=0.2)]


class BeginsAnnealing(Hook):
    scheduler = None

    def after_train_epoch(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        self.scheduler = self.scheduler or SWALR(optimizer, 0.01, anneal_epochs=3)
        self.scheduler.step()


class ScheduleThatAHookMakes(Job):
    """SWALR keeps one of its class's functions in an attribute."""

    def config(self):
        return dict(super().config(), custom_hooks=[BeginsAnnealing()])

    def build_optimizers(self):
        self.optimizer, self.scheduler = sgd(self.model.parameters()), None
        return [self.optimizer]

    def after_validation(self, metrics):
        self.scheduler = self.scheduler or SWALR(self.optimizer, 0.01, anneal_epochs=3)
        self.scheduler.step()
