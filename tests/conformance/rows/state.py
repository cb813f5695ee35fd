"""Rows whose state is in no `state_dict`, or in a library's object that a hook holds."""

import copy
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

from runner_pkg.hooks import Hook
from tests.conformance.job import Job, OwnLossJob, mlp, sgd
from tests.conformance.samples import CLASSES


class Teacher:
    """It is made when training begins, and moved through `.data`."""

    def begin(self, model):
        self.average = copy.deepcopy(model).requires_grad_(False)

    def update(self, model):
        for slow, fast in zip(self.average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


class TeacherHook(Hook):
    def __init__(self, teacher, model):
        self.teacher, self.model = teacher, model

    def before_train(self, runner):
        self.teacher.begin(self.model)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.teacher.update(self.model)


class HandWrittenEma(Job):
    def __init__(self, device):
        super().__init__(device)
        self.teacher = Teacher()

    def user_state(self):
        return self.teacher.average.state_dict()

    def config(self):
        return dict(super().config(), custom_hooks=[TeacherHook(self.teacher, self.model)])

    def before_epoch(self, epoch):
        if epoch == 0:
            self.teacher.begin(self.model)

    def step(self, loop, batch):
        super().step(loop, batch)
        self.teacher.update(self.model)


class LateAverageHook(Hook):
    """Stochastic weight averaging, from the second step on."""

    def __init__(self, model):
        self.model, self.average = model, None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.after(runner.iter)

    def after(self, step):
        if step >= 1:
            device = next(self.model.parameters()).device
            self.average = self.average or AveragedModel(self.model, device)
            self.average.update_parameters(self.model)


class AveragedModelThatIsMadeLate(Job):
    def __init__(self, device):
        super().__init__(device)
        self.hook = LateAverageHook(self.model)

    def user_state(self):
        return self.hook.average.state_dict()

    def config(self):
        return dict(super().config(), custom_hooks=[self.hook])

    def step(self, loop, batch):
        super().step(loop, batch)
        self.hook.after(loop.steps)


class DiffusersHook(Hook):
    """As in diffusers' examples, it validates with the average."""

    def __init__(self, average, model):
        self.average, self.model = average, model

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.average.step(self.model.parameters())

    def before_val_epoch(self, runner):
        self.average.store(self.model.parameters())
        self.average.copy_to(self.model.parameters())

    def after_val_epoch(self, runner, metrics=None):
        self.average.restore(self.model.parameters())


class DiffusersEma(Job):
    imports = ('diffusers.training_utils',)
    slow = True

    def __init__(self, device):
        from diffusers.training_utils import EMAModel

        super().__init__(device)
        self.average = EMAModel(self.model.parameters(), decay=0.9, use_ema_warmup=True)
        self.average.to(device)

    def user_state(self):
        return dict(enumerate([*self.average.shadow_params, self.average.optimization_step]))

    def config(self):
        return dict(super().config(), custom_hooks=[DiffusersHook(self.average, self.model)])

    def step(self, loop, batch):
        super().step(loop, batch)
        self.average.step(self.model.parameters())


class MomentumContrast(nn.Module):
    """Its ring of keys and the place in it are plain attributes."""

    def __init__(self, device):
        super().__init__()
        self.encoder = mlp()
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.queue, self.place = torch.ones(16, CLASSES, device=device), 0

    def forward(self, inputs, labels):
        logits = self.encoder(inputs)
        loss = F.cross_entropy(logits, labels)
        if self.training:
            loss = loss + (F.normalize(logits) @ self.queue.clone().T).logsumexp(1).mean()
            self._enqueue(inputs)
        return {'loss': loss, 'logits': logits}

    @torch.no_grad()
    def _enqueue(self, inputs):
        for slow, fast in zip(
            self.key_encoder.parameters(), self.encoder.parameters(), strict=True
        ):
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        self.queue.data[self.place] = F.normalize(self.key_encoder(inputs))[0]
        self.place = (self.place + 1) % len(self.queue)


class MocoQueue(OwnLossJob):
    def build_model(self):
        return MomentumContrast(self.device)

    def user_state(self):
        return {'queue': self.model.queue, 'place': self.model.place}


class Memory:
    def __init__(self):
        self.items, self.chance = deque(maxlen=5), random.Random(0)

    def sample(self):
        return self.chance.choice(self.items)


class Rehearsing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.memory = mlp(), Memory()

    def forward(self, inputs, labels):
        logits = self.net(inputs)
        loss = F.cross_entropy(logits, labels)
        if self.training:
            self.memory.items.append((inputs.tanh(), labels.clone()))
            old_inputs, old_labels = self.memory.sample()
            loss = loss + F.cross_entropy(self.net(old_inputs), old_labels)
        return {'loss': loss, 'logits': logits}


class ReplayBuffer(OwnLossJob):
    def build_model(self):
        return Rehearsing()

    def user_state(self):
        return {'inputs': torch.cat([inputs for inputs, _ in self.model.memory.items])}


def unfreeze(model, optimizer):
    model[0].requires_grad_(True)
    optimizer.add_param_group({'params': model[0].parameters(), 'lr': 0.02})


class UnfreezeHook(Hook):
    def __init__(self, model):
        self.model, self.is_frozen = model, True

    def before_train_epoch(self, runner):
        if runner.epoch >= 1 and self.is_frozen:
            unfreeze(self.model, runner.optim_wrapper.optimizer)
            self.is_frozen = False


class UnfreezingInAHook(Job):
    def build_model(self):
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def config(self):
        (optimizer,) = self.build_optimizers()
        hooks = [UnfreezeHook(self.model)]
        return dict(super().config(), optim_wrapper=dict(optimizer=optimizer), custom_hooks=hooks)

    def build_optimizers(self):
        self.optimizer = sgd(self.model[2].parameters())
        return [self.optimizer]

    def before_epoch(self, epoch):
        if epoch == 1:
            unfreeze(self.model, self.optimizer)


class ModeHook(Hook):
    """A schedule-free optimizer moves the weights whenever its mode changes."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def before_train_epoch(self, runner):
        self.optimizer.train()

    def before_val_epoch(self, runner):
        self.optimizer.eval()


class ScheduleFree(Job):
    imports = ('schedulefree',)
    slow = True

    def config(self):
        (optimizer,) = self.build_optimizers()
        hooks = [ModeHook(optimizer)]
        return dict(super().config(), optim_wrapper=dict(optimizer=optimizer), custom_hooks=hooks)

    def build_optimizers(self):
        from schedulefree import AdamWScheduleFree

        self.optimizer = AdamWScheduleFree(self.model.parameters(), lr=0.05, foreach=False)
        return [self.optimizer]

    def before_epoch(self, epoch):
        self.optimizer.train()

    def after_validation(self, metrics):
        self.optimizer.eval()
