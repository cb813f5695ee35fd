import random

import pytest
import torch

from runner_pkg import ConfigError
from runner_pkg.errors import NonFiniteError
from runner_pkg.hooks import Hook
from tests import kit
from tests.recovery import faulty
from tests.recovery.faulty import config


class Moody(faulty.Spoiled):
    """It has a generator of its own."""

    def __init__(self, **keys):
        super().__init__(**keys)
        self.own = random.Random(5)

    def __getitem__(self, index):
        shift = self.own.random()
        point, label = super().__getitem__(index)
        return point + shift, label


class Thaws(Hook):
    """What only going back in the same process must undo: a flag, and a list that grows."""

    def __init__(self):
        self.has_thawed, self.losses = False, []

    def before_train(self, runner):
        runner.model[0].requires_grad_(False)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(float(outputs['loss'].detach()))
        if runner.iter >= 1 and not self.has_thawed:
            self.has_thawed = True
            runner.model[0].requires_grad_(True)


def skips_of(runner):
    skips = runner.train_loop.loader.skips
    return dict(samples=list(skips.samples.items()), steps=sorted(skips.steps))


def losses(work_dir):
    return [(each['iter'], each['loss']) for each in kit.records(work_dir)]


ACCUMULATING = dict(optimizer=dict(type='AdamW', lr=0.01), accumulative_counts=3)
FAULTS = {
    'raises': dict(how='raises', bad=(5, 6, 30)),
    'raises in workers': dict(how='raises', bad=(5, 6, 30), workers=2),
    'in persistent workers': dict(how='ragged', bad=(2, 30), workers=2, persistent=True),
    'a whole batch': dict(how='raises', bad=(4, 5, 6, 7), shuffle=False),
    'nan': dict(how='nan'),
    'nan by iterations': dict(how='nan', by_epoch=False, workers=1),
    'gradient': dict(how='zero', first=faulty.Length),
    'pending gradient': dict(how='zero', first=faulty.Length, optim_wrapper=ACCUMULATING, every=1),
}


@pytest.mark.slow
@pytest.mark.parametrize('name', FAULTS)
def test_it_ends_bit_equal_to_a_run_that_was_told_and_so_it_does_across_a_crash(tmp_path, name):
    def cfg(folder, **keys):
        schedule = dict(type='ExponentialLR', gamma=0.95, by_epoch=False)
        keys = {'shuffle': True, 'param_scheduler': schedule, **FAULTS[name], **keys}
        return config(tmp_path / folder, **keys)

    found = kit.train(cfg('found', skip_bad=9))
    assert len(found.train_loop.loader.skips) and 'bit-exact' not in kit.log_of(found)
    assert 'Skipped ' in kit.log_of(found) and not list(tmp_path.rglob('restore_point*'))
    told = kit.train(cfg('told', skip=skips_of(found)))
    assert kit.weights(found) == kit.weights(told)
    assert losses(tmp_path / 'found') == losses(tmp_path / 'told')
    assert kit.checkpoints(tmp_path / 'found') == kit.checkpoints(tmp_path / 'told')

    with pytest.raises(kit.Crash):
        kit.train(cfg('cut', skip_bad=9), kit.crash_at(12))
    resumed = kit.train(cfg('cut', skip_bad=9, resume=True))
    assert kit.weights(resumed) == kit.weights(told) and skips_of(resumed) == skips_of(told)
    assert 'bit-exact' not in kit.log_of(resumed)


