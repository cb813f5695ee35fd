import itertools
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from runner_pkg import ConfigError, Runner
from runner_pkg.errors import CheckpointError
from runner_pkg.hooks import Hook
from tests import kit


def interrupted(cfg, *steps, stage='before_train_iter'):
    for step in steps:
        with pytest.raises(kit.Crash):
            kit.train(cfg, kit.crash_at(step, stage), resume=True)
    return kit.train(cfg, resume=True)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    stop=st.integers(1, 14),
    by_epoch=st.booleans(),
    workers=st.sampled_from([(0, False), (2, False), (1, True)]),
    accumulation=st.integers(1, 3),
    endless=st.booleans(),
    amp=st.booleans(),
)
@example(stop=5, by_epoch=True, workers=(1, True), accumulation=2, endless=False, amp=True)
@example(stop=10, by_epoch=False, workers=(2, False), accumulation=3, endless=False, amp=False)
def test_a_resumed_run_ends_bit_equal(
    tmp_path_factory, stop, by_epoch, workers, accumulation, endless, amp
):
    def make():
        cfg = kit.config(
            tmp_path_factory.mktemp('run'),
            by_epoch=by_epoch,
            workers=workers[0],
            persistent=workers[1],
            every=1,
        )
        if endless and not by_epoch:
            cfg['train_dataloader']['sampler'] = dict(type='InfiniteSampler')
        cfg['optim_wrapper'].update(accumulative_counts=accumulation)
        if amp:
            cfg['optim_wrapper'].update(type='AmpOptimWrapper', dtype='float16')
        cfg['param_scheduler'] = [
            dict(type='LinearLR', by_epoch=False, end=6),
            dict(type='OneCycleLR', eta_max=0.1, by_epoch=False, begin=6, total_steps=15),
        ]
        cfg['custom_hooks'] = [dict(type='EMAHook', momentum=0.1)]
        return cfg

    whole, parts = make(), make()
    assert kit.weights(interrupted(parts, stop)) == kit.weights(kit.train(whole))
    for kind in ('train', 'val', 'epoch'):
        logs = [
            [(r['iter'], r['loss']) for r in kit.records(c['work_dir'], kind)]
            for c in (whole, parts)
        ]
        assert logs[0] == logs[1]
    ema = [
        torch.load(f'{c["work_dir"]}/iter_15.pth')['state_dict']['0.weight'] for c in (whole, parts)
    ]
    assert torch.equal(*ema)


