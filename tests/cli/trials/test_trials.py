import gzip
import json
import os
from pathlib import Path

import pytest

from runner_pkg import load_config
from runner_pkg.analysis.run import Run
from runner_pkg.cli import main
from runner_pkg.cli.harness.plan import Plan
from runner_pkg.cli.harness.runs import Harness
from runner_pkg.cli.harness.timing import Timing
from runner_pkg.cli.trials import tuning
from runner_pkg.cli.trials.sandbox import sandboxed
from runner_pkg.cli.trials.tuned import tuned_config
from runner_pkg.cli.trials.tuning import Change, ConfigJob, Tuner
from runner_pkg.config.text import RunConfig
from runner_pkg.errors import RunError
from tests import clock, kit

CONFIG = """\
model = dict(type='tests.kit.net')
loss = dict(type='CrossEntropyLoss')
train_dataloader = dict(dataset=dict(type='tests.kit.Points', size=4000, noisy=True), batch_size=4)
val_dataloader = test_dataloader = dict(dataset=dict(type='tests.kit.Points'), batch_size=4)
val_evaluator = test_evaluator = dict(type='Accuracy')
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
param_scheduler = dict(type='CosineAnnealingLR', begin=50)
train_cfg = dict(max_epochs=100, val_interval=10)
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=5, out_dir='elsewhere'))
work_dir = 'precious'
"""
FORGETFUL = """\
from runner_pkg.hooks import Hook

class Forgetful(Hook):
    steps = 0

    def before_train_iter(self, runner, **_):
        Forgetful.steps += 1
        runner.optim_wrapper.param_groups[0]['lr'] = 0.1 / self.steps

class FailsLate(Hook):
    def after_val_epoch(self, runner, metrics):
        metrics['no such metric']
"""


@pytest.fixture
def project(here):
    (here / 'run.py').write_text(CONFIG)
    (here / 'trial_hooks.py').write_text(FORGETFUL)
    (here / 'precious').mkdir()
    (here / 'precious/epoch_1.pth').write_text('mine')
    yield here
    assert [path.read_text() for path in here.rglob('*.pth')] == ['mine']
    assert (here / 'precious/epoch_1.pth').exists()


def test_a_drill_passes_on_a_sound_config(project, capsys):
    assert main(['drill', 'run.py']) == 0
    assert capsys.readouterr().out.count('Killed after step') == 3


def test_a_drill_names_the_first_thing_that_differs(project, capsys):
    hook = "custom_hooks=[dict(type='trial_hooks.Forgetful')]"
    assert main(['drill', 'run.py', '--kills', '1', '--cfg-options', hook]) == 1
    output = capsys.readouterr().out
    assert 'differs: learning rate.lr.0, at step 5' in output and 'a global variable' in output


def test_smoke_reaches_what_would_fail_after_ten_epochs(project, capsys):
    assert main(['train', 'run.py', '--smoke']) == 0
    assert 'passed: 5 steps, a validation, a test, a save and a resume' in capsys.readouterr().out
    with pytest.raises(KeyError, match='no such metric'):
        main(
            [
                'train',
                'run.py',
                '--smoke',
                '--cfg-options',
                "custom_hooks=[dict(type='trial_hooks.FailsLate')]",
            ]
        )


def test_profile_runs_both_profilers_and_stops(project, capsys):
    assert main(['train', 'run.py', '--profile']) == 0
    output = capsys.readouterr().out
    assert (
        'Self CPU time total' in output
        and 'tottime' in output
        and 'Stopped after step 20' in output
    )
    assert all(Path(line.rpartition(': ')[2]).is_file() for line in output.splitlines()[-2:])


def test_profile_holds_an_update_under_accumulation(project, capsys):
    accumulating = ['--cfg-options', 'optim_wrapper.accumulative_counts=8']
    assert main(['train', 'run.py', '--profile', *accumulating]) == 0
    (trace,) = project.rglob('*.pt.trace.json.gz')
    assert gzip.decompress(trace.read_bytes()).count(b'"Optimizer.step#SGD.step"') == 1


