import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from runner_pkg.analysis.report.charts import MAX_POINTS, thin
from runner_pkg.cli import main
from tests import clock

SECTIONS = [
    'Findings',
    'Loss and metrics',
    'Where the time went',
    'Costly lines',
    'Step time',
    'Layers',
]
SECTIONS += ['Ranks', 'Operators']
CONFIG = """
custom_imports = dict(imports=['runner_pkg.examples'])
model = dict(type='SmallTransformer', width=16, layers=1, length=8)
windows = dict(type='TextWindows', length=8, split='train')
train_dataloader = dict(dataset=windows, sampler=dict(type='InfiniteSampler'), batch_size=2)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
train_cfg = dict(by_epoch=False, max_iters=60)
"""


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp('report')
    (folder / 'tiny.py').write_text(CONFIG)
    with clock.faked(), clock.costed_operators():
        assert main(['train', str(folder / 'tiny.py'), '--work-dir', str(folder / 'run')]) == 0
    return next(folder.glob('run/*/timeline')).parent


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / 'my run é' / trained.name)


def edit(run, rank=0, **changes):
    timeline = {**json.loads((run / 'timeline/rank0.json').read_text()), 'rank': rank, **changes}
    (run / f'timeline/rank{rank}.json').write_text(json.dumps(timeline))


def spending(**seconds):
    return dict.fromkeys(('totals', 'train', 'steady'), seconds)


def report(run):
    assert main(['report', str(run.parent)]) == 0
    return (run.parent / 'report.html').read_text(encoding='utf-8')


def part(page, name):
    return re.search(f'<section id="{name}">.*?</section>', page)[0]


def test_a_real_run_gets_every_section_and_needs_nothing_else(run, capsys):
    page = report(run)
    assert re.findall('<h2>(.*?)</h2>', page) == SECTIONS
    assert '60 steps in' in capsys.readouterr().out
    assert 'aria-label="loss"' in page and 'on the host clock' in page
    assert not re.search(r'<script|src=|href=|url\(|@import', page)


def test_a_phase_that_did_not_run_has_no_figure(run):
    table, note = part(report(run), 'where-the-time-went').split('</table>')
    assert 'validation' not in table
    assert re.search('Did not run.*validation', note)


