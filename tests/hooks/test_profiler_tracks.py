"""What ProfilerHook adds to torch's trace: workers, memory and page faults."""

import inspect
import json
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from runner_pkg.analysis.traces.analyze import analyze, changes_between
from runner_pkg.cli import main
from runner_pkg.hooks import Hook, ProfilerHook
from runner_pkg.profiling.worker_stacks import StackSampler
from tests import kit
from tests.hooks.test_profiler_hook import read
from tests.traces import assert_nests


class Blur:
    def __call__(self, point):
        time.sleep(0.01)
        return point


class Stamped(torch.utils.data.Dataset):
    """Each sample says which process made it, and when. The first batch is slow."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.05 * (index == 0))
        return stamped()


class Uneven(IterableDataset):
    def __iter__(self):
        return (stamped() for _ in range(4 if get_worker_info().id else 20))


def stamped():
    now_us = time.time_ns() // 1000
    return Blur()(torch.randn(4)), torch.tensor([get_worker_info().id, now_us])


class Stamps(Hook):
    def __init__(self):
        self.by_step = {}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.by_step[f'ProfilerStep#{runner.iter}'] = data_batch[1][0].tolist()


LOADERS = {
    'indexed': lambda: DataLoader(Stamped(), 2, num_workers=2),
    'out of order': lambda: DataLoader(Stamped(), 2, num_workers=2, in_order=False),
    'persistent': lambda: DataLoader(Stamped(), 2, num_workers=2, persistent_workers=True),
    'a stream that one worker ends early': lambda: DataLoader(Uneven(), 2, num_workers=2),
    'torchdata': lambda: StatefulDataLoader(Stamped(), 2, num_workers=2),
}


@pytest.mark.parametrize('kind', LOADERS)
def test_each_step_has_an_arrow_from_the_batch_that_it_used(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path))
    hook, stamps = ProfilerHook(by_epoch=False, start=2, profile_times=13), Stamps()
    original = dataloader._BaseDataLoaderIter.__next__
    kit.train(
        kit.config(tmp_path, by_epoch=False, val_dataloader=None, val_evaluator=None),
        *(hook, stamps),
        train_dataloader=LOADERS[kind](),
        loss=lambda scores, _: scores.square().mean(),
        train_cfg=dict(by_epoch=False, max_iters=16),
    )
    trace = read(hook.saved[0])
    events, base_us = trace['traceEvents'], trace['baseTimeNanoseconds'] // 1000
    tracks = {e['pid']: e['args']['name'] for e in events if e['name'] == 'process_name'}

    def around(point, prefix):
        (found,) = (
            e
            for e in events
            if e['name'].startswith(prefix) and e['pid'] == point['pid']
            if e['ts'] <= point['ts'] <= e['ts'] + e['dur']
        )
        return found

    flows = [e for e in events if e['name'] == 'batch']
    starts = {e['id']: around(e, 'load_batch') for e in flows if e['ph'] == 's'}
    used = {around(e, 'ProfilerStep#')['name']: starts[e['id']] for e in flows if e['ph'] == 'f'}
    assert set(used) == {f'ProfilerStep#{step}' for step in range(2, 15)}
    for step, batch in used.items():
        worker, made_us = stamps.by_step[step]
        assert tracks[batch['pid']] == f'loader worker {worker}'
        assert batch['ts'] - 2 <= made_us - base_us <= batch['ts'] + batch['dur']
    assert 'Blur.__call__' in {f.name for f in analyze(hook.saved[0]).traces[0].workers.functions}
    assert_nests(events)
    assert dataloader._BaseDataLoaderIter.__next__ is original
    assert not list(tmp_path.glob('runner_pkg_workers_*'))


def test_workers_get_tracks_on_mmengines_runner_and_change_no_weight(tmp_path):
    def train(folder, *hooks):
        runner = kit.stock_runner(kit.base_model_config(tmp_path / folder, workers=1))
        for hook in hooks:
            runner.register_hook(hook)
        runner.train()
        return kit.weights(runner)

    hook = ProfilerHook(profile_memory=True)
    assert train('a', hook) == train('b')
    (trace,) = analyze(hook.saved[0]).traces
    assert trace.workers.batches == 5 and trace.memory[0].by_role['optimizer state'] > 0


def test_a_running_job_that_is_asked_waits_for_batches_that_are_timed(tmp_path):
    def ask(runner):
        assert main(['profile', str(tmp_path), '--steps', '2']) == 0
        runner.timeline.tick_at = 0

    kit.train(kit.config(tmp_path, workers=1), kit.At('after_train_iter', 0, ask))
    (path,) = tmp_path.rglob('*.pt.trace.json.gz')
    assert sum('used in' in e.get('args', {}) for e in read(path)['traceEvents']) == 2


class Inflating(nn.Module):
    def forward(self, hidden):
        large = hidden[:, :, None].expand(-1, -1, 4096).exp()
        return large.mean(2)


def inflating_net():
    return nn.Sequential(nn.Linear(4, 64), Inflating(), nn.Linear(64, 2))


def profiled_peak(tmp_path, start=1, **keys):
    hook = ProfilerHook(by_epoch=False, start=start, profile_times=2, profile_memory=True)
    runner = kit.train(kit.config(tmp_path, model=dict(type=inflating_net)), hook, **keys)
    return runner, hook.saved[0], analyze(hook.saved[0]).traces[0].memory[0]


def test_the_peak_is_split_by_role_and_its_tensors_have_their_layer_and_line(tmp_path):
    tracer = sys.gettrace()
    runner, path, peak = profiled_peak(tmp_path)
    weights_bytes = sum(weight.nbytes for weight in runner.model.parameters())
    assert peak.by_role['weights'] == weights_bytes
    assert peak.by_role['optimizer state'] == 2 * weights_bytes + 4 * 4  # with Adam's step counts
    assert peak.by_role['gradients'] == (64 * 2 + 2) * 4  # backward has passed only the last layer
    # In the backward of exp: its result, the gradient that comes in and the one that goes out.
    assert peak.size_bytes == pytest.approx(3 * 4 * 64 * 4096 * 4, rel=0.01)
    first = inspect.getsourcelines(Inflating.forward)[1]
    assert {(group.layer, group.operator, group.line) for group in peak.tensors[:3]} == {
        ('1', 'aten::exp', f'hooks/test_profiler_tracks.py:{first + 1}'),
        ('1', 'ExpBackward0', f'hooks/test_profiler_tracks.py:{first + 1}'),
        ('1', 'MeanBackward1', f'hooks/test_profiler_tracks.py:{first + 2}'),
    }
    curve = [e['args'] for e in read(path)['traceEvents'] if e['name'] == 'memory on cpu']
    assert max(sum(point.values()) for point in curve) == peak.size_bytes
    assert max(point['gradients'] for point in curve) == weights_bytes
    assert f'test_profiler_tracks.py:{first + 1}' in kit.log_of(runner)
    assert sys.gettrace() is tracer


def test_gradients_from_before_the_window_count_until_they_are_freed(tmp_path):
    wrapper = dict(optimizer=dict(type='SGD', lr=0.01), accumulative_counts=2)
    runner, path, _ = profiled_peak(tmp_path, optim_wrapper=wrapper)
    curve = [e['args'] for e in read(path)['traceEvents'] if e['name'] == 'memory on cpu']
    whole = sum(weight.nbytes for weight in runner.model.parameters())
    gradients = [point['gradients'] for point in curve]
    assert (gradients[0], min(gradients), gradients[-1]) == (whole, 0, whole)


def test_sparse_gradients_tied_weights_and_lazy_layers_are_counted_once(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first = nn.Embedding(10, 4, sparse=True), nn.Linear(4, 4)
            self.second, self.head = self.first, nn.LazyLinear(2)

        def forward(self, points):
            return self.head(self.second(self.first(points + self.table(torch.tensor([1])))))

    sgd = dict(optimizer=dict(type='SGD', lr=0.01))
    runner, _, peak = profiled_peak(tmp_path, start=0, model=Odd(), optim_wrapper=sgd)
    assert peak.by_role['weights'] == (40 + 20 + 10) * 4
    assert 'could not export' not in kit.log_of(runner)


def test_a_layer_that_does_more_comes_first_among_the_changes(tmp_path):
    class Waiting(nn.Identity):
        def forward(self, hidden):
            time.sleep(0.05)
            return hidden

    def trace(name, middle):
        model = nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 2))
        hook = ProfilerHook(start=1, with_modules=True)
        kit.train(kit.config(tmp_path / name), hook, model=model)
        return tmp_path / name

    changes = changes_between(trace('new', Waiting()), trace('old', nn.Identity())).changes
    assert (changes[0].kind, changes[0].name) == ('layer', '1')


@pytest.mark.slow
def test_a_handler_can_read_and_call_all_that_it_can_on_torchs_profiler(tmp_path):
    cycles = dict(wait=1, warmup=1, active=2, repeat=2)
    options = dict(record_shapes=True, profile_memory=True, with_stack=True, with_flops=True)

    def looking(seen):
        def handler(profiler):
            path = str(tmp_path / f'{id(seen)}_{len(seen)}')
            profiler.cycles_seen = getattr(profiler, 'cycles_seen', 0) + 1
            profiler.preset_metadata_json('cycle', str(len(seen)))
            profiler.export_chrome_trace(f'{path}.json')
            profiler.export_stacks(f'{path}.txt')
            profiler.export_memory_timeline(f'{path}.memory.json', 'cpu')
            (linear,) = [
                row
                for row in profiler.key_averages(group_by_input_shape=True)
                if row.key == 'aten::addmm' and row.input_shapes[0] == [2]
            ]
            plain = {
                name: value
                for name in dir(torch.profiler.profile()) + ['cycles_seen']
                if isinstance(value := getattr(profiler, name), int | str | set | None)
                if not name.startswith('_')
            }
            seen.append(
                {
                    **{
                        k: v
                        for k, v in plain.items()
                        if k not in ('experimental_config', 'step_rec_fn')
                    },
                    'action': profiler.current_action,
                    'schedule': [profiler.schedule(step) for step in range(9)],
                    'is its handler': profiler.on_trace_ready is handler,
                    'linear': (linear.count, linear.flops),
                    'events': sum(event.name == 'aten::addmm' for event in profiler.events()),
                    'metadata': read(f'{path}.json').get('cycle'),
                    'timeline': bool(json.loads(Path(f'{path}.memory.json').read_text())[0]),
                }
            )

        return handler

    ours, torchs, model = [], [], kit.net()
    hook = ProfilerHook(by_epoch=False, schedule=cycles, on_trace_ready=looking(ours), **options)
    kit.train(kit.config(tmp_path, by_epoch=False), hook)
    schedule = torch.profiler.schedule(**cycles)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=looking(torchs), **options
    ) as profiler:
        for _ in range(9):
            model(torch.ones(4, 4)).sum().backward()
            profiler.step()
    assert len(ours) == 2 and ours == torchs


def test_a_transform_that_is_one_operator_is_seen_in_its_own_name():
    class Product:
        def __call__(self, matrix):
            return matrix @ matrix

    def load():
        with sampler:
            while not any(('Product.__call__' in dict(stack)) for stack in list(sampler.times_ns)):
                assert next(tries)
                Product()(matrix)

    matrix, sampler, tries = (
        torch.ones(400, 400),
        StackSampler(load.__code__),
        iter(range(5000, -1, -1)),
    )
    interval_s = sys.getswitchinterval()
    load()
    assert sys.getswitchinterval() == pytest.approx(interval_s)


def test_a_validation_inside_the_window_is_neither_the_peak_nor_a_step(tmp_path):
    counts, large = {}, kit.At('after_val_iter', None, lambda _: torch.ones(1 << 22))
    hook = ProfilerHook(
        by_epoch=False,
        start=3,
        profile_times=4,
        profile_memory=True,
        json_trace_path=tmp_path / 'trace.json',
        on_trace_ready=lambda p: counts.update({row.key: row.count for row in p.key_averages()}),
    )
    kit.train(kit.config(tmp_path), hook, large)
    assert analyze(hook.saved[0]).traces[0].memory[0].size_bytes < 1 << 20
    assert counts['ProfilerStep*'] == 4