def test_time_reports_the_model_and_the_loader_apart(project, capsys, costed_operators):
    assert (
        main(
            [
                'time',
                'run.py',
                '--json',
                '--steps',
                '3',
                '--cfg-options',
                'train_dataloader.dataset.sleep_s=0.01',
            ]
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    both, loader = result['train_fw_bw_time'], result['train_loader_time']
    assert both == pytest.approx(result['train_fw_time'] + result['train_bw_time'])
    assert both < 0.001 and loader == pytest.approx(4 * 0.01, rel=0.02)
    assert result['loader_overhead'] == pytest.approx(max(0, loader - both) / both)
    assert result['per_epoch']['train_loader_time'] == pytest.approx(1000 * loader)


@pytest.mark.slow
def test_tune_writes_a_config_with_the_change_that_won(project, capsys, fake_clock):
    slow = 'train_dataloader.dataset.sleep_s=0.02'
    with clock.trials_in_this_process(), clock.batches_from_workers_take(4 * 0.02):
        assert main(['tune', 'run.py', '--budget', '40s', '--cfg-options', slow]) == 0
    tuned = load_config('run_tuned.py')
    assert (
        tuned.train_dataloader.num_workers >= 1 and tuned.train_dataloader.dataset.sleep_s == 0.02
    )
    assert tuned.train_cfg.max_epochs == 100 and 'Verdict' in capsys.readouterr().out


def dies(worker_id):
    os.killpg(0, 9)


@pytest.mark.parametrize(
    ('text', 'overrides', 'kept', 'expected'),
    [
        (
            'custom_hooks = [dict(interval=1)]',
            [],
            {'custom_hooks.0.interval': 4},
            {'custom_hooks': [{'interval': 4}]},
        ),
        ('compile = True', [], {'compile.dynamic': True}, {'compile': {'dynamic': True}}),
        (
            "optim_wrapper = dict(optimizer=dict(type='SGD', momentum=0.9))",
            ["optim_wrapper.optimizer=dict(type='AdamW')"],
            {'optim_wrapper.optimizer.fused': True},
            {'optim_wrapper': {'optimizer': {'type': 'AdamW', 'fused': True}}},
        ),
        (
            'import torch\nloss = dict(weight=torch.ones(2), rule=lambda: 7)',
            ['loss.scale=2'],
            {'compile': True},
            {'compile': True},
        ),
    ],
)
def test_a_tuned_config_loads_as_the_trials_ran(here, text, overrides, kept, expected):
    Path('base.py').write_text(text)
    output = Path('tuned.py')
    output.write_text(tuned_config('base.py', overrides, kept, output))
    tuned = load_config(output)
    assert {key: tuned[key] for key in expected} == expected
    assert 'loss' not in tuned or (tuned.loss.scale, tuned.loss.rule()) == (2, 7)


def test_a_change_that_no_config_can_hold_is_given_as_options(here):
    Path('base.py').write_text('custom_hooks = [dict(interval=1, rule=lambda: 7)]')
    with pytest.raises(RunError, match='--cfg-options custom_hooks.0.interval=4'):
        tuned_config('base.py', [], {'custom_hooks.0.interval': 4}, Path('tuned.py'))


def test_tuning_survives_a_trial_that_crashes(project, tmp_path_factory):
    dying = 'train_dataloader.worker_init_fn=dict(type="tests.cli.trials.test_trials.dies")'
    tuner = Tuner(Harness(tmp_path_factory.mktemp('runs')), ConfigJob('run.py', [dying]), 60, print)
    tuner._steps, change = 4, Change({'train_dataloader.num_workers': 1})
    tuner.try_out(change, float('inf'))
    assert change.result == 'failed: it ended with status -9'


def test_tune_does_not_overwrite_a_file_of_the_users(project):
    (project / 'run_tuned.py').write_text('mine')
    assert main(['tune', 'run.py']) == 2 and kit.checkpoints(project) == []


@pytest.mark.parametrize(
    'after, verdict',
    [
        ([0.5, 0.52, 0.5], 'kept'),
        ([0.7, 1.2, 0.8], 'within the noise'),
        ([2, 2, 2.1], 'slower'),
        ([0.5], 'out of time'),
    ],
)
def test_only_a_gain_beyond_the_noise_is_kept(after, verdict):
    assert Change({}, None, Timing([1.0, 1.02, 0.99][: len(after)], after)).result == verdict


@pytest.mark.parametrize(
    'after_s, settled',
    [
        ([120, 118, 76, 75], False),
        ([120, 126, 118, 124], True),
        ([76, 75, 77], True),
        ([76, 75], False),
    ],
)
def test_tune_gives_more_rounds_only_to_a_large_gain_that_noise_hides(after_s, settled):
    change = Change({}, timing=Timing([128, 121, 117, 125][: len(after_s)], after_s))
    assert change.settled == settled


SUBCLASSES = """\
from pathlib import Path
from runner_pkg import Runner
from runner_pkg.hooks import CheckpointHook
from runner_pkg.logs.sinks import Sink

class Mine(Runner):
    @classmethod
    def from_cfg(cls, cfg):
        Path(__file__).with_name('used').touch()
        return super().from_cfg(cfg)

class Keeper(CheckpointHook):
    def __init__(self):
        super().__init__(interval=1, by_epoch=False, out_dir='elsewhere')

class Loud(Sink):
    def __init__(self):
        Path(__file__).with_name('sunk').touch()
"""
OWN_PARTS = """\
runner_type = 'NAME.Mine'
default_hooks = dict(checkpoint=dict(type='NAME.Keeper'))
custom_hooks = [dict(type='SinkHook', sink=dict(type='NAME.Loud'))]
"""


@pytest.mark.parametrize(
    'command',
    ['train --smoke', 'train --profile', 'time --steps 2', 'drill --kills 1', 'tune --budget 1s'],
)
def test_a_trial_uses_the_runner_type_and_no_sink_or_real_folder(project, command):
    module = f'subclasses_{project.name}'  # a module is imported once in a process
    (project / f'{module}.py').write_text(SUBCLASSES)
    (project / 'run.py').write_text(CONFIG + OWN_PARTS.replace('NAME', module))
    name, *options = command.split()
    assert main([name, 'run.py', *options]) == 0
    made = [name for name in ('used', 'sunk', 'elsewhere') if (project / name).exists()]
    assert made == ['used']


def test_a_trial_refuses_a_runner_that_is_not_ours(project, capsys):
    assert main(['train', 'run.py', '--smoke', '--cfg-options', 'runner_type=mmengine.Runner']) == 2
    assert "runner_type: a trial needs runner_pkg's Runner" in capsys.readouterr().err


UNFUSED = """\
import torch
def wide():
    return torch.nn.Sequential(torch.nn.Linear(4, 1024), torch.nn.Linear(1024, 1024))
def points():
    return [(torch.ones(4), 0)] * 4096
"""


@pytest.mark.slow
def test_tune_tries_a_fused_optimizer_and_says_what_changes_the_mathematics(here, costed_operators):
    (here / 'unfused.py').write_text(UNFUSED)
    cfg = dict(
        custom_imports=dict(imports=['unfused']),
        model=dict(type='unfused.wide'),
        loss=dict(type='CrossEntropyLoss'),
        train_dataloader=dict(dataset=dict(type='unfused.points'), batch_size=16),
        optim_wrapper=dict(optimizer=dict(type='AdamW')),
        train_cfg=dict(max_epochs=1),
    )
    (here / 'run.py').write_text(''.join(f'{key} = {value!r}\n' for key, value in cfg.items()))
    untried = tuning._trial(ConfigJob('run.py', []), Plan(str(here), steps=40))
    first = Run.at(here / 'diagnosis'), untried
    usual, more = (
        {c.text: c.changes_results for c in tuning.candidates(*first, n)} for n in (False, True)
    )
    assert usual == {'optim_wrapper.optimizer.fused=True': False}
    assert more['train_dataloader.batch_size=32'] and not more['compile=True']
    assert more['optim_wrapper.type=AmpOptimWrapper optim_wrapper.dtype=auto']


@pytest.mark.slow
def test_tune_tries_more_workers_than_advised_for_a_loader_that_waits(project, costed_operators):
    job = ConfigJob('run.py', ['train_dataloader.dataset.sleep_s=0.02'])
    untried = tuning._trial(job, Plan(str(project), steps=40))
    changes = tuning.candidates(Run.at(project / 'diagnosis'), untried, False)
    advised, more = (change.options['train_dataloader.num_workers'] for change in changes)
    assert more == 2 * advised


def test_a_trial_keeps_each_hook_in_the_place_by_which_findings_name_it(tmp_path):
    hooks = [dict(type='TensorboardHook'), dict(type='CheckpointHook', interval=2)]
    cfg = RunConfig(kit.config(tmp_path, custom_hooks=hooks), cfg_text=' ')
    assert sandboxed(cfg, tmp_path / 'trial').custom_hooks[1]['type'] == 'CheckpointHook'