@pytest.mark.parametrize('workers, persistent', [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize('own_generator', [False, True])
@pytest.mark.parametrize('every', [None, 1])
def test_a_shuffling_loader_of_the_users_resumes_exactly(
    tmp_path, workers, persistent, own_generator, every
):
    def make(name):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        loader = DataLoader(
            kit.Points(noisy=True),
            4,
            True,
            num_workers=workers,
            persistent_workers=persistent,
            generator=generator,
        )
        return kit.config(tmp_path / name, every=every, train_dataloader=loader)

    with pytest.raises(kit.Crash):
        kit.train(make('b'), kit.crash_at(7))
    assert kit.weights(kit.train(make('b'), resume=True)) == kit.weights(kit.train(make('a')))


def test_a_run_with_no_seed_resumes_exactly(tmp_path):
    cfg = kit.config(tmp_path / 'a', every=1, randomness=None)
    whole = kit.train(cfg)
    resumed = kit.train(cfg, work_dir=tmp_path / 'b', resume=str(tmp_path / 'a/iter_7.pth'))
    assert kit.weights(resumed) == kit.weights(whole) and resumed.seed == whole.seed


@pytest.mark.parametrize('sampler', ['InfiniteSampler', 'DefaultSampler'])
def test_no_skipped_sample_is_read(tmp_path, sampler):
    cfg = kit.config(tmp_path, by_epoch=False, every=1, val_dataloader=None, val_evaluator=None)
    cfg['train_dataloader']['sampler'] = dict(type=sampler)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(13))
    kit.Points.reads = 0
    kit.train(cfg, resume=True)
    assert kit.Points.reads == 2 * 4 + 4  # and the run's first batch, to check the data


class Batches(Hook):
    """What this process has seen."""

    def state_dict(self):
        return None

    def __init__(self):
        self.seen = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.seen += data_batch[0].tolist()


def test_random_transforms_in_workers_differ_from_epoch_to_epoch(tmp_path):
    cfg, batches = kit.config(tmp_path, workers=1), Batches()
    cfg['train_dataloader']['shuffle'] = False
    kit.train(cfg, batches)
    assert len(set(map(tuple, batches.seen))) == 60


def test_another_batch_size_goes_on_from_the_same_sample_and_says_so(tmp_path):
    whole, rest = Batches(), Batches()
    kit.train(kit.config(tmp_path / 'a', noisy=False, every=2), whole)
    cfg = kit.config(tmp_path / 'b', noisy=False, resume=str(tmp_path / 'a/iter_2.pth'))
    cfg['train_dataloader']['batch_size'] = 6
    runner = kit.train(cfg, rest)
    assert rest.seen == whole.seen[8:] and runner.iter == runner.max_iters
    assert 'not bit-exact: a step took 4 samples and now takes 6' in kit.log_of(runner)
    assert 'train_dataloader.batch_size: 4 -> 6' in kit.log_of(runner)


class Endless(IterableDataset):
    at = 0

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            yield torch.full((4,), self.at % 7.0), self.at % 2


class Remembering(Endless):
    def state_dict(self):
        return {'at': self.at}

    def load_state_dict(self, state):
        self.at = state['at']


@pytest.mark.parametrize('dataset, workers', [(Endless, 0), (Remembering, 0), (Remembering, 1)])
def test_an_iterable_dataset_resumes_exactly(tmp_path, dataset, workers):
    loader = dict(dataset=dict(type=dataset), batch_size=4, num_workers=workers)
    whole, parts = (
        kit.config(tmp_path / n, by_epoch=False, every=1, train_dataloader=loader) for n in 'ab'
    )
    resumed = interrupted(parts, 8)
    assert kit.weights(resumed) == kit.weights(kit.train(whole))
    assert 'WARNING' not in kit.log_of(resumed)


class Stateful(Hook):
    def __init__(self):
        self.state = {'epochs': 0, 'steps': np.zeros(2, np.int32), 'seen': defaultdict(int)}

    def before_train_epoch(self, runner):
        self.state['epochs'] += 1

    def after_train_iter(self, runner, **_):
        self.state['steps'] += 1
        self.state['seen'][runner.epoch] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_hook_keeps_its_state_and_counts_each_epoch_once(tmp_path):
    runner = interrupted(kit.config(tmp_path, every=1, custom_hooks=[dict(type=Stateful)]), 3, 7)
    state = next(hook.state for hook in runner.hooks if isinstance(hook, Stateful))
    assert (state['epochs'], state['steps'].tolist()) == (3, [15, 15])
    assert state['seen'] == {0: 5, 1: 5, 2: 5}


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize(
    'stage, step, expected', [('after_val_iter', 10, [10, 15]), ('before_train_iter', 12, [15])]
)
def test_a_validation_runs_again_only_if_it_was_cut_short(
    tmp_path, by_epoch, stage, step, expected
):
    cfg, calls = kit.config(tmp_path, by_epoch=by_epoch), kit.Calls()
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(step, stage))
    kit.train(cfg, calls, resume=True)
    assert calls.at('after_val_epoch') == expected
    assert [record['iter'] for record in kit.records(tmp_path)] == list(range(1, 16))


def test_early_stopping_keeps_its_patience_across_a_resume(tmp_path):
    cfg = kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[5, 4, 3, 2, 1, 0]))
    cfg.update(
        train_cfg=dict(max_epochs=6),
        custom_hooks=[dict(type='EarlyStoppingHook', monitor='acc', patience=3)],
    )
    assert interrupted(cfg, 16).epoch == 4
    assert 'nothing to do' in kit.log_of(kit.train(cfg, resume=True))


@pytest.mark.parametrize('by_epoch, every', [(True, None), (True, 5), (False, None)])
def test_a_finished_run_does_nothing_until_its_limit_is_raised(tmp_path, by_epoch, every):
    def make(name, rounds):
        cfg = kit.config(tmp_path / name, by_epoch=by_epoch, every=every)
        cfg['train_cfg'].update({'max_epochs': rounds} if by_epoch else {'max_iters': 5 * rounds})
        cfg['param_scheduler'] = dict(type='ExponentialLR', gamma=0.9, by_epoch=by_epoch)
        return cfg

    kit.train(make('a', 2))
    calls = kit.Calls()
    again = kit.train(make('a', 2), calls, resume=True)
    assert not calls.at('before_train') and 'finished after step 10' in kit.log_of(again)
    longer = kit.train(make('a', 4), calls, resume=True)
    assert calls.at('after_val_epoch') == [15, 20]
    assert kit.weights(longer) == kit.weights(kit.train(make('b', 4)))


def test_resuming_an_empty_folder_starts_afresh(tmp_path):
    assert 'starting afresh' in kit.log_of(kit.train(kit.config(tmp_path), resume=True))


