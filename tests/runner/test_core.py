"""The core is thin, and the features around it are hooks that a user could have written."""

import gc
import inspect
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from runner_pkg import Runner, recovery
from runner_pkg.config.keys import KEYS
from runner_pkg.errors import ConfigError, NonFiniteError, RunError, StepError
from runner_pkg.hooks import Hook
from tests import clock, kit


def test_the_constructor_names_each_key_with_a_type():
    parameters = dict(inspect.signature(Runner).parameters)
    del parameters['cfg'], parameters['unknown']
    assert parameters.keys() == KEYS.keys()
    assert [name for name, p in parameters.items() if p.annotation is p.empty] == []
    assert [name for name in parameters if name not in Runner.__doc__] == []


def test_each_public_method_has_a_docstring():
    public = {name: member for name, member in vars(Runner).items() if name[0] != '_'}
    assert len(public) > 20 and [name for name in public if not public[name].__doc__] == []


def test_the_model_is_a_few_frames_from_train(tmp_path):
    runner, stacks = Runner.from_cfg(kit.config(tmp_path, probes=False)), []
    runner.model.register_forward_pre_hook(lambda *_: stacks.append(inspect.stack(0)))
    runner.register_hook(kit.At('after_train_iter', 0, lambda runner: runner.halt('enough')))
    runner.train()
    package = kit.ROOT / 'runner_pkg'
    ours = [frame for frame in stacks[0] if Path(frame.filename).is_relative_to(package)]
    assert ours[-1].function == 'train' and len(ours) <= 8
    assert len({frame.filename for frame in ours}) <= 3


@pytest.mark.slow
def test_importing_the_core_loads_no_optional_feature():
    code = 'import sys, runner_pkg.runner; print(*sys.modules)'
    loaded = subprocess.check_output([sys.executable, '-c', code], text=True).split()
    optional = tuple(f'runner_pkg.{name}' for name in ('recovery', 'profiling', 'analysis'))
    assert 'runner_pkg.loops.train' in loaded
    assert [name for name in loaded if name.startswith(optional)] == []


def test_the_core_trains_and_resumes_with_no_builtin_hook(tmp_path):
    def train(folder, *hooks, **keys):
        runner = Runner.from_cfg(kit.config(tmp_path / folder, **keys))
        for hook in list(runner.builtin_hooks):
            runner.unregister_hook(hook)
        for hook in hooks:
            runner.register_hook(hook)
        runner.train()
        return kit.weights(runner)

    with pytest.raises(kit.Crash):
        train('a', kit.crash_at(7))
    assert train('a', resume=True) == kit.weights(kit.train(kit.config(tmp_path / 'b')))


def nan_at(step):
    def poison(runner):
        runner.train_loop.batch[0].fill_(float('nan'))

    return kit.At('before_train_iter', step - 1, poison)


def test_skip_bad_does_the_same_as_one_of_the_users_hooks(tmp_path):
    by_key = kit.train(kit.config(tmp_path / 'a', skip_bad=1), nan_at(8))
    by_hook = kit.train(kit.config(tmp_path / 'b'), nan_at(8), recovery.SkipBadHook(1))
    assert by_hook.iter == 15 and kit.weights(by_hook) == kit.weights(by_key)


def test_check_finite_works_as_one_of_the_users_hooks(tmp_path):
    with pytest.raises(NonFiniteError, match='at step 8'):
        kit.train(kit.config(tmp_path, check_finite=False), nan_at(8), recovery.CheckFiniteHook())


def test_max_time_works_as_one_of_the_users_hooks(tmp_path, fake_clock):
    slow = kit.At('before_train_iter', None, lambda _: clock.sleep(25))
    assert kit.train(kit.config(tmp_path), slow, recovery.MaxTimeHook('1m')).iter == 3


def test_between_steps_comes_after_each_step_and_each_epoch(tmp_path):
    seen = []
    note = kit.At('between_steps', None, lambda runner: seen.append((runner.epoch, runner.iter)))
    kit.train(kit.config(tmp_path), note)
    assert seen[:7] == [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 5), (1, 6)] and len(seen) == 18


