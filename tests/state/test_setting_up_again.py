"""Hooks that set up what no file can hold: an open file, or a function on a layer or a weight."""

import multiprocessing
import os
import queue

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset

from runner_pkg.data.batches import digest_of
from runner_pkg.hooks import Hook
from tests import kit


class Scored(Hook):
    def __init__(self):
        self.done, self.scores = False, []

    def after_val_epoch(self, runner, metrics=None):
        self.scores.append(metrics['loss'])

    def decay_once(self, runner):
        if not self.done:
            self.done = True
            runner.optim_wrapper.param_groups[0]['lr'] *= 0.1


class DecaysBesideAFile(Scored):
    def before_train_epoch(self, runner):
        self.file = open(os.devnull, 'w')  # noqa: SIM115

    def after_train_epoch(self, runner):
        self.file.close()
        self.decay_once(runner)


class DecaysBesideALazyFile(Scored):
    file = None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.file = self.file or open(os.devnull, 'w')  # noqa: SIM115
        if runner.iter >= 2:
            self.decay_once(runner)

    def after_run(self, runner):
        self.file.close()


class MasksGradients(Scored):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if not self.done and runner.iter >= 1:
            weight = runner.model[0].weight
            mask = self.mask = (weight.abs() > weight.abs().median()).float()
            weight.register_hook(lambda gradient: gradient * mask)
            self.decay_once(runner)


class FlipsALayer(Scored):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if not self.done:
            self.done = True
            self.handle = runner.model[0].register_forward_hook(lambda _, __, output: -output)


class AveragesLate(Scored):
    average = None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if self.average is None:
            self.average = AveragedModel(runner.model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        self.average.update_parameters(runner.model)
        self.scores.append(digest_of([*self.average.parameters()]))


class CountsThroughNumpy(Scored):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if not self.done:
            self.done, self.total = True, torch.zeros(1)
            self.as_array = self.total.numpy()
        self.as_array += 1
        self.scores.append(self.total.item())


class NotesAToken(Scored):
    last_token = None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.scores.append(self.last_token)
        self.last_token = '<mask>'


class SwapsANormLayer(Scored):
    def after_train_epoch(self, runner):
        if runner.epoch == 0:
            old, new = runner.model[1], nn.BatchNorm1d(8, momentum=0.5)
            new.load_state_dict(old.state_dict())
            runner.model[1] = new


class ShrinksInValidation(Scored):
    def after_val_epoch(self, runner, metrics=None):
        super().after_val_epoch(runner, metrics)
        runner.model[0].weight.data.mul_(0.9)


class AddsAGroupAndSetsRates(Scored):
    def after_train_epoch(self, runner):
        if runner.epoch == 0:
            optimizer = runner.optim_wrapper.optimizer
            optimizer.add_param_group({'params': [optimizer.param_groups[0]['params'].pop()]})

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in runner.optim_wrapper.optimizer.param_groups:
            group['lr'] = 0.02 * (1 - runner.iter / 15)


class CountsInSharedMemory(Scored):
    def __init__(self):
        super().__init__()
        self.count = multiprocessing.Value('i', 0)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.count.value += 1
        self.scores.append(self.count.value)


class ResetsTheOptimizer(Scored):
    def before_train_epoch(self, runner):
        runner.optim_wrapper.optimizer.state.clear()


class KeepsAMaskOnAWeight(Scored):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        weight = runner.model[0].weight
        if runner.iter == 1:
            weight.mask = weight.detach() > 0
        weight.data.mul_(getattr(weight, 'mask', 1))


def run(folder, *hooks, **keys):
    return kit.train(kit.config(folder, resume=True, **keys), *hooks)


def halt_at(step):
    return kit.At('after_train_iter', step - 1, lambda runner: runner.halt('a test', save=True))


@pytest.mark.parametrize('stop', [5, 7])
@pytest.mark.parametrize('kind', Scored.__subclasses__())
def test_the_resume_is_exact_and_scores_alike(tmp_path, kind, stop):
    whole, resumed = kind(), kind()
    expected = run(tmp_path / 'whole', whole)
    run(tmp_path / 'parts', kind(), halt_at(stop))
    runner = run(tmp_path / 'parts', resumed)
    assert digest_of([*runner.model.parameters()]) == digest_of([*expected.model.parameters()])
    assert resumed.scores == whole.scores
    assert 'bit-exact' not in kit.log_of(runner)


def test_a_lazy_layer_resumes_with_no_warning(tmp_path):
    def model():
        return nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 2))

    run(tmp_path, halt_at(7), model=model())
    assert 'bit-exact' not in kit.log_of(run(tmp_path, model=model()))


def test_a_queue_with_items_is_named(tmp_path):
    class Queues(Hook):
        def __init__(self):
            self.waiting = queue.Queue()

        def after_train_epoch(self, runner):
            self.waiting.put(runner.epoch)

    run(tmp_path, Queues(), halt_at(7))
    assert 'Queues.waiting changed in training' in kit.log_of(run(tmp_path, Queues()))


class Cached(kit.Points):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        self.cache[index] = f'PATIENT {index}'
        return super().__getitem__(index)


