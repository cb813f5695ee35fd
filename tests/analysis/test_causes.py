"""Real runs with one cause each, and their mended twins, on the fake clock."""

import gc
import json
import signal
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from runner_pkg.cli import main
from runner_pkg.compat import heap
from runner_pkg.profiling import monitor
from tests import clock, kit

pytestmark = pytest.mark.usefixtures('fake_clock')


def diagnosed(folder, model, *hooks, data=None, steps=30, batch_size=32, costed=True, **keys):
    data = data or [(torch.ones(4), 0)] * 256
    cfg = dict(
        work_dir=str(folder),
        model=dict(type=model),
        loss=dict(type='CrossEntropyLoss'),
        train_dataloader=dict(dataset=data, batch_size=batch_size),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-4)),
        train_cfg=dict(max_iters=steps),
        default_hooks=dict(checkpoint=None),
    )
    with clock.costed_operators() if costed else nullcontext():
        kit.train({**cfg, **keys}, *hooks)
    found = json.loads((folder / 'diagnosis.json').read_text())
    assert not found['failed_rules']
    return found


def causes(found):
    return [each['cause'] for each in found['findings']]


def mlp(width=384):
    hidden = (nn.Linear(width, width) for _ in range(3))
    return nn.Sequential(nn.Linear(4, width), *hidden, nn.Linear(width, 2))


class RowByRow(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, points):
        rows = []
        for point in points:
            rows.append(super().forward(point.sin() * 2).tanh())
        return torch.stack(rows)


def test_a_loop_over_samples_is_named_with_its_line(tmp_path):
    (finding,) = diagnosed(tmp_path, RowByRow, batch_size=128, steps=15)['findings']
    assert (finding['cause'], finding['file']) == ('python_loop', __file__)
    assert '128 times in a step' in finding['summary'] and 'point.sin()' in finding['code']


def test_a_healthy_run_says_what_was_examined_and_names_layers_by_class(tmp_path, capsys):
    found = diagnosed(tmp_path, mlp, batch_size=256)
    assert not found['findings'] and found['modules'][0]['type'] == 'Linear'
    assert 'the calls of a step' in found['examined'] and found['device']['flops_per_s'] > 1e8
    assert {'forward', 'backward'} <= {each['phase'] for each in found['costly_lines']}
    assert main(['report', str(tmp_path)]) == 0 and ' (Linear) ' in capsys.readouterr().out
    unprobed = diagnosed(tmp_path / 'b', mlp, batch_size=256, probes=False)
    assert unprobed['examined'] == ['the phases'] and 'probes=False' in unprobed['not_measured'][0]


def test_anomaly_detection_is_named_with_the_line_that_turns_it_on(tmp_path):
    with torch.autograd.set_detect_anomaly(True):
        (finding,) = diagnosed(tmp_path, partial(mlp, 8), steps=200)['findings']
    assert finding['cause'] == 'anomaly_detection' and 'detect_anomaly(True)' in finding['code']


def test_float64(tmp_path):
    data = [(torch.ones(4).double(), 0)] * 256
    found = diagnosed(tmp_path, lambda: mlp().double(), data=data, batch_size=256)
    assert causes(found) == ['float64'] and found['findings'][0]['changes_results']


def test_gradients_that_no_optimizer_uses_go_with_the_suggested_key(tmp_path):
    rates = dict(custom_keys={f'{n}.': dict(lr_mult=0) for n in range(4)})
    wrapper = dict(optimizer=dict(type='SGD', lr=0.01), paramwise_cfg=rates)
    run = partial(diagnosed, model=mlp, batch_size=256, optim_wrapper=wrapper)
    (finding,) = run(tmp_path / 'a')['findings']
    assert finding['cfg_options'] == {'freeze': ['0', '1', '2', '3']}
    assert not run(tmp_path / 'b', **finding['cfg_options'])['findings']


class Tokens(nn.Module):
    def __init__(self, rows=100, sparse=False):
        super().__init__()
        self.words, self.head = nn.Embedding(rows, 64, sparse=sparse), nn.Linear(64, 256)

    def forward(self, ids):
        return self.head(self.words(ids)).mean(1)


def sentences(length, width):
    return [(nn.functional.pad(torch.arange(1, length + 1), (0, width - length)), 0)] * 256


@pytest.mark.parametrize('sparse', [False, True])
def test_a_large_dense_embedding(tmp_path, sparse):
    found = diagnosed(tmp_path, partial(Tokens, 100_000, sparse), data=sentences(8, 8), steps=90)
    assert causes(found) == ([] if sparse else ['dense_embedding', 'unfused_optimizer'])


@pytest.mark.parametrize('length', [9, 96])
def test_padding(tmp_path, length):
    found = diagnosed(tmp_path, Tokens, data=sentences(length, 96))['findings']
    said = ['96 tokens wide, their longest sequence has 9,' in f['summary'] for f in found]
    assert said == ([True] if length == 9 else [])