class TriesAgain(Hook):
    """Calls step 8 bad once, and goes back if it has a snapshot."""

    def __init__(self, snapshot_at):
        self.snapshot_at, self.steps, self.errors = snapshot_at, [], []

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def between_steps(self, runner):
        if runner.iter == self.snapshot_at:
            runner.restore_points.snapshot()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.steps.append(runner.iter + 1)
        if runner.iter + 1 == 8 and not self.errors:
            runner.stopper.fail(8, 'I do not like step 8.')

    def on_bad_step(self, runner, error):
        self.errors.append(error)
        if self.snapshot_at:
            runner.restore_points.rewind(error.step - 1)


def test_a_users_hook_goes_back_and_the_steps_come_again_alike(tmp_path):
    hook = TriesAgain(snapshot_at=6)
    runner = kit.train(kit.config(tmp_path / 'a'), hook)
    assert hook.steps == [*range(1, 9), *range(7, 16)]
    assert kit.weights(runner) == kit.weights(kit.train(kit.config(tmp_path / 'b')))
    assert [record['iter'] for record in kit.records(tmp_path / 'a')] == list(range(1, 16))


@pytest.mark.parametrize('skip_bad', [0, 3])
def test_a_bad_step_that_no_hook_goes_back_from_ends_the_run(tmp_path, skip_bad):
    with pytest.raises(StepError, match='I do not like step 8') as caught:
        kit.train(kit.config(tmp_path, skip_bad=skip_bad), TriesAgain(snapshot_at=None))
    assert type(caught.value) is StepError and kit.checkpoints(tmp_path) == ['epoch_1.pth']


@pytest.mark.parametrize(
    ('call', 'where'),
    [
        (lambda points: points.rewind(5), 'on_bad_step'),
        (lambda points: points.snapshot(), 'between_steps'),
    ],
)
def test_a_restore_point_is_refused_in_the_middle_of_a_step(tmp_path, call, where):
    hook = kit.At('after_train_iter', 7, lambda runner: call(runner.restore_points))
    with pytest.raises(RunError, match=f'Call it in {where}'):
        kit.train(kit.config(tmp_path), hook)