def test_a_missing_file_suggests_one_that_exists(tmp_path):
    kit.train(kit.config(tmp_path))
    with pytest.raises(ConfigError, match="Did you mean 'epoch_3.pth'"):
        kit.train(kit.config(tmp_path), resume='epoch_33.pth')


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    kit.train(kit.config(tmp_path))
    with pytest.raises(CheckpointError, match='of another model: 0.weight'):
        kit.train(kit.config(tmp_path), resume=True, model=dict(type=kit.net, width=5))


def test_a_copied_folder_resumes_from_its_own_files(tmp_path):
    cfg = kit.config(tmp_path / 'a', val_evaluator=dict(type=kit.Scripted, scores=[1, 2, 3]))
    cfg['default_hooks']['checkpoint'].update(max_keep_ckpts=1, save_best='acc')
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    shutil.copytree(tmp_path / 'a', tmp_path / 'b')
    kit.train(cfg, work_dir=tmp_path / 'b', resume=True)
    assert kit.checkpoints(tmp_path / 'a') == ['best_acc_epoch_1.pth', 'epoch_1.pth']
    assert kit.checkpoints(tmp_path / 'b') == ['best_acc_epoch_3.pth', 'epoch_3.pth']


def test_the_resume_method_moves_the_runner_at_once(tmp_path):
    whole = kit.train(kit.config(tmp_path / 'a'))
    runner = Runner.from_cfg(kit.config(tmp_path / 'b', randomness=dict(seed=9)))
    runner.resume(tmp_path / 'a/epoch_2.pth')
    assert (runner.epoch, runner.iter) == (2, 10)
    runner.train()
    assert kit.weights(runner) == kit.weights(whole)


@pytest.mark.parametrize('by_epoch', [True, False])
def test_checkpoints_pass_between_the_two_runners(tmp_path, by_epoch):
    def make(name):
        cfg = kit.base_model_config(tmp_path / name, by_epoch=by_epoch, noisy=False)
        if not by_epoch:
            cfg['train_dataloader']['sampler'] = dict(type='InfiniteSampler')
        cfg['param_scheduler'] = dict(
            type='OneCycleLR', eta_max=0.1, by_epoch=False, total_steps=15
        )
        return cfg

    name = 'epoch_2.pth' if by_epoch else 'iter_10.pth'
    theirs, seen, rest = kit.stock_runner(make('stock')), Batches(), Batches()
    theirs.register_hook(seen)
    theirs.train()
    ours = kit.train(make('ours'), rest, resume=str(tmp_path / 'stock' / name))
    assert (
        rest.seen == seen.seen[40:] and ours.optim_wrapper.get_lr() == theirs.optim_wrapper.get_lr()
    )
    last = sorted((tmp_path / 'ours').glob('*.pth'))[-1]
    back = kit.stock_runner({**make('back'), 'resume': True, 'load_from': str(last)})
    back.train()
    assert back.iter == 15 and kit.weights(back) == kit.weights(ours)


def test_schedulers_of_another_kind_are_run_forward(tmp_path):
    cfg = kit.config(tmp_path, param_scheduler=dict(type='LinearLR', by_epoch=False, end=9))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    runner = kit.train(cfg, resume=True, param_scheduler=dict(type='StepLR', step_size=1))
    assert [kit.records(tmp_path)[at]['lr'] for at in (5, 10)] == pytest.approx([1e-3, 1e-4])
    assert 'lr is 0.001, and was 0.0075' in kit.log_of(runner)


def test_another_kind_of_optimizer_is_refused(tmp_path):
    kit.train(kit.config(tmp_path))
    with pytest.raises(CheckpointError, match='it is Adam'):
        kit.train(kit.config(tmp_path), resume=True, optim_wrapper=dict(optimizer=dict(type='SGD')))


def test_a_sampler_of_torchs_resumes_exactly(tmp_path):
    whole, parts = (kit.config(tmp_path / name, every=1) for name in 'ab')
    sampler = dict(type='torch.utils.data.WeightedRandomSampler', weights=[1] * 20, num_samples=20)
    whole['train_dataloader']['sampler'] = parts['train_dataloader']['sampler'] = sampler
    assert kit.weights(interrupted(parts, 7)) == kit.weights(kit.train(whole))


class RemembersItsPlaceAlone(Remembering):
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __iter__(self):
        return ((point + self.noise.normal(), label) for point, label in super().__iter__())


def test_a_generator_that_a_streams_state_leaves_out_is_restored(tmp_path):
    loader = dict(dataset=dict(type=RemembersItsPlaceAlone), batch_size=4)
    whole, parts = (
        kit.config(tmp_path / n, by_epoch=False, every=1, train_dataloader=loader) for n in 'ab'
    )
    assert kit.weights(interrupted(parts, 8)) == kit.weights(kit.train(whole))