class Fills(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 64), nn.Linear(64, 4000)

    def forward(self, ids):
        return self.head(self.words(ids)).transpose(1, 2)


@pytest.mark.parametrize('labelled', [2, 16])
def test_logits_for_labels_that_the_loss_ignores(tmp_path, labelled):
    ids = torch.arange(1, 17)
    data = [(ids, ids.masked_fill(ids > labelled, -100))] * 256
    found = diagnosed(tmp_path, Fills, data=data, steps=12)['findings']
    said = ['88% of its labels' in f['summary'] for f in found]
    assert said == ([True] if labelled == 2 else [])


def test_recomputation_goes_with_the_suggested_key(tmp_path):
    def model():
        return nn.Sequential(nn.Sequential(Pauses(4, 4), nn.Linear(4, 2)))

    found = diagnosed(tmp_path, model, activation_checkpointing=['0'])
    assert sorted(causes(found)) == ['recomputation', 'slow_line']  # each takes half of the time
    options = found['findings'][causes(found).index('recomputation')]['cfg_options']
    mended = diagnosed(tmp_path / 'b', model, **options)
    assert causes(mended) == ['slow_line']


class Pauses(nn.Linear):
    def forward(self, points):
        clock.sleep(0.01)
        return super().forward(points)


@pytest.mark.parametrize('fused', [None, True])
def test_an_optimizer_that_could_be_fused(tmp_path, fused):
    wrapper = dict(optimizer=dict(type='AdamW', fused=fused))
    found = diagnosed(tmp_path, partial(mlp, 768), batch_size=4, optim_wrapper=wrapper)
    options = [each['cfg_options'] for each in found['findings']]
    assert options == ([] if fused else [{'optim_wrapper.optimizer.fused': True}])


def test_a_batch_of_one(tmp_path):
    found = diagnosed(tmp_path, partial(mlp, 256), batch_size=1, steps=400)['findings']
    assert [each['cfg_options'] for each in found] == [{'train_dataloader.batch_size': 32}]