def test_it_is_what_a_hand_written_loop_does(tmp_path):
    class Both(faulty.Spoiled):
        def __getitem__(self, index):
            return self.nan(self.points[0], 0) if index == 22 else super().__getitem__(index)

    dataset, keys = Both('raises'), dict(val_dataloader=None, val_evaluator=None, skip_bad=4)
    model, twin = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    twin.load_state_dict(model.state_dict())
    cfg = config(tmp_path, 'nan', model=model, **keys)
    cfg['train_dataloader']['dataset'] = dataset
    kit.train(cfg)
    optimizer = torch.optim.Adam(twin.parameters(), lr=0.01)
    for start in [each for each in range(0, 40, 4) if each != 20] * 3:
        samples = [dataset[index] for index in range(start, start + 4) if index != 13]
        points, labels = torch.utils.data.default_collate(samples)
        torch.nn.functional.cross_entropy(twin(points), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(model.weight, twin.weight)


@pytest.mark.parametrize('workers', [0, 2])
def test_a_dataset_with_a_generator_of_its_own_is_put_back_too(tmp_path, workers):
    def run(folder, **keys):
        cfg = config(tmp_path / folder, 'raises', workers=workers, noisy=False, **keys)
        cfg['train_dataloader']['dataset']['type'] = Moody
        return kit.train(cfg)

    found = run('found', skip_bad=1)
    assert kit.weights(found) == kit.weights(run('told', skip=dict(samples=[13])))
    assert ('Going back' in kit.log_of(found)) == (workers == 0)


def test_going_back_undoes_what_hooks_have_done_and_restarts_an_endless_sampler(tmp_path):
    def run(folder, **keys):
        cfg, hook = config(tmp_path / folder, 'nan', by_epoch=False, **keys), Thaws()
        del cfg['train_dataloader']['shuffle']
        cfg['train_dataloader']['sampler'] = dict(type='InfiniteSampler', shuffle=False)
        runner = kit.train(cfg, hook)
        return kit.weights(runner), hook.losses, 'bit-exact' in kit.log_of(runner)

    assert run('found', skip_bad=2) == run('told', skip=dict(steps=[4, 14]))


def test_a_sample_that_draws_nothing_takes_no_going_back(tmp_path):
    runner = kit.train(config(tmp_path, 'raises', noisy=False, skip_bad=1))
    assert 'Going back' not in kit.log_of(runner) and 'images/13.png' in kit.log_of(runner)


@pytest.mark.parametrize('how, kind', [('raises', OSError), ('nan', NonFiniteError)])
def test_past_the_limit_it_fails_as_before(tmp_path, how, kind):
    with pytest.raises(kind):
        kit.train(config(tmp_path, how, bad=(5, 13, 33), skip_bad=2))
    assert faulty.failure_in(tmp_path)['samples'] == [33]


def test_a_failed_run_goes_on_once_it_may_skip(tmp_path):
    with pytest.raises(NonFiniteError):
        kit.train(config(tmp_path / 'a', 'nan', every=2))
    resumed = kit.train(config(tmp_path / 'a', 'nan', every=2, resume=True, skip_bad=3))
    told = kit.train(config(tmp_path / 'b', 'nan', skip=dict(steps=[4, 14, 24])))
    assert kit.weights(resumed) == kit.weights(told) and 'bit-exact' not in kit.log_of(resumed)


@pytest.mark.parametrize(
    'keys',
    [
        dict(skip_bad=-1),
        dict(skip_bad=True),
        dict(skip=dict(steps=[0])),
        dict(skip=dict(samples='3')),
    ]
    + [dict(explain='soon'), dict(micro_batch_size='half'), dict(micro_batch_size=0)],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        kit.train(kit.config(tmp_path, **keys))


class Collects(torch.nn.Sequential):
    """As transformers' models do, it puts a hook on a layer in its first call."""

    def __init__(self):
        super().__init__(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        self.is_hooked = False

    def forward(self, points):
        if not self.is_hooked:
            self.is_hooked = True
            self[0].register_forward_hook(lambda layer, inputs, output: output * 2)
        return super().forward(points)


def test_a_hook_that_a_model_puts_on_itself_is_there_once_after_a_resume_or_going_back(tmp_path):
    def cfg(folder, **keys):
        return config(tmp_path / folder, 'nan', model=dict(type=Collects), **keys)

    told = kit.train(cfg('told', skip=dict(steps=[4, 14, 24])))
    with pytest.raises(kit.Crash):
        kit.train(cfg('found', skip_bad=3), kit.crash_at(12))
    assert kit.weights(kit.train(cfg('found', skip_bad=3, resume=True))) == kit.weights(told)


@pytest.mark.parametrize('skipped', [1, 2, 4])
def test_an_accumulation_with_a_skipped_step_is_the_mean_of_the_others(tmp_path, skipped):
    model, twin = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    twin.load_state_dict(model.state_dict())
    wrapper = dict(optimizer=dict(type='SGD', lr=1.0), accumulative_counts=4)
    keys = dict(model=model, optim_wrapper=wrapper, train_cfg=dict(max_iters=4), by_epoch=False)
    kit.train(config(tmp_path, 'nan', bad=(), noisy=False, skip=dict(steps=[skipped]), **keys))
    samples = [kit.Points(40)[index] for index in range(16) if index // 4 + 1 != skipped]
    points, labels = torch.utils.data.default_collate(samples)
    loss = torch.nn.functional.cross_entropy(twin(points), labels)
    loss.backward()
    torch.testing.assert_close(model.weight, twin.weight - twin.weight.grad)
    assert losses(tmp_path) == [(4, pytest.approx(loss.item()))]


def test_a_skipped_step_is_in_no_mean(tmp_path):
    cfg = config(tmp_path, 'nan', skip_bad=3)
    cfg['default_hooks']['logger']['interval'] = 1
    kit.train(cfg)
    first = [each.get('loss') for each in kit.records(tmp_path)[:10]]
    assert first.pop(3) is None
    assert kit.records(tmp_path, 'epoch')[0]['loss'] == pytest.approx(sum(first) / 9)


def test_of_a_divergence_the_batch_that_set_it_off_is_skipped(tmp_path):
    keys = dict(model=dict(type='Linear', in_features=4, out_features=1), val_evaluator=None)
    keys.update(loss=faulty.Squared(), optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)))
    cfg = config(tmp_path, 'huge', bad=(29,), skip_bad=3, **keys)
    cfg['model'] = dict(
        type=lambda: torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    )
    assert skips_of(kit.train(cfg))['steps'] == [8, 18, 28]
