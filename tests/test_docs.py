import csv
import inspect
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from runner_pkg import Runner, hooks
from runner_pkg.cli import main
from runner_pkg.config.keys import KEYS
from runner_pkg.config.sections import SECTIONS
from tests import kit
from tests.manual import DOCS, editions_of, run_opening, write_examples
from tools import reference


def test_the_pages_that_come_from_the_code_are_current():
    stale = [path.name for path, text in reference.pages().items() if path.read_text() != text]
    assert not stale, 'Run `make reference`.'


@pytest.mark.parametrize(
    'described',
    [Runner, *(getattr(hooks, name) for name in hooks.__all__), *SECTIONS.values()],
    ids=lambda described: described.__name__,
)
def test_each_argument_is_described(described):
    section = reference.parts_of(described)[1].get('Args')
    named = (
        [name for names, _ in reference.entries_in(section) for name in names] if section else []
    )
    assert sorted(named) == sorted(set(inspect.signature(described).parameters) - {'unknown'})


def test_each_config_key_is_an_argument_of_the_runner():
    assert set(KEYS) == set(inspect.signature(Runner).parameters) - {'cfg', 'unknown'}


def test_each_cause_that_a_rule_gives_is_in_the_reference():
    source = ''.join(path.read_text() for path in (kit.ROOT / 'runner_pkg/analysis').glob('*.py'))
    causes, page = re.findall(r"\.finding\(\s*'(\w+)'", source), DOCS / 'reference/findings.md'
    assert len(causes) > 20 and [c for c in causes if f'`{c}`' not in page.read_text()] == []


