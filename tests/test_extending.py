"""Custom steps, rules, sinks and registered state, beyond the manual's examples."""

import json

import pytest
import torch

from runner_pkg import ConfigError, Runner
from runner_pkg.analysis import Finding, about, rules
from runner_pkg.errors import RunError
from runner_pkg.logs.sinks import Sink
from runner_pkg.loops import PlainStep
from tests import clock, kit


class OwnObjective(PlainStep):
    def losses(self, batch):
        return self.loss(self.model(batch[0]), batch[1])


class OwnUpdate(OwnObjective):
    def train(self, batch):
        with self.optim_wrapper.optim_context(self.model):
            loss = self.losses(self.on_device(batch))
        self.optim_wrapper.update_params(loss)
        return {'loss': loss}


@pytest.mark.parametrize('step', [OwnObjective, OwnUpdate])
def test_a_step_that_does_the_same_gives_the_same_weights_and_phases(tmp_path, step):
    cfg = kit.config(tmp_path / 'a')
    cfg['optim_wrapper'].update(type='AmpOptimWrapper', accumulative_counts=2)
    custom = kit.train(cfg, work_dir=tmp_path / 'b', custom_step=dict(type=step))
    assert kit.weights(custom) == kit.weights(kit.train(cfg))
    phases = json.loads((tmp_path / 'b/diagnosis.json').read_text())['phases']
    assert all(phases[name] for name in ('forward', 'backward', 'optimizer'))


def test_a_wrapper_with_its_own_update_is_honoured(tmp_path):
    runner = Runner.from_cfg(kit.config(tmp_path))
    before = runner.model[0].weight.clone()
    runner.optim_wrapper.update_params = lambda loss: None
    runner.train()
    assert torch.equal(runner.model[0].weight, before)


class Counter:
    count = 0

    def state_dict(self):
        return {'count': self.count}

    def load_state_dict(self, state):
        self.count = state['count']


class Annealing(Counter, OwnObjective):
    def losses(self, batch):
        self.count += 1
        return super().losses(batch) / self.count


def test_a_step_keeps_its_state(tmp_path):
    whole, parts = (kit.config(tmp_path / n, custom_step=dict(type=Annealing)) for n in 'ab')
    with pytest.raises(kit.Crash):
        kit.train(parts, kit.crash_at(7))
    assert kit.weights(kit.train(parts, resume=True)) == kit.weights(kit.train(whole))


@pytest.mark.parametrize(
    'keys, message',
    [
        (dict(custom_step=dict(type='PlainStp')), "custom_step: .* Did you mean 'PlainStep'"),
        (dict(custom_step=dict(type=OwnUpdate, rate=1)), "OwnUpdate has no argument 'rate'"),
        (dict(custom_step=dict(type=Counter)), 'custom_step: its type must be a subclass'),
        (dict(custom_step=dict(type='ModelStep')), 'needs a model with train_step'),
        (
            dict(custom_hooks=[dict(type='SinkHook', sink=dict(type='No'))]),
            r'\[0\].sink: .* no sink',
        ),
        (dict(custom_hooks=[dict(type='SinkHook', sink=print)]), 'sink must be a'),
    ],
)
def test_a_mistake_is_named_before_the_first_step(tmp_path, keys, message):
    calls = kit.Calls()
    with pytest.raises(ConfigError, match=message):
        kit.train(kit.config(tmp_path, **keys), calls)
    assert not calls.at('before_train_iter')


@pytest.mark.parametrize('stage', ['before_run', 'before_train'])
def test_a_part_gets_its_state_whenever_it_is_registered(tmp_path, stage):
    def hooks(counter):
        def count(runner):
            counter.count += 1

        register = kit.At(stage, None, lambda runner: runner.register_state('n', counter))
        return register, kit.At('after_train_iter', None, count)

    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path), *hooks(Counter()), kit.crash_at(7))
    counter = Counter()
    runner = kit.train(kit.config(tmp_path), *hooks(counter), resume=True)
    assert counter.count == 15 and 'WARNING' not in kit.log_of(runner)


def test_a_part_that_the_checkpoint_lacks_is_named(tmp_path):
    kit.train(kit.config(tmp_path))
    runner = Runner.from_cfg(kit.config(tmp_path, resume='epoch_1.pth'))
    runner.register_state('new', Counter())
    runner.train()
    assert "may not be bit-exact: the file holds no state of 'new'" in kit.log_of(runner)


def test_a_part_that_cannot_be_saved_is_refused(tmp_path):
    runner, counter = Runner.from_cfg(kit.config(tmp_path)), Counter()
    with pytest.raises(ConfigError, match="'n' is a dict, which needs both"):
        runner.register_state('n', {})
    runner.register_state('n', counter)
    with pytest.raises(ConfigError, match="has the name 'n' already"):
        runner.register_state('n', Counter())
    counter.count = object()
    with pytest.raises(RunError, match=r'not n.count \(object\)'):
        runner.train()
    assert runner.iter == 0


class Keeping(Sink):
    def __init__(self):
        self.events = []

    def open(self, context):
        self.events.append(('open', context.training))

    def rewind(self, step):
        self.events.append(('rewind', step))

    def write(self, record):
        self.events.append((record.kind, record.iter))
        if record.iter == 5:
            raise OSError('the server is down')

    def close(self):
        self.events.append(('close',))


def test_a_sink_hears_the_whole_run_and_its_failure_costs_one_warning(tmp_path):
    sink = Keeping()
    runner = kit.train(kit.config(tmp_path, custom_hooks=[dict(type='SinkHook', sink=sink)]))
    runner.val()
    assert sink.events == [
        *[('open', True), ('rewind', 0), ('val', 5), ('train', 10), ('val', 10), ('train', 15)],
        *[('val', 15), ('close',), ('open', False), ('val', 15), ('close',)],
    ]
    assert kit.log_of(runner).count('could not write a record: OSError: the server is down') == 1


@pytest.mark.parametrize(
    'broken',
    [
        lambda run: 1 / 0,
        lambda run: ['not a finding'],
        lambda run: [Finding('a', 'b', 0.5, None, (1, 2), 'c', 'd')],
        lambda run: (1 / 0 for _ in 'a'),
    ],
)
def test_a_broken_rule_costs_a_warning_and_no_other_finding(
    tmp_path, monkeypatch, fake_clock, broken
):
    def sound(run):
        return run.finding('mine', 'here', run.train_s / 2, about(run.train_s / 2), 'is lost.', '')

    monkeypatch.setitem(rules.RULES, 'broken', broken)
    monkeypatch.setitem(rules.RULES, 'sound', sound)
    runner = kit.train(
        kit.config(tmp_path), kit.At('after_train_iter', 3, lambda _: clock.sleep(0.2))
    )
    result = json.loads((tmp_path / 'diagnosis.json').read_text())
    assert result['state'] == 'finished' and 'mine' in [
        each['cause'] for each in result['findings']
    ]
    assert kit.log_of(runner).count('WARNING: The diagnosis rule broken failed') == 1