class Named(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.tag = ''

    def forward(self, points):
        return super().forward(points) * len(self.tag)


@pytest.mark.slow
def test_repeated_compilation_is_named_with_its_reason(tmp_path):
    rename = kit.At('after_train_iter', None, lambda r: setattr(r.model, 'tag', 'x' * r.iter))
    compiling = dict(backend=clock.slow_compiler, fullgraph=True)
    found = diagnosed(tmp_path, Named, rename, steps=8, costed=False, compile=compiling)
    assert causes(found)[0] == 'recompilation' and 'tag' in found['findings'][0]['summary']
    assert 'which are compiled' in found['not_measured'][0]


def shake(point):
    clock.compute(0.001)
    return point + torch.randn(4)


def test_a_random_transform_is_never_said_to_be_cached_and_the_larger_gain_is_first(tmp_path):
    found = diagnosed(tmp_path, partial(mlp, 8), data=kit.Points(256, transform=shake), steps=12)
    first, *rest = found['findings']
    assert 'in shake (test_causes.py:' in first['where']
    assert any('do not cache it' in each['fix'] for each in found['findings'])
    assert all(each['speedup'] <= first['speedup'] for each in rest)


class SlowToBuild(kit.Points):
    def __init__(self):
        super().__init__(256)
        clock.sleep(1.2)


def test_a_slow_constructor(tmp_path):
    (finding,) = diagnosed(tmp_path, partial(mlp, 8), data=dict(type=SlowToBuild))['findings']
    assert (finding['cause'], finding['code']) == ('startup', 'clock.sleep(1.2)')


class Hoards(nn.Linear):
    def __init__(self, how):
        super().__init__(4, 2)
        self.how, self.history, self.total = how, [], 0

    def forward(self, points):
        clock.sleep(0.015)
        wide = (self.weight.sum() * torch.ones(9_000_000)).exp()  # too large for the heap to reuse
        if self.how == 'graph':
            self.total = self.total + wide.sum()
        else:
            self.history.append(wide.sum() if self.how == 'graphs' else wide.detach())
        return super().forward(points)


@pytest.mark.slow
@pytest.mark.parametrize(
    'how, words',
    [('graph', 'total keeps one'), ('graphs', 'autograd graphs'), ('items', 'history has grown')],
)
def test_memory_that_grows_is_traced_to_its_holder(tmp_path, how, words):
    gc.collect()  # or an earlier test's memory, freed in mid-run, would hide the growth
    found = diagnosed(tmp_path, partial(Hoards, how), steps=36)
    (trend,) = [each for each in found['trends'] if each['kind'] == 'memory']
    assert trend['holder'].startswith('Hoards.') and words in trend['summary']


class Records(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [str(number).zfill(300) for number in range(600_000)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.ones(4), len(self.rows[index]) % 2


@pytest.mark.slow
def test_workers_that_copy_their_dataset(tmp_path):
    loader = dict(dataset=dict(type=Records), batch_size=128, num_workers=1)
    found = diagnosed(tmp_path, partial(mlp, 8), steps=900, train_dataloader=loader)
    assert [t['holder'] for t in found['trends'] if t['kind'] == 'worker_memory'] == [
        'Records.rows'
    ]


class Taught(nn.Linear):
    def __init__(self):
        super().__init__(16, 2)
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.teacher = [layer.requires_grad_(False).eval()]

    def forward(self, points):
        clock.compute(0.001)
        return super().forward(self.teacher[0](points).mean(1))


def test_a_layer_with_a_fast_path_keeps_it_in_a_watched_step(tmp_path, monkeypatch):
    calls, fast = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(
        torch, '_transformer_encoder_layer_fwd', lambda *a: calls.append(1) or fast(*a)
    )
    found = diagnosed(tmp_path, Taught, data=[(torch.ones(5, 16), 0)] * 64, costed=False)
    assert len(calls) == 30 and 'the calls of a step' in found['examined']


def test_a_users_timer_and_signal_are_left_alone(tmp_path):
    rings = []
    before = signal.signal(signal.SIGALRM, lambda n, _: rings.append(n))
    try:
        signal.setitimer(signal.ITIMER_REAL, 10_000)
        assert 'their lines' in diagnosed(tmp_path / 'a', mlp)['examined']
        assert signal.setitimer(signal.ITIMER_REAL, 0)[0] > 5_000
        signal.signal(signal.SIGURG, lambda n, _: rings.append(n))
        assert 'SIGURG' in diagnosed(tmp_path / 'b', mlp)['not_measured'][0] and not rings
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.signal(signal.SIGURG, signal.SIG_DFL)


def test_a_secret_in_a_costly_line_is_masked_and_its_text_stays_text(tmp_path):
    def send(_, **options):
        clock.sleep(0.02 + 0 * len(dict(token='hunter2', note='<b>')))

    assert (
        '<b>'
        in diagnosed(tmp_path, mlp, kit.At('after_train_iter', None, send))['findings'][0]['code']
    )
    assert main(['report', str(tmp_path)]) == 0
    assert '&lt;b&gt;' in (tmp_path / 'report.html').read_text()
    assert not [p for p in tmp_path.rglob('*') if p.is_file() and b'hunter2' in p.read_bytes()]


def test_the_report_shows_operators_whenever_a_profiler_ran(tmp_path):
    hook = dict(type='ProfilerHook', by_epoch=False, on_trace_ready=dict(type='log_trace'))
    diagnosed(tmp_path, mlp, steps=6, custom_hooks=[hook])
    assert main(['report', str(tmp_path)]) == 0
    page = (tmp_path / 'report.html').read_text()
    assert 'aten::addmm' in page and 'Add ProfilerHook' not in page


class SumsByHand(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.scales = nn.Parameter(torch.ones(600))

    def forward(self, points):
        return super().forward(points) * sum(self.scales)


def test_pythons_sum_over_a_tensor_is_a_loop(tmp_path):
    (finding,) = diagnosed(tmp_path, SumsByHand, steps=60)['findings']
    assert finding['cause'] == 'python_loop' and 'sum(self.scales)' in finding['code']


class Attends(nn.MultiheadAttention):
    def __init__(self, weights):
        super().__init__(8, 2, batch_first=True)
        self.weights = weights

    def forward(self, rows):
        return super().forward(rows, rows, rows, need_weights=self.weights)[0][:, 0]


@pytest.mark.parametrize('weights', [True, False])
def test_attention_weights_that_rule_out_the_fused_kernel(tmp_path, weights):
    data = [(torch.ones(128, 8), 0)] * 256
    found = diagnosed(tmp_path, partial(Attends, weights), data=data, steps=120)
    assert causes(found) == (['slow_path'] if weights else [])


def test_page_faults_go_with_the_suggested_key(tmp_path, monkeypatch):
    monkeypatch.setattr(
        monitor, 'faults_and_system_s', lambda: (1e5 * clock.now(), 0.2 * clock.now())
    )
    monkeypatch.setattr(heap, 'can_be_tuned', lambda: True)
    monkeypatch.setattr(heap, 'keeping_what_is_freed', nullcontext)
    run = partial(diagnosed, model=mlp, batch_size=256, steps=90)
    (finding,) = run(tmp_path / 'a')['findings']
    assert finding['cfg_options'] == {'env_cfg.keep_freed_memory': True}
    assert not run(tmp_path / 'b', env_cfg=dict(keep_freed_memory=True))['findings']
