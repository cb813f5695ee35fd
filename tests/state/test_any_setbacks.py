"""Whatever users' state is, any series of kills, stops, NaNs and new settings ends as a run would
that was only told of those settings, and of the steps to skip."""

import copy
import random
import signal
from collections import deque
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_pkg.hooks import Hook
from tests import kit


class Tally:
    def __init__(self):
        self.total = 0.0


# How each is built, and a function that changes it by a number and gives one back.
def count(owner, number):
    owner.count += 1
    return owner.count / 10


def flag(owner, number):
    owner.flag = not owner.flag
    return float(owner.flag)


def ring(owner, number):
    owner.ring.append(torch.tensor(number))
    return float(sum(owner.ring))


def history(owner, number):
    owner.history.setdefault(len(owner.history) % 3, []).append(number)
    return sum(map(len, owner.history.values())) / 10


def bank(owner, number):
    owner.bank.data[-1].lerp_(torch.tensor(number), 0.5)
    return float(owner.bank[-1])


def rebound(owner, number):
    owner.rebound = np.append(owner.rebound, number)
    return float(owner.rebound.mean())


def late(owner, number):
    owner.late = owner.late or [Tally()] * 2
    owner.late[0].total += number
    return owner.late[1].total / 10


def chance(owner, number):
    return owner.chance.random()


STATES = {
    count: 0,
    flag: False,
    ring: deque([torch.zeros(())] * 2, maxlen=2),
    history: {},
    bank: torch.zeros(100_000),
    rebound: np.zeros(0),
    late: None,
    chance: random.Random(0),
}


class Remembering:
    def set_up(self, kinds):
        self.kinds = kinds
        vars(self).update({kind.__name__: copy.deepcopy(STATES[kind]) for kind in kinds})

    def factor(self, tensor):
        return 1 + 0.01 * sum(kind(self, float(tensor.detach().mean())) for kind in self.kinds)


class Net(torch.nn.Sequential, Remembering):
    def __init__(self, kinds):
        super().__init__(*kit.net())
        self.set_up(kinds)

    def forward(self, points):
        return super().forward(points) * self.factor(points)


class Nudge(Hook, Remembering):
    def __init__(self, kinds):
        self.set_up(kinds)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.model[0].weight.data.mul_(self.factor(runner.model[4].weight))


KINDS = st.lists(st.sampled_from([*STATES]), max_size=4, unique=True)
SETBACKS = st.dictionaries(
    st.integers(1, 14),
    st.sampled_from(['kill', 'signal', 'signal in validation', 'new rate', 'nan']),
    min_size=1,
    max_size=4,
)


def setback_at(step, kind):
    if kind == 'kill':
        return kit.crash_at(step)
    if kind == 'signal in validation':
        return kit.signal_at('before_val_iter', -(-step // 5) * 5, signal.SIGTERM)
    return kit.signal_at('after_train_iter', step - 1, signal.SIGTERM)


def spoiling(steps):
    def spoil(runner):
        if runner.iter + 1 in steps and not runner.train_loop.skips_this_step:
            runner.train_loop.batch[0].fill_(float('nan'))

    return kit.At('before_train_iter', None, spoil)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    in_model=KINDS,
    in_hook=KINDS,
    setbacks=SETBACKS,
    by_epoch=st.booleans(),
    every=st.sampled_from([None, 2, 4]),
)
def test_it_ends_as_a_run_that_was_told(
    tmp_path_factory, in_model, in_hook, setbacks, by_epoch, every
):
    def run(folder, rate, *hooks, **keys):
        cfg = kit.config(folder, by_epoch=by_epoch, every=every, probes=False, resume=True, **keys)
        cfg['optim_wrapper']['optimizer']['lr'] = rate
        return kit.train(cfg, Nudge(in_hook), *hooks, model=dict(type=Net, kinds=in_model))

    def set_rate(runner):
        runner.optim_wrapper.param_groups[0]['lr'] = rates[
            max(s for s in rates if s <= runner.iter)
        ]

    folder, rates = tmp_path_factory.mktemp('setbacks'), {0: 0.01}
    nans = [step for step, kind in setbacks.items() if kind == 'nan']
    for step, kind in sorted(setbacks.items()):
        if kind != 'nan':
            with suppress(kit.Crash, SystemExit):
                run(folder, rates[max(rates)], spoiling(nans), setback_at(step, kind), skip_bad=4)
        if kind == 'new rate':
            done = torch.load((folder / 'last_checkpoint').read_text())['meta']['iter']
            rates.update({done: rates[max(rates)] / 2} if done < 15 else {})
    ours = run(folder, rates[max(rates)], spoiling(nans), skip_bad=4)
    told = tmp_path_factory.mktemp('told')
    expected = run(told, 0.01, kit.At('before_train_iter', None, set_rate), skip=dict(steps=nans))
    assert kit.weights(ours) == kit.weights(expected)
    logs = ''.join(path.read_text() for path in folder.glob('*/*.log'))
    assert 'bit-exact' not in logs
