from collections import defaultdict

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import TensorboardHook

HOOK = dict(type='TensorboardHook', interval=2, graph=False)


def read(folder):
    """Every event as it lies on disk, with none of the clean-up that TensorBoard applies."""
    found = defaultdict(list)
    for path in sorted(folder.rglob('*tfevents*'), key=lambda each: int(each.suffix[1:])):
        for event in LegacyEventFileLoader(str(path)).Load():
            if event.graph_def:
                found['graph'].append(event.graph_def)
            for value in event.summary.value:
                found[value.tag].append((event.step, getattr(value, value.WhichOneof('value'))))
    return found


def events(run):
    return read(run.work_dir / 'tensorboard')


def test_the_curves_are_those_of_the_run(make_run, runner_kind):
    run = make_run(dict(HOOK, interval=5)).train()
    run.runner.test()
    found = {tag: dict(points) for tag, points in events(run).items()}
    means = {last: run.mean_loss(first, last) for first, last in [(1, 5), (6, 10), (11, 12)]}
    assert found['train/loss'] == pytest.approx(means)
    assert found['train/lr'][12] == pytest.approx(0.2)
    accuracy = {step: metrics['accuracy/top1'] for step, metrics in run.metrics.items()}
    assert found['val/accuracy/top1'] == pytest.approx(accuracy)
    assert found['test/accuracy/top1'] == pytest.approx({12: accuracy[12]})
    assert found['speed/samples_per_s'][5] == pytest.approx(8 / found['train/time'][5])
    assert found['memory/peak_mb'][5] > 50
    phases = [points.get(5, 0) for tag, points in found.items() if tag.startswith('timeline/')]
    assert (sum(phases) > 0) == (runner_kind != 'stock')
    assert run.warnings == []


def test_histograms_and_the_graph_leave_the_run_unchanged(make_run):
    expected = make_run().train().outcome()
    run = make_run(dict(HOOK, graph=True, histogram_interval=6)).train()
    assert run.outcome() == expected and run.warnings == []
    found = {tag.replace('net.', ''): points for tag, points in events(run).items()}
    [graph] = found['graph']
    assert b'BatchNorm1d' in graph
    weights, gradients = dict(found['weights/0.weight']), dict(found['gradients/0.weight'])
    assert list(weights) == list(gradients) == [6, 12]
    assert weights[12].max == pytest.approx(run.net[0].weight.max().item())
    assert gradients[12].num == 32 and gradients[12].sum_squares > 0


def test_no_step_appears_twice_after_a_resume(make_run):
    hook = dict(HOOK, graph=True, histogram_interval=4)
    first = make_run(hook, resume=False, crash_at=11).crash()
    first.hook('TensorboardHook').after_run(first.runner)  # mmengine's Runner closes nothing
    assert events(first)['train/loss'][-1][0] == 10
    [path] = first.work_dir.rglob('*tfevents*')
    path.write_bytes(path.read_bytes()[:-5])  # as a kill leaves it
    run = make_run(hook, resume=True).train()
    found = events(run)
    assert len(found.pop('graph')) == 1
    steps = {tag: [step for step, _ in points] for tag, points in found.items()}
    assert steps['train/loss'] == [2, 4, 6, 8, 10, 12]
    assert steps['val/accuracy/top1'] == [6, 12]
    assert all(each == sorted(set(each)) for each in steps.values())
    assert dict(found['train/loss'])[8] == pytest.approx(run.mean_loss(7, 8))


@pytest.mark.parametrize('runner_kind', ['stock'])
class TestOnOneRunner:
    def test_a_new_run_spares_the_curves_of_the_last(self, make_run):
        make_run(HOOK).train()
        folders = list((make_run(HOOK).train().work_dir / 'tensorboard').iterdir())
        assert [len(read(folder)['train/loss']) for folder in folders] == [6, 6]

    def test_an_untraceable_model_with_nan_weights_gives_one_warning(self, make_run):
        class Untraceable(nn.Linear):
            def __init__(self):
                super().__init__(4, 3)
                self.broken = nn.Parameter(torch.full((2,), torch.nan))

            def forward(self, x):
                if torch.jit.is_tracing():
                    raise RuntimeError('cannot trace')
                return super().forward(x)

        run = make_run(dict(HOOK, graph=True, histogram_interval=6), net=Untraceable).train()
        [warning] = run.warnings
        assert 'could not draw the graph' in warning
        assert len(events(run)['weights/net.weight']) == 2


def test_a_lone_validation_is_written(make_run):
    run = make_run(HOOK)
    metrics = run.runner.val()
    assert 'accuracy/top1' in metrics
    assert events(run) == {f'val/{k}': [(0, pytest.approx(v))] for k, v in metrics.items()}


@pytest.mark.parametrize(
    'arguments', [dict(interval=0), dict(histogram_interval=-1), dict(log_dir=1)]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ConfigError, match=f'{next(iter(arguments))} must be'):
        TensorboardHook(**arguments)
