"""Rows with a hook of the user's. None of these hooks has a `state_dict`."""

import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from runner_pkg.hooks import Hook
from tests.conformance.job import Job, mlp


class AverageHook(Hook):
    def __init__(self, average):
        self.average = average

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.average.update_parameters(runner.model)


class HookWithAveragedModel(Job):
    """torch's own EMA."""

    def __init__(self, device):
        super().__init__(device)
        self.average = AveragedModel(self.model, device, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        self.average.to(device)

    def user_state(self):
        return self.average.state_dict()

    def config(self):
        return dict(super().config(), custom_hooks=[AverageHook(self.average)])

    def step(self, loop, batch):
        super().step(loop, batch)
        self.average.update_parameters(self.model)


class Shadow:
    """An EMA in a dict of tensors, with the methods of torch_ema's and diffusers'."""

    def __init__(self, model, device):
        self.average = {n: p.detach().to(device, copy=True) for n, p in model.named_parameters()}
        self.stored = None

    def update(self, model):
        for name, parameter in model.named_parameters():
            self.average[name].data.lerp_(parameter.data, 0.2)

    def store_and_copy_to(self, model):
        self.stored = [parameter.detach().clone() for parameter in model.parameters()]
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self.average[name])

    def restore(self, model):
        for parameter, stored in zip(model.parameters(), self.stored, strict=True):
            parameter.data.copy_(stored)
        self.stored = None


class ShadowHook(Hook):
    def __init__(self, shadow, model):
        self.shadow, self.model = shadow, model

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.shadow.update(self.model)

    def before_val_epoch(self, runner):
        self.shadow.store_and_copy_to(self.model)

    def after_val_epoch(self, runner, metrics=None):
        self.shadow.restore(self.model)


class HookThatSwapsInAnEma(Job):
    """It validates with the averaged weights, and then puts the trained ones back."""

    def __init__(self, device):
        super().__init__(device)
        self.shadow = Shadow(self.model, device)

    def user_state(self):
        return self.shadow.average

    def config(self):
        return dict(super().config(), custom_hooks=[ShadowHook(self.shadow, self.model)])

    def step(self, loop, batch):
        super().step(loop, batch)
        self.shadow.update(self.model)


def decayed_rate(step):
    return 0.2 / (1 + step)


class DecayHook(Hook):
    def before_train(self, runner):
        self.groups = runner.optim_wrapper.optimizer.param_groups

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in self.groups:
            group['lr'] = decayed_rate(runner.iter)


class HookWithParamGroups(Job):
    def config(self):
        return dict(super().config(), custom_hooks=[DecayHook()])

    def step(self, loop, batch):
        for group in loop.optimizers[0].param_groups:
            group['lr'] = decayed_rate(loop.steps)
        super().step(loop, batch)


class HalveOnceHook(Hook):
    def __init__(self):
        self.done = False

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter >= 2 and not self.done:
            self.done = True
            runner.optim_wrapper.optimizer.param_groups[0]['lr'] /= 2


class HookWithAFlag(Job):
    """It halves the rate once, and notes that it has."""

    def config(self):
        return dict(super().config(), custom_hooks=[HalveOnceHook()])

    def step(self, loop, batch):
        super().step(loop, batch)
        if loop.steps == 2:
            loop.optimizers[0].param_groups[0]['lr'] /= 2


def prune_from_the_second_epoch(model, epoch):
    if epoch >= 1 and not prune.is_pruned(model):
        prune.l1_unstructured(model[0], 'weight', 0.5)


class PruningHook(Hook):
    def before_train_epoch(self, runner):
        prune_from_the_second_epoch(getattr(runner.model, 'module', runner.model), runner.epoch)


class HookThatPrunes(Job):
    """In mid-run, which renames a weight, and adds a buffer and a function to its layer."""

    def config(self):
        return dict(super().config(), custom_hooks=[PruningHook()])

    def before_epoch(self, epoch):
        prune_from_the_second_epoch(self.model, epoch)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        scores = self.body(x)
        return self.gate(scores) * self.gain if hasattr(self, 'gain') else scores

    def grow(self, optimizer, epoch):
        if epoch >= 1 and not hasattr(self, 'gain'):
            device = self.body[0].weight.device
            self.gain = nn.Parameter(torch.full((), 0.5, device=device))
            self.gate = nn.LayerNorm(self.body[-1].out_features).to(device)
            optimizer.add_param_group(dict(params=[self.gain, *self.gate.parameters()]))


class GrowingHook(Hook):
    def before_train_epoch(self, runner):
        model = getattr(runner.model, 'module', runner.model)
        model.grow(runner.optim_wrapper.optimizer, runner.epoch)


class HookThatGrowsTheModel(Job):
    """It adds a layer and a bare parameter in mid-run, with a group of their own."""

    def build_model(self):
        return Growing()

    def config(self):
        return dict(super().config(), custom_hooks=[GrowingHook()])

    def build_optimizers(self):
        self.optimizers = super().build_optimizers()
        return self.optimizers

    def before_epoch(self, epoch):
        self.model.grow(self.optimizers[0], epoch)
