"""`verify`, and `tune` on a script."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from runner_pkg.cli import main
from runner_pkg.cli.harness.plan import OUTPUT
from runner_pkg.cli.harness.runs import ScriptJob, open_harness
from runner_pkg.cli.harness.script import run_script
from runner_pkg.cli.harness.timing import Timing
from runner_pkg.cli.harness.verdict import Judge
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.cli.trials.tuned import lines_to_change
from runner_pkg.cli.tune import _is_a_script
from tests import kit

SCRIPT = """\
import copy, sys
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

on = set(sys.argv[1:]).__contains__


class Noisy(torch.utils.data.Dataset):
    points, cache = torch.randn(24, 4), {}

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        draw = np.random.default_rng().random if on('unseeded') else np.random.random
        noisy = self.points[index] + draw()
        return {'x': self.cache.setdefault(index, noisy) if on('cached') else noisy, 'y': index % 2}


hidden = 9 if on('wider') else 8
layers = [nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, 2)]
model = nn.Sequential(*[nn.Identity()] * on('moved'), *layers)
average, table = copy.deepcopy(model), nn.Embedding(2, 4, sparse=True)
table.requires_grad_(on('by_hand'))
optimizer = None if on('by_hand') else torch.optim.AdamW(
    model.parameters(), weight_decay=0 if on('no_decay') else 0.1, fused=on('fused') or None
)
if on('split'):
    optimizer, rest = (torch.optim.AdamW(part.parameters()) for part in (model[:1], model[1:]))


def gradients(batch):
    model.zero_grad()
    with torch.autocast('cpu', enabled=on('half')):
        hidden = model[:-1](batch['x'] + table(batch['y']))
    hidden = hidden.float()
    scores = model[-1](hidden.detach() if on('detached') else hidden)
    if on('reordered'):
        loss = (scores.logsumexp(1) - scores[range(len(scores)), batch['y']]).sum() / len(scores)
    else:
        loss = nn.functional.cross_entropy(scores, batch['y'])
    (loss * (1.002 if on('scaled') else 1)).backward()


for epoch in range(1 if on('short') else 2):
    for batch in DataLoader(Noisy(), 8, shuffle=True):
        if on('crashes') and epoch:
            raise ValueError('no such thing')
        if on('closure'):
            optimizer.step(lambda: gradients(batch))
        elif optimizer:
            gradients(batch)
            optimizer.step()
        else:
            gradients(batch)
            for weight in model.parameters():
                weight.data -= (0.2 if on('faster') else 0.1) * weight.grad
        for old, new in zip(average.parameters(), model.parameters()):
            old.data.lerp_(new.data, 0.2 if on('other_average') else 0.1)
"""


@dataclass
class Forked:
    words: list

    def run(self, plan, timeout_s):
        return Trial(plan.path(OUTPUT), run_script, plan, self.words).result(timeout_s)


@pytest.fixture(scope='module')
def verdict_on(tmp_path_factory):
    script = tmp_path_factory.mktemp('verify') / 'script.py'
    script.write_text(SCRIPT)
    judges = {}

    def judge(change, base=''):
        if base not in judges:
            judges[base] = Judge(harness, Forked([str(script), base]), None, 10)
        return judges[base].verdict_on(Forked([str(script), base, change]))

    with open_harness() as harness:
        yield judge


@pytest.mark.parametrize(
    ('change', 'verdict'),
    [('moved', 'identical'), ('closure', 'identical'), ('fused', 'close'), ('reordered', 'close')],
)
@pytest.mark.slow
def test_a_right_change_passes(verdict_on, change, verdict):
    assert verdict_on(change).verdict == verdict


@pytest.mark.parametrize(
    ('base', 'change', 'step', 'what', 'name'),
    [
        ('', 'cached', 4, 'batch', 'batch.x'),
        ('', 'scaled', 1, 'loss', 'loss'),
        ('half', 'scaled', 1, 'loss', 'loss'),
        ('', 'detached', 1, 'gradient', '.'),
        ('', 'no_decay', 1, 'update', '0.weight'),
        ('', 'other_average', 1, 'update', '-copy.0.weight'),
        ('', 'short', 4, 'update', ''),
        ('by_hand', 'faster', 1, 'update', '0.weight'),
    ],
)
@pytest.mark.slow
def test_a_wrong_change_is_found_where_it_begins(verdict_on, base, change, step, what, name):
    found = verdict_on(change, base)
    first = found.first_difference
    assert (found.verdict, first.step, first.what) == ('different', step, what)
    assert name in first.name


@pytest.mark.parametrize(
    ('base', 'change', 'words'),
    [
        ('unseeded', '', 'A does not repeat itself'),
        ('', 'wider', 'parameters do not correspond'),
        ('', 'split', 'optimizers do not correspond'),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_judged_is_unknown(verdict_on, base, change, words):
    found = verdict_on(change, base)
    assert found.verdict == 'unknown' and words in found.reason


TIE = """\
import sys, torch

