"""Set-ups that are hard to resume. Each function gives the keys that it changes in `config`."""

import dataclasses
import itertools
import os
import random

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from torch import nn
from torch.nn.utils import prune
from torch.utils import data

SIZE, BATCH, EPOCHS = 32, 4, 3
SETUPS = {}


def setup(function):
    SETUPS[function.__name__] = function
    return function


def config(name, work_dir):
    """24 steps, 8 to an epoch, saved after every third."""
    torch.manual_seed(0)
    saving = dict(type='CheckpointHook', by_epoch=False, interval=3, max_keep_ckpts=1)
    return {
        'work_dir': str(work_dir),
        'model': net(),
        'loss': dict(type='CrossEntropyLoss'),
        **loading(Rows()),
        'optim_wrapper': dict(optimizer=dict(type='Adam', lr=0.01)),
        'train_cfg': dict(max_epochs=EPOCHS),
        'randomness': dict(seed=0),
        'default_hooks': dict(checkpoint=saving),
        'resume': True,
        **SETUPS[name](),
    }


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def loading(dataset, **options):
    return {'train_dataloader': dict(dataset=dataset, batch_size=BATCH, **options)}


class Rows(data.Dataset):
    scale = 1.0

    def __init__(self, *transforms, size=SIZE):
        self.rows = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.transforms = list(transforms)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * self.scale
        for transform in self.transforms:
            row = transform(row)
        return row, index % 3


# Generators


class Jitter:
    def __init__(self, lazy=False):
        self.generator = None if lazy else np.random.default_rng(1)

    def __call__(self, row):
        if self.generator is None:
            worker = data.get_worker_info()
            self.generator = np.random.default_rng(worker.id if worker else 0)
        return row + self.generator.normal()


@setup
def generator_in_a_transform():
    return loading(Rows(Jitter()))


@setup
def generators_in_joined_subsets():
    parts = [data.Subset(Rows(Jitter(), size=20), range(16)) for _ in 'ab']
    return loading(data.ConcatDataset(parts))


@setup
def generator_in_a_closure():
    chance = random.Random(2)
    return loading(Rows(lambda row: row + chance.random()))


class Blend:
    def __init__(self):
        self.generator = self.made_by_pid = None

    def __call__(self, samples):
        if self.made_by_pid != os.getpid():  # as transformers' collators notice a fork
            self.generator, self.made_by_pid = torch.Generator().manual_seed(3), os.getpid()
        rows, labels = data.default_collate(samples)
        return rows.lerp(rows.flip(0), torch.rand((), generator=self.generator)), labels


@setup
def generator_in_collate():
    return loading(Rows(), collate_fn=Blend())


@setup
def generator_in_collate_in_workers():
    return loading(Rows(), collate_fn=Blend(), num_workers=2)


def seed_the_transform(worker):
    data.get_worker_info().dataset.transforms[0].generator = np.random.default_rng(
        torch.initial_seed()
    )


@setup
def generator_seeded_in_each_worker():
    return loading(Rows(Jitter()), num_workers=2, worker_init_fn=seed_the_transform)


@setup
def generator_made_late_in_persistent_workers():
    return loading(Rows(Jitter(lazy=True)), num_workers=2, persistent_workers=True)


@setup
def generator_that_two_loaders_share():
    shared = torch.Generator().manual_seed(4)
    train, val = (data.DataLoader(Rows(), BATCH, True, generator=shared) for _ in 'ab')
    limit = dict(max_epochs=EPOCHS, val_interval=0.25)
    return dict(train_dataloader=train, val_dataloader=val, train_cfg=limit)


# Samplers and datasets


class ShuffledInPlace:
    def __init__(self):
        self.batches = [list(range(at, at + BATCH)) for at in range(0, SIZE, BATCH)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class CountsPasses(ShuffledInPlace):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(self.batches, len(self)))

    def state_dict(self):
        return {'passes': self.passes}

    def load_state_dict(self, state):
        self.passes = state['passes']