class CachedStream(IterableDataset):
    def __init__(self):
        self.rows = Cached()
        self.cache = self.rows.cache

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


@pytest.mark.parametrize('kind', [Cached, CachedStream])
def test_a_cache_that_a_hook_holds_is_in_no_file(tmp_path, kind):
    dataset, hook = kind(), Scored()
    hook.cache = dataset.cache
    run(tmp_path, hook, train_dataloader=DataLoader(dataset, 4))
    files = [path for path in tmp_path.rglob('*') if path.is_file()]
    samples = [text.encode() for text in dataset.cache.values()]  # the diagnosis may quote code
    assert samples and not [path for path in files for text in samples if text in path.read_bytes()]


def test_a_change_through_data_in_the_last_validation_counts_in_a_longer_run(tmp_path):
    run(tmp_path / 'parts', ShrinksInValidation(), train_cfg=dict(max_epochs=2))
    whole = run(tmp_path / 'whole', ShrinksInValidation())
    assert kit.weights(run(tmp_path / 'parts', ShrinksInValidation())) == kit.weights(whole)


class StepsItsOwnSchedule(Hook):
    def __init__(self, optimizer):
        self.schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 15)
        self.rates = {}

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.rates[runner.iter] = runner.optim_wrapper.param_groups[0]['lr']
        self.schedule.step()


def test_a_new_rate_reaches_a_schedule_that_a_hook_steps(tmp_path):
    def rates(rate, *hooks):
        model = kit.net()
        optimizer = torch.optim.Adam(model.parameters(), rate)
        run(
            tmp_path,
            hook := StepsItsOwnSchedule(optimizer),
            *hooks,
            model=model,
            optim_wrapper=optimizer,
        )
        return [hook.rates.get(step) for step in (7, 12)]

    rates(0.1, halt_at(7))
    assert rates(0.01) == pytest.approx([0.01 * 7 / 15, 0.01 * 12 / 15])


def test_new_settings_reach_a_group_that_training_added(tmp_path):
    class Adds(Hook):
        after_train_epoch = AddsAGroupAndSetsRates.after_train_epoch

    run(tmp_path, Adds(), halt_at(7))
    optimizer = dict(type='Adam', lr=0.001, weight_decay=0.1)
    groups = run(
        tmp_path, Adds(), optim_wrapper=dict(optimizer=optimizer)
    ).optim_wrapper.param_groups
    assert [(group['lr'], group['weight_decay']) for group in groups] == [(0.001, 0.1)] * 2


def test_a_buffer_that_training_adds_may_be_infinite(tmp_path):
    def observe(runner):
        runner.model[0].register_buffer('least', torch.tensor(float('inf')))

    run(tmp_path, kit.At('after_train_iter', 2, observe))
    assert kit.checkpoints(tmp_path)[-1] == 'epoch_3.pth'


def test_a_login_that_a_hook_keeps_is_in_no_file(tmp_path):
    class LogsIn(Hook):
        def after_train_epoch(self, runner):
            self.auth, self.cookies = ('me', 'made-up-1'), {'sessionid': 'made-up-2'}

    run(tmp_path, LogsIn())
    assert not [path for path in tmp_path.rglob('*.pth*') if b'made-up' in path.read_bytes()]


def test_pending_gradients_outlast_a_repeated_before_train_epoch(tmp_path):
    class Clears(Hook):
        def before_train_epoch(self, runner):
            runner.optim_wrapper.zero_grad()

    keys = dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=5))
    run(tmp_path / 'parts', Clears(), halt_at(7), **keys)
    resumed, whole = (run(tmp_path / name, Clears(), **keys) for name in ('parts', 'whole'))
    assert kit.weights(resumed) == kit.weights(whole)


def test_a_rate_that_a_hook_noted_in_the_first_step_follows_the_config(tmp_path):
    class Decays(Hook):
        base = None

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            (group,) = runner.optim_wrapper.param_groups
            self.base = self.base or group['lr']
            group['lr'] = self.base / (runner.iter + 1)

    run(tmp_path, Decays(), halt_at(7))
    resumed = run(tmp_path, Decays(), optim_wrapper=dict(optimizer=dict(type='Adam', lr=0.003)))
    assert resumed.optim_wrapper.param_groups[0]['lr'] == pytest.approx(0.003 / 15)


def test_without_its_schedule_a_run_goes_on_at_the_configs_rate(tmp_path):
    run(tmp_path, halt_at(7), param_scheduler=dict(type='ExponentialLR', gamma=0.1))
    assert run(tmp_path).optim_wrapper.param_groups[0]['lr'] == 0.01


def test_a_new_list_that_training_uses_up_is_refused(tmp_path):
    class Pops(Hook):
        def __init__(self, milestones):
            self.milestones = milestones

        def after_train_epoch(self, runner):
            self.milestones.pop(0)

    run(tmp_path, halt_at(7), custom_hooks=[dict(type=Pops, milestones=[1, 2, 3])])
    with pytest.raises(ValueError, match=r'Set milestones=\[1, 2, 3\]'):
        run(tmp_path, custom_hooks=[dict(type=Pops, milestones=[1, 2, 4])])