class Hinge(torch.nn.Linear):
    def forward(self, first):
        # In the first step alone, one unit's input is within rounding of zero.
        tie = self.weight[0, 0] - self.weight[0, 1] + (1e-9 if sys.argv[1:] else -1e-9)
        return (self.weight.square().sum() + (tie if first else tie + 1).relu())

model = Hinge(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    optimizer.zero_grad()
    model(step == 0).backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_tie_that_rounding_decides_is_no_difference(here):
    (here / 'tie.py').write_text(TIE)
    with open_harness() as harness:
        judge = Judge(harness, Forked([str(here / 'tie.py')]), None, 10)
        assert judge.verdict_on(Forked([str(here / 'tie.py'), 'other'])).verdict == 'close'


def test_a_gain_is_claimed_only_beyond_the_noise():
    assert Timing([2.0, 2.1, 1.9], [1.0, 1.05, 0.95]).range[0] > 1.7
    assert Timing([1.0, 1.4, 0.8], [0.9, 0.7, 1.1]).range[0] < 1
    assert Timing([1.01] * 3, [1.0] * 3).range[0] < 1


@pytest.mark.parametrize('command', ['missing.py', 'python train.py', '"open', '', '-c pass'])
def test_a_bad_command_is_refused_before_anything_runs(here, capsys, command):
    (here / 'first.py').write_text('open("ran", "w")')
    assert main(['verify', 'first.py', command]) == 2
    assert 'error: ' in capsys.readouterr().err and not (here / 'ran').exists()


@pytest.mark.parametrize(
    ('text', 'is_a_script'),
    [
        ('train_cfg = dict(max_epochs=1)\ndef step(loss):\n    loss.backward()', False),
        ("_base_ = 'other.py'", False),
        ('train_cfg = dict(max_epochs=1)\nRunner(train_cfg=train_cfg).train()', True),
        ('model = Net()\nmain()', True),
    ],
)
def test_tune_tells_a_script_from_a_config(here, text, is_a_script):
    (here / 'given.PY').write_text(text)
    assert _is_a_script('given.PY') == is_a_script


def command(*words):
    environment = {**os.environ, 'PYTHONPATH': str(kit.ROOT)}
    words = [sys.executable, '-m', 'runner_pkg', *words]
    return subprocess.run(words, capture_output=True, text=True, env=environment)


@pytest.mark.slow
def test_a_script_that_fails_gives_its_error_and_status_1(here):
    (here / 'script.py').write_text(SCRIPT)
    done = command('verify', 'script.py', 'script.py crashes', '--json')
    found = json.loads(done.stdout)
    assert (done.returncode, found['verdict'], found['speedup']) == (1, 'unknown', None)
    assert 'B failed' in found['reason'] and 'no such thing' in found['reason']


@pytest.mark.slow
def test_diagnose_prints_its_json_alone(here):
    (here / 'script.py').write_text(f'print("mine")\n{SCRIPT}')
    done = command('diagnose', '--json', 'script.py')
    assert json.loads(done.stdout)['steps'] == 6 and 'mine' in done.stderr


@pytest.mark.slow
def test_a_run_of_ours_is_verified_outside_its_work_dir(here):
    assert main(['init', '.']) == 0
    with open_harness() as harness:
        words = ['-m', 'runner_pkg', 'train', 'config.py', '--work-dir', 'w']
        judge = Judge(harness, Forked(words), 4, 10)
        assert judge.verdict_on(Forked(words)).verdict == 'identical'
        other = Forked([*words, '--cfg-options', 'optim_wrapper.optimizer.lr=0.5'])
        assert judge.verdict_on(other).first_difference.what == 'update'
        script = ScriptJob([str(kit.ROOT / 'tools/train.py'), *words[3:]])  # it imports us first
        assert harness.run('A', script, steps=2).observed.steps == 2
    assert not (here / 'w').exists()


LOADS = """\
import sys, torch
from torch.utils.data import DataLoader

class Remote(list):
    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info() or not sys.argv[1:]
        return torch.ones(4)

torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for points in DataLoader(Remote(range(400)), 2, False, None, None, 0):
    model(points).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_scripts_options_apply_at_the_line_that_tune_names(here):
    (here / 'loads.py').write_text(LOADS)
    options = {'train_dataloader.num_workers': 1, 'optim_wrapper.optimizer.fused': True}
    with open_harness() as harness:
        places = harness.run('A', ScriptJob(['loads.py']), steps=3, diagnoses=True).observed.places
        job = ScriptJob(['loads.py', 'needs_a_worker'], options=options, places=places)
        assert harness.run('B', job, steps=3).observed.steps == 3
    assert lines_to_change({**options, 'env_cfg.num_threads': 2}, places) == [
        'loads.py:9: write torch.set_num_threads(2)',
        'loads.py:12: give the DataLoader num_workers=1',
        'loads.py:11: give the optimizer fused=True',
    ]