class KeepsItsPlace(ShuffledInPlace):
    given = 0

    def __iter__(self):
        for place in range(self.given % len(self), len(self)):
            self.given += 1
            yield self.batches[(place + self.given // 3) % len(self)]

    def state_dict(self):
        return {'given': self.given}

    def load_state_dict(self, state):
        self.given = state['given']


@setup
def order_shuffled_in_place():
    return dict(train_dataloader=data.DataLoader(Rows(), batch_sampler=ShuffledInPlace()))


@setup
def sampler_that_counts_passes():
    return dict(train_dataloader=data.DataLoader(Rows(), batch_sampler=CountsPasses()))


@setup
def sampler_that_keeps_its_place_ahead_of_workers():
    loader = data.DataLoader(Rows(), batch_sampler=KeepsItsPlace(), num_workers=1)
    return dict(train_dataloader=loader)


class FadesIn(Rows):
    read = 0

    def __getitem__(self, index):
        self.read += 1
        return self.rows[index] * self.read / 50, index % 3

    def state_dict(self):
        return {'read': self.read}

    def load_state_dict(self, state):
        self.read = state['read']


@setup
def dataset_with_state():
    return loading(FadesIn())


@setup
def dataset_with_state_in_workers():
    return loading(FadesIn(), num_workers=2)


class Curriculum(Hook):
    def before_train_epoch(self, runner):
        runner.train_dataloader.dataset.scale += 0.5


@setup
def curriculum_that_persistent_workers_miss():
    return {
        **loading(Rows(), num_workers=1, persistent_workers=True),
        'custom_hooks': [Curriculum()],
    }


# Models


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def train_step(self, batch, optim_wrapper):
        fake = self.maker(torch.randn(BATCH, 4))
        of_critic = (self.critic(fake.detach()).sigmoid() - self.critic(batch[0]).sigmoid()).mean()
        optim_wrapper['critic'].update_params(of_critic)
        of_maker = -self.critic(fake).sigmoid().mean()
        optim_wrapper['maker'].update_params(of_maker)  # which leaves gradients in the critic
        return {'loss': of_critic + of_maker}


@setup
def gradients_left_between_steps():
    model = Gan()
    wrappers = {
        n: OptimWrapper(torch.optim.Adam(m.parameters())) for n, m in model.named_children()
    }
    return dict(model=model, loss=None, optim_wrapper=wrappers)


class AdapterOnly(nn.Sequential):
    def __init__(self):
        super().__init__(*net())
        self[0].requires_grad_(False)

    def state_dict(self, *args, **kwargs):
        whole = super().state_dict(*args, **kwargs)
        return {k: v for k, v in whole.items() if not k.startswith(('0.', '1.run', '1.num'))}


@setup
def state_dict_of_the_trained_part():
    return dict(model=AdapterOnly())


class Remembers(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer('means', torch.zeros(1, 4))
        self.register_buffer('last', None)

    def forward(self, rows):
        self.means = torch.cat([self.means, rows.mean(0, keepdim=True)])
        before, self.last = 0 if self.last is None else self.last, rows[0].clone()
        return super().forward(rows - self.means.mean(0) + before)


@setup
def buffers_that_grow_and_appear():
    return dict(model=Remembers())


@dataclasses.dataclass
class Tally:
    calls: int = 0


class HasExtraState(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.tally = Tally()

    def forward(self, rows):
        self.tally.calls += 1
        return super().forward(rows) * (1 + self.tally.calls / 20)

    def get_extra_state(self):
        return self.tally

    def set_extra_state(self, state):
        self.tally = state


@setup
def extra_state_that_is_an_object():
    return dict(model=HasExtraState())


class Anneals(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.temperature, self.hidden = 2.0, None
        self.register_buffer('centre', torch.zeros(4), persistent=False)

    def forward(self, rows):
        self.temperature *= 0.97
        self.centre += 0.1 * rows.mean(0)
        scores = super().forward(rows - self.centre) + (self.hidden[0] if self.hidden else 0)
        self.hidden = (0.5 * scores.detach(), None)
        return scores / self.temperature


@setup
def plain_attributes_of_the_model():
    return dict(model=Anneals())


# Optimizers and hooks


class HalfWeights(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.bfloat16)

    def forward(self, rows):
        return super().forward(rows.bfloat16()).float()


class KeepsFloat32(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {'lr': 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group['params']:
                exact = self.state[each].setdefault('exact', each.float())
                each.copy_(exact.sub_(each.grad.float(), alpha=group['lr']))


@setup
def float32_state_for_bfloat16_weights():
    model = HalfWeights()
    return dict(model=model, optim_wrapper=OptimWrapper(KeepsFloat32(model.parameters())))


class Once(Hook):
    """Calls `change(runner)` before one step."""

    def __init__(self, step, change):
        self.step, self.change = step, change

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.step:
            self.change(runner)


@setup
def layer_thawed_into_a_new_group():
    def thaw(runner):
        layer = runner.model[0].requires_grad_(True)
        runner.optim_wrapper.optimizer.add_param_group({'params': layer.parameters(), 'lr': 0.003})

    model = net()
    model[0].requires_grad_(False)
    wrapper = OptimWrapper(torch.optim.Adam(model[1:].parameters(), 0.01))
    return dict(model=model, optim_wrapper=wrapper, custom_hooks=[Once(4, thaw)])


@setup
def optimizer_swapped_for_another_kind():
    def swap(runner):
        runner.optim_wrapper.optimizer = torch.optim.SGD(runner.model.parameters(), 0.05, 0.9)

    return dict(custom_hooks=[Once(4, swap)])


@setup
def pruned_and_put_in_eval_mode_by_a_hook():
    def change(runner):
        prune.l1_unstructured(runner.model[3], 'weight', 0.3)
        runner.model[1].eval()

    return dict(custom_hooks=[Once(8, change)])


class Decays(Hook):
    def __init__(self):
        self.calls = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.calls += 1
        runner.optim_wrapper.param_groups[0]['lr'] = 0.1 / self.calls


@setup
def counter_in_a_hook():
    return dict(custom_hooks=[Decays()])


class Schedules(Hook):
    def before_train(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        self.average = torch.optim.swa_utils.AveragedModel(runner.model)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.scheduler.step()
        self.average.update_parameters(runner.model)

    def after_train(self, runner):
        runner.model.load_state_dict(self.average.module.state_dict())


@setup
def scheduler_and_average_that_a_hook_builds():
    return dict(custom_hooks=[Schedules()])


class Streamed(data.IterableDataset):
    def __iter__(self):
        return ((torch.full((4,), at % 7.0), at % 3) for at in itertools.count())


@setup
def stream_with_no_state():
    return {**loading(Streamed()), 'train_cfg': dict(max_iters=24)}


class Pools(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.pool = []

    def forward(self, rows):
        self.pool.append(rows)
        return super().forward(rows + random.choice(self.pool))


@setup
def list_that_grows_in_the_model():
    return dict(model=Pools())


# This cannot be restored, and must be said.


@setup
def transform_added_by_a_hook():
    def add(runner):
        runner.train_dataloader.dataset.transforms.append(torch.neg)

    return dict(custom_hooks=[Once(4, add)])


INEXACT = ('transform_added_by_a_hook',)