class GivesUp(TriesAgain):
    """After step 12 it calls all from step 7 on bad. The second try scores worse."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == 12 and not self.errors:
            runner.stopper.fail(7, 'It went wrong at step 7.')

    def after_going_back(self, runner):
        runner.val_evaluator.metrics[0].scores = [5, 1, 1]


def test_going_back_gives_up_the_later_files_and_keeps_the_best_model(tmp_path):
    cfg = kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[5, 9, 9]))
    cfg['default_hooks']['checkpoint'].update(save_best='acc', max_keep_ckpts=1)
    hook, left = GivesUp(snapshot_at=6), []

    def look(runner):
        if hook.errors:
            left.extend([*kit.checkpoints(tmp_path), (tmp_path / 'last_checkpoint').read_text()])

    runner = kit.train(cfg, hook, kit.At('before_train_iter', 7, look))
    assert left == ['best_acc_epoch_1.pth', 'iter_6.pth', str(tmp_path / 'iter_6.pth')]
    assert kit.checkpoints(tmp_path) == ['best_acc_epoch_1.pth', 'epoch_3.pth']
    assert runner.message_hub.get_info('best_score') == 5
    given_up = sorted(path.name for path in tmp_path.glob('abandoned_*/*.pth'))
    assert given_up == ['best_acc_epoch_2.pth', 'epoch_2.pth']


def test_a_run_that_may_go_back_shows_one_best_model_at_any_time(tmp_path):
    cfg = kit.config(tmp_path, skip_bad=1, val_evaluator=dict(type=kit.Scripted, scores=[1, 2, 3]))
    cfg['default_hooks']['checkpoint'].update(save_best='acc', max_keep_ckpts=1)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(12))
    assert kit.checkpoints(tmp_path) == ['best_acc_epoch_2.pth', 'epoch_2.pth']
    kit.train(cfg, resume=True)
    assert [path.name for path in tmp_path.rglob('best_*')] == ['best_acc_epoch_3.pth']


def test_the_files_of_bad_steps_are_gone_before_a_hook_goes_back(tmp_path):
    seen = []
    look = kit.At('on_bad_step', None, lambda _: seen.extend(kit.checkpoints(tmp_path)), 'HIGHEST')
    kit.train(
        kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[5, 9, 9])),
        look,
        GivesUp(snapshot_at=6),
    )
    assert seen == ['epoch_1.pth']


def test_no_resume_takes_a_checkpoint_of_bad_steps(tmp_path):
    with pytest.raises(StepError):
        kit.train(kit.config(tmp_path), GivesUp(snapshot_at=None))
    assert 'epoch_1.pth after step 5' in kit.log_of(kit.train(kit.config(tmp_path), resume=True))


def test_later_hooks_do_not_hear_of_a_bad_step_that_one_has_dealt_with(tmp_path):
    late = kit.At('on_bad_step', None, kit.crash)
    assert kit.train(kit.config(tmp_path, skip_bad=1), nan_at(8), late).iter == 15


def test_on_sync_comes_after_the_step_on_one_process(tmp_path):
    seen = []
    ask = kit.At('after_train_iter', 1, lambda runner: runner.stopper.request_sync())
    kit.train(kit.config(tmp_path), ask, kit.At('on_sync', None, lambda r: seen.append(r.iter)))
    assert seen == [2]


def test_the_visualizers_files_have_each_step_once_after_going_back(tmp_path):
    runner = kit.train(kit.base_model_config(tmp_path), TriesAgain(snapshot_at=6))
    lines = Path(runner.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    assert [json.loads(line)['iter'] for line in lines if '"iter"' in line] == list(range(1, 16))


def test_a_snapshot_serves_after_a_stop_and_a_resume(tmp_path):
    cfg = kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[5, 9, 9]))
    cfg['default_hooks']['checkpoint']['max_keep_ckpts'] = 1
    halt = kit.At('after_train_iter', 10, lambda runner: runner.halt('preempted', save=True))
    kit.train(cfg, GivesUp(snapshot_at=6), halt)
    assert 'after step 6' in kit.log_of(
        runner := kit.train(cfg, GivesUp(snapshot_at=6), resume=True)
    )
    assert runner.iter == 15 and not list(tmp_path.rglob('restore_point*'))


def test_with_no_checkpoint_left_a_resume_takes_the_snapshot(tmp_path):
    cfg = kit.config(tmp_path, val_evaluator=dict(type=kit.Scripted, scores=[5, 9, 9]))
    cfg['default_hooks']['checkpoint']['max_keep_ckpts'] = 1
    with pytest.raises(kit.Crash):
        kit.train(cfg, GivesUp(snapshot_at=6), kit.At('on_bad_step', None, kit.crash, 'HIGHEST'))
    assert 'restore_point.pth after step 6' in kit.log_of(kit.train(cfg, resume=True))


def test_a_skipped_step_has_the_outputs_of_a_real_one(tmp_path):
    names = set()

    class Names(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            names.update(outputs)

    kit.train(kit.config(tmp_path, skip=dict(steps=[4])), Names())
    assert names == {'loss'}


def test_by_epoch_none_is_no_answer(tmp_path):
    scheduler = dict(type='torch.optim.lr_scheduler.StepLR', step_size=2, by_epoch=None)
    with pytest.raises(ConfigError, match='can count epochs or updates'):
        kit.train(kit.config(tmp_path, param_scheduler=scheduler))


def test_a_model_in_the_closure_of_a_local_hook_is_freed_after_the_run(tmp_path):
    def fold():
        held = torch.nn.Linear(2, 1)

        class Local(Hook):
            def before_train_epoch(self, runner):
                held.requires_grad_(True)

        kit.train(kit.config(tmp_path), Local())
        return weakref.ref(held)

    model = fold()
    gc.collect()
    gc.collect()
    assert model() is None