def test_json_is_the_diagnosis_and_the_page_goes_where_it_is_told(run, tmp_path, capsys):
    assert main(['report', str(run), '--json', '-o', str(tmp_path / 'new/page.html')]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((run / 'diagnosis.json').read_text())
    assert (tmp_path / 'new/page.html').is_file() and not (run / 'report.html').exists()


@pytest.mark.parametrize(('pid', 'state'), [(os.getpid(), 'running'), (2**30, 'killed')], ids='ab')
def test_an_unfinished_run_says_so(run, pid, state, capsys):
    (run / 'run.json').unlink()
    edit(run, state='running', pid=pid, host=socket.gethostname())
    assert f'>{state}</span>' in report(run)
    assert f'State: {state}.' in capsys.readouterr().out


def test_a_run_killed_before_its_first_step_has_a_report(run):
    (run / 'metrics.jsonl').unlink()
    edit(run, steps=0, series=[], layers={}, **spending())
    assert 'No step has run' in part(report(run), 'findings')


def test_names_stay_text(run, capsys):
    name = '<b onclick="x">&\x1b[2J'
    edit(run, layers={name: 0.1}, **spending(forward=1.0, **{f'hook:{name}': 5.0}))
    (run / 'metrics.jsonl').write_text(json.dumps({'kind': 'val', 'iter': 1, name: 2.0}))
    page, printed = report(run), capsys.readouterr().out
    for section in ('findings', 'where-the-time-went', 'loss-and-metrics', 'layers'):
        assert '&lt;b onclick=&quot;x&quot;&gt;&amp;\\x1b[2J' in part(page, section)
    assert '<b onclick' not in page and '\x1b' not in page + printed


def test_bom_crlf_and_odd_lines_change_nothing(run):
    expected = report(run)
    for path in (run / 'metrics.jsonl', run / 'run.json', run / 'timeline/rank0.json'):
        path.write_bytes(b'\xef\xbb\xbf' + path.read_bytes().replace(b'\n', b'\r\n'))
    with open(run / 'metrics.jsonl', 'a') as file:
        file.write('\n[1]\n{"kind": [], "iter": 3}\n{"kind": "train", "iter": 70, "lo')
    assert report(run) == expected


@pytest.mark.parametrize('damage', [{'series': [[1], [2]]}, {'facts': None}, {'format': 99}])
def test_a_damaged_timeline_gets_one_line(run, damage, capsys):
    edit(run, **damage)
    assert main(['report', str(run)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(run) in line


def test_an_output_that_cannot_be_written_still_gives_the_summary(run, capsys):
    assert main(['report', str(run), '-o', str(run)]) == 2
    printed = capsys.readouterr()
    assert '60 steps' in printed.out and 'cannot write' in printed.err


def test_thinning_keeps_a_lone_spike():
    stretches = thin([(x, 9.0 if x == 4321 else 1.0) for x in range(10_000)])
    assert len(stretches) <= MAX_POINTS
    assert max(most for *_, most in stretches) == 9.0


def test_many_ranks_stay_short_and_show_the_straggler(run):
    for rank in range(1024):
        work_s = 9.0 if rank == 700 else 4.0
        seconds = spending(forward=work_s, waiting_for_ranks=9.5 - work_s)
        edit(run, rank, world_size=1024, series=[], layers={}, **seconds)
    page = report(run)
    ranks = part(page, 'ranks')
    assert re.search(r'<td>(rank \d+)', ranks)[1] == 'rank 700' and ranks.count('<tr>') < 20
    assert 'waiting for rank 700' in part(page, 'findings')


def test_operators_come_from_the_newest_trace(run):
    for age, name in enumerate(('aten::old', 'aten::new')):
        event = {'ph': 'X', 'cat': 'cpu_op', 'name': name, 'pid': 1, 'tid': 1, 'ts': 1, 'dur': 50}
        path = run / f'{9 - age}.pt.trace.json'
        path.write_text(json.dumps({'traceEvents': [event]}))
        os.utime(path, (age, age))
    operators = part(report(run), 'operators')
    assert 'aten::new' in operators and '50 µs' in operators and 'aten::old' not in operators
    path.write_text('no trace')
    assert f'Not measured: {path.name}' in part(report(run), 'operators')


def test_report_and_compare_import_nothing_heavy(run):
    code = (
        'import sys; from runner_pkg.cli import main; run = sys.argv[1]\n'
        "assert main(['report', run]) == main(['compare', run, run]) == 0\n"
        "print(sorted({'torch', 'mmengine', 'numpy'} & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, '-c', code, run], text=True)
    assert printed.splitlines()[-1] == '[]'


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which('chromium'), reason='needs chromium')
@pytest.mark.parametrize(('scheme', 'is_dark'), [(1, False), (0, True)])
def test_chromium_draws_the_page_in_light_and_dark(run, tmp_path, scheme, is_dark):
    from PIL import Image

    report(run)
    command = [
        *('chromium', '--headless', '--disable-gpu', '--disable-quic', '--no-first-run'),
        *('--disable-background-networking', '--disable-component-update', '--disable-sync'),
        *['--no-sandbox'] * (os.geteuid() == 0),
        f'--user-data-dir={tmp_path / "profile"}',
        f'--blink-settings=preferredColorScheme={scheme}',
        f'--screenshot={tmp_path / "page.png"}',
        *('--window-size=1060,1400', '--dump-dom', (run.parent / 'report.html').as_uri()),
    ]
    dom = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
    assert re.findall('<h2>(.*?)</h2>', dom) == SECTIONS
    image = Image.open(tmp_path / 'page.png').convert('RGB')
    assert (max(image.getpixel((2, 2))) < 50) == is_dark
    counts = {colour: count for count, colour in image.getcolors(1 << 24)}
    first_colour = (0x6B, 0x9B, 0xFF) if is_dark else (0x3B, 0x6F, 0xE0)
    assert counts.get(first_colour, 0) > 200


def test_the_title_names_the_run_and_no_timestamp(run):
    assert re.search('<title>(.*?)</title>', report(run))[1] == 'my run é: tiny'