def test_links_lead_somewhere():
    for page in [*kit.ROOT.glob('*.md'), *DOCS.rglob('*.md')]:
        for target, anchor in re.findall(r'\]\(([\w./-]*)#?([\w-]*)\)', page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            headings = re.findall('^#+ (.*)', path.read_text(), re.MULTILINE) if anchor else ['']
            anchors = [re.sub(r'[^\w -]', '', each).lower().replace(' ', '-') for each in headings]
            assert anchor in anchors, (page, anchor)


# What each page's opening example must print.
OPENINGS = {
    'agents.md': r'"cause": "inflated_tensor"',
    'cluster.md': r'Epoch.* 16/16|\[16/16\]',
    'configs.md': r'epoch_2\.pth',
    'data.md': r'Read 60 batches again(?s:.*)100/100',
    'evaluate.md': r'f1: 0\.9(?s:.*)Wrote 512 predictions',
    'extending.md': 'Ran 1 test',
    'failures.md': r'input at step \d+: sample 300(?s:.*)epoch_5\.pth',
    'gpu.md': r'epoch_5\.pth',
    'lightning.md': 'mae',
    'mmengine.md': '160 steps in',
    'profiling.md': r'train_loader_time(?s:.*)Self CPU time total(?s:.*)Steps: 5,',
    'recipes.md': r'160 steps in(?s:.*)32 steps in|\b20 steps in',
    'finetune.md': r'160 steps in(?s:.*)64 steps in',
    'diffusion.md': r'\d\.png',
    'generate.md': r'exact_match: (0\.[5-9]|1)',
    'graphs.md': r'accuracy/top1: (9|100)',
    'hydra.md': r'/0 +8 .*finished\n.*/1 +64 .*finished',
    'steps.md': r'share: 0\.\d(?s:.*)160 steps in',
    'traces.md': r'Page: page\.html(?s:.*)body\.2',
    'resuming.md': r'Resuming from .* after step 64(?s:.*)Bit-equal',
    'slow.md': r'plain\.py:13(?s:.*)words\.index',
    'tracking.md': r'runs/wide +64 .*\nruns/narrow +8 ',
    'train.md': r"'accuracy/top1': (9|100)",
    'verify.md': r'Close\. .*\nB is ',
}


def editions(*names):
    """A released manual's examples must work as well as today's."""
    pages = [page for name in names for page in editions_of(name)]
    return [pytest.param(page, id=f'{page.parent.name}/{page.name}') for page in pages]


def test_each_page_for_users_has_its_opening_run():
    pages = {each.name for each in DOCS.glob('*.md')}
    assert pages - OPENINGS.keys() == {'index.md', 'benchmarks.md'}


def test_the_readme_shows_the_manuals_first_example():
    first = re.search(r'```python\n# train.py\n(.*?)```', (DOCS / 'train.md').read_text(), re.S)[1]
    assert first in (kit.ROOT / 'README.md').read_text()


@pytest.mark.slow
@pytest.mark.parametrize('page', editions(*OPENINGS))
def test_the_example_that_opens_a_page_does_what_it_says(tmp_path, page):
    variables = {'COLUMNS': '200'}  # a table that is wider than the terminal is split
    if page.name == 'graphs.md':
        variables['PYTHONPATH'] = os.environ.get('RUNNER_PKG_LOADERS') or pytest.skip('no loaders')
    if page.name == 'recipes.md':  # as in a clone
        (tmp_path / 'configs').symlink_to(kit.ROOT / 'configs')
    output = run_opening(page, tmp_path, **variables)
    assert re.search(OPENINGS[page.name], output), output
    assert not re.search(r'^[\d:]+ WARNING', output, re.MULTILINE), output


@pytest.mark.slow
@pytest.mark.parametrize('page', editions('tracking.md'))
def test_the_sweep_prunes_trials_and_runs_lists_its_best_first(here, capsys, page):
    pytest.importorskip('optuna')
    assert main(['init', '.']) == 0
    write_examples(page, here)
    done = subprocess.run([sys.executable, 'sweep.py'], capture_output=True, text=True, check=True)
    assert 'WARNING' not in done.stdout
    capsys.readouterr()
    assert main(['runs', 'sweep', '--sort', 'accuracy/top1', '--last', '--json']) == 0
    runs = json.loads(capsys.readouterr().out)['runs']
    pruned = {f'sweep/{n}' for n in re.findall(r'Trial (\d+) pruned', done.stderr)}
    assert {run['name'] for run in runs if run['state'] == 'stopped'} == pruned
    assert len(runs) == 6 and min(run['steps'] for run in runs) < 160
    best = {'lr': runs[0]['settings']['optim_wrapper.optimizer.lr']}
    assert done.stdout.splitlines()[-1] == str(best)


EXTENDED = """
import json, sys
from runner_pkg import Runner, load_config
from tests import clock, kit
import my_state

clock.install()
work_dir, crash = sys.argv[1], int(sys.argv[2])
cfg = load_config('extended.py', ['train_cfg.max_epochs=3', 'resume=True', f'work_dir={work_dir}'])
runner = Runner.from_cfg(cfg)
runner.register_hook(kit.crash_at(crash))
# A slow optimizer, for the rule to find.
runner.optim_wrapper.optimizer.register_step_pre_hook(lambda *_: clock.compute(0.01))
runner.train()
print(json.dumps([kit.weights(runner), my_state.curriculum.level]))
"""


@pytest.mark.slow
@pytest.mark.parametrize('page', editions('reference/extending.md'))
def test_the_examples_of_a_step_a_rule_a_sink_and_state_work_across_a_resume(here, capsys, page):
    assert main(['init', '.']) == 0
    write_examples(page, here)

    def run(work_dir, crash=-1):
        command = [sys.executable, '-c', EXTENDED, work_dir, str(crash)]
        environment = {**os.environ, 'PYTHONPATH': str(kit.ROOT)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (result.returncode == 0) == (crash < 0) and 'WARNING' not in result.stdout
        return result.stdout.splitlines()[-1]

    run('parts', crash=55)
    weights, level = json.loads(run('parts'))
    assert [weights, level] == json.loads(run('whole')) and level == 3

    def logged(work_dir, name):
        with open(f'{work_dir}/log.csv') as file:
            return [
                (int(row[0]), row[3]) for row in csv.reader(file) if row[1:3] == ['train', name]
            ]

    assert [step for step, _ in logged('parts', 'share')] == list(range(16, 97, 16))
    assert logged('parts', 'loss') == logged('whole', 'loss')
    capsys.readouterr()
    assert main(['report', 'whole']) == 0
    assert 'goes to the optimizer' in capsys.readouterr().out


def test_each_file_that_the_architecture_names_is_there():
    named = re.findall(r'`(\w+/[\w/]*(?:\.py)?)`', (DOCS / 'reference/architecture.md').read_text())
    roots = (kit.ROOT, kit.ROOT / 'runner_pkg')
    assert len(named) > 30
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []


@pytest.mark.parametrize('page', editions('evaluate.md'))
def test_the_example_of_a_metric_gives_the_largest_error(here, page):
    write_examples(page, here)
    model = torch.nn.Linear(1, 1)
    data = [(torch.tensor([float(n)]), torch.tensor([2.0 * n])) for n in range(5)]
    runner = Runner(
        model,
        'out',
        loss=torch.nn.MSELoss(),
        val_dataloader=dict(dataset=data, batch_size=2),
        val_evaluator=dict(type='largest_error.LargestError'),
    )
    largest = max((model(x) - y).abs().item() for x, y in data)
    assert runner.val()['error/largest'] == pytest.approx(largest)


def test_the_example_of_going_back_halves_a_rate_until_it_trains(here):
    write_examples(DOCS / 'reference/extending.md', here)
    from my_guard import HalveAfterASpike

    def train(folder, rate, *hooks):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1, bias=False)
        runner = Runner(
            model,
            folder,
            loss=torch.nn.MSELoss(),
            train_dataloader=[(torch.ones(2, 1), torch.ones(2, 1))] * 30,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=rate)),
            train_cfg=dict(max_epochs=1),
            custom_hooks=list(hooks),
        )
        runner.train()
        return model.weight.item()

    guard = HalveAfterASpike(limit=100)
    assert train('guarded', 3.6, guard) == train('plain', 0.9) and guard.tries == 1
