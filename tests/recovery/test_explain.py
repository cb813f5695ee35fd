import json
import traceback

import pytest
import torch
from torch import nn

from runner_pkg import Runner
from runner_pkg.analysis.loss_spike import loss_spike_in
from runner_pkg.cli import main
from runner_pkg.errors import NonFiniteError
from runner_pkg.hooks import SinkHook
from runner_pkg.logs.sinks import Sink
from tests import kit
from tests.recovery import faulty
from tests.recovery.faulty import config, failure_in, line_of


def fail(cfg, *hooks, kind=Exception, **keys):
    with pytest.raises(kind) as caught:
        kit.train(cfg, *hooks, **keys)
    found = failure_in(cfg['work_dir'])
    print(*getattr(caught.value, '__notes__', ()), sep='\n')
    assert not any('Looking into it failed' in each for each in found['details'])
    return found


def facts(found):
    return [found[key] for key in ('cause', 'step', 'samples', 'layer', 'where')]


NANS = {
    'input': (dict(how='nan'), ['nan_input', 4, [13], None, line_of('spoils')]),
    'transform': (dict(how='divides', workers=2), ['nan_input', 4, [13], None, line_of('divides')]),
    'forward': (
        dict(how='zero', first=faulty.Normalise, bad=(12, 15)),
        ['nan_forward', 4, [12, 15], '0', line_of('normalises')],
    ),
    'backward': (
        dict(how='zero', first=faulty.Length),
        ['nan_backward', 4, [13], '0', line_of('takes the root')],
    ),
    'accumulated': (
        dict(
            how='zero',
            first=faulty.Length,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=3),
        ),
        ['nan_backward', 4, [13], '0', line_of('takes the root')],
    ),
}


@pytest.mark.filterwarnings('ignore:divide by zero')
@pytest.mark.parametrize('name', NANS)
def test_a_nan_is_traced_to_where_it_began(tmp_path, name):
    keys, expected = NANS[name]
    found = fail(config(tmp_path, **keys), kind=NonFiniteError)
    assert facts(found) == expected and found['reproduced'] and found['rank'] == 0
    assert 'rate' not in str(found['details'])


def test_a_nan_of_the_update_names_the_weight(tmp_path):
    wrapper = dict(optimizer=dict(type='Adam', eps=0))
    found = fail(config(tmp_path, 'zero', bad=range(4), optim_wrapper=wrapper))
    assert facts(found)[:4] == ['nan_update', 1, None, '0']


def regression(work_dir, how, rate):
    wrapper = dict(optimizer=dict(type='SGD', lr=rate))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    keys = dict(model=model, loss=faulty.Squared(), optim_wrapper=wrapper, val_evaluator=None)
    return config(work_dir, how, bad=(29,), **keys)


def test_a_divergence_is_put_down_to_its_batch(tmp_path):
    found = fail(regression(tmp_path, 'huge', 0.05))
    assert facts(found)[:3] == ['diverged_batch', 8, [29]] and found['failed_at'] > 8


def test_a_divergence_is_put_down_to_the_rate_that_a_hook_raised(tmp_path):
    def raise_rate(runner):
        runner.optim_wrapper.param_groups[0]['lr'] = 30.0

    found = fail(regression(tmp_path, 'zero', 0.05), kit.At('before_train_iter', 13, raise_rate))
    assert (
        facts(found)[:3] == ['diverged_rate', 15, None] and '30, up from 0.05' in found['summary']
    )


def test_noise_and_a_spike_that_passes_are_no_takeoff():
    noise = torch.randn(500, generator=torch.Generator().manual_seed(0)).exp().tolist()
    assert loss_spike_in(dict(enumerate(noise, 1))) is None
    assert loss_spike_in(dict(enumerate([*noise[:200], 1e6, *noise[200:]], 1))) is None
    assert loss_spike_in(dict(enumerate([*noise[:200], 1e3, 1e5, 1e9], 1))) == 201
    assert loss_spike_in(dict(enumerate([0.001, 0.2, 0.1, 0.3, 0.2, 0.1, 0.2, 1e7, 1e28], 1))) == 8


@pytest.mark.parametrize('workers', [0, 2])
@pytest.mark.parametrize('how', ['raises', 'ragged', 'none'])
def test_a_sample_that_does_not_load_is_named_with_its_file(tmp_path, how, workers):
    found = fail(config(tmp_path, how, bad=(12,), workers=workers))
    assert facts(found)[:3] == ['loading', 4, [12]] and 'images/12.png' in found['summary']
    assert how != 'raises' or found['where'] == line_of('raises')
    assert 'hunter2' not in json.dumps(found)


def test_a_killed_worker_is_called_that(tmp_path):
    found = fail(config(tmp_path, 'crashes', workers=2))
    assert facts(found)[:3] == ['worker_killed', 4, [13]]
    assert 'SIGKILL' in found['summary'] and 'MB' in found['details'][0]


def test_a_worker_that_dies_while_its_batch_is_fetched_is_called_killed(tmp_path):
    cfg = config(tmp_path, 'zero', bad=(), workers=1)
    cfg['train_dataloader']['collate_fn'] = faulty.CutOff
    found = fail(cfg)
    assert found['cause'] == 'worker_killed' and 'SIGKILL' in found['summary']


def test_an_error_in_the_loss_names_the_sample_and_what_went_in(tmp_path):
    with pytest.raises(IndexError, match='Target 7') as caught:
        kit.train(config(tmp_path, 'mislabelled'))
    found = failure_in(tmp_path)
    assert facts(found)[:4] == ['model', 4, [13], 'loss']
    assert 'It was given float32 (4, 2), int64 (4,).' in found['details']
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == 'cross_entropy'


def test_a_change_in_place_that_breaks_backward_is_found(tmp_path):
    found = fail(config(tmp_path, 'zero', first=faulty.Overwrites))
    assert facts(found) == ['model', 4, [13], '0', line_of('overwrites')]


def test_a_short_last_batch_is_blamed_and_not_its_sample(tmp_path):
    cfg = config(tmp_path, 'zero', bad=())
    cfg['train_dataloader']['dataset']['size'] = 9
    found = fail(cfg)
    assert facts(found)[:4] == ['model', 3, None, '1'] and 'drop_last' in found['details'][-1]


def test_a_fault_that_does_not_come_again_is_said_not_to(tmp_path):
    flips = [float('nan')]

    def flip(layer, inputs, output):
        return output * flips.pop() if flips and runner.iter == 6 else None

    runner = Runner.from_cfg(config(tmp_path, 'zero', bad=()))
    runner.model[0].register_forward_hook(flip)
    with pytest.raises(NonFiniteError):
        runner.train()
    found = failure_in(tmp_path)
    assert facts(found)[:2] == ['nan', 7] and found['reproduced'] is False
    assert 'hardware' in found['details'][0]


class Counting(Sink):
    def __init__(self):
        self.steps = []

    def write(self, record):
        self.steps.append(record.iter)


def test_a_replay_touches_no_file_and_tells_no_sink_or_hook(tmp_path):
    def files():
        every = [*tmp_path.glob('*.pth'), *tmp_path.glob('*/metrics.*'), *tmp_path.glob('last_*')]
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in every}

    sink, calls, seen = Counting(), kit.Calls(), []
    note = kit.At('on_exception', None, None)
    note.on_exception = lambda runner, error: seen.append(
        (list(sink.steps), len(calls.calls), files())
    )
    cfg = config(tmp_path, 'nan', bad=(37,), every=3)
    cfg['default_hooks']['checkpoint']['background'] = False
    found = fail(cfg, SinkHook(sink, 1), calls, note)
    assert found['samples'] == [37] and seen == [(sink.steps, len(calls.calls), files())]


@pytest.mark.parametrize(
    'how, every', [('nan', 2), ('nan', 100), ('mislabelled', 2), ('raises', 2)]
)
def test_the_command_finds_what_the_run_had_no_time_for(tmp_path, capsys, how, every):
    cfg = config(tmp_path, how, shuffle=True, every=every, explain=False, randomness={})
    first = fail(cfg)
    assert how == 'raises' or (
        first['samples'] is None and 'runner-pkg explain' in first['details'][-1]
    )
    before = {path: path.read_bytes() for path in tmp_path.glob('*.pth')}
    capsys.readouterr()
    assert main(['explain', str(tmp_path)]) == 0
    assert 'sample 13' in capsys.readouterr().out
    found = failure_in(tmp_path)
    assert (found['step'], found['samples'], found['reproduced']) == (first['step'], [13], True)
    assert before == {path: path.read_bytes() for path in tmp_path.glob('*.pth')}
    assert main(['report', str(tmp_path)]) == 0
    assert (
        'sample 13' in capsys.readouterr().out
        and 'sample 13' in (tmp_path / 'report.html').read_text()
    )


def test_a_run_that_diverges_and_stays_finite_is_warned_of_and_can_be_explained(tmp_path, capsys):
    model = dict(type='Linear', in_features=4, out_features=1)
    keys = dict(model=model, loss=dict(type=faulty.Squared))
    runner = kit.train(regression(tmp_path, 'zero', 1.2), **keys)
    assert 'The loss took off' in kit.log_of(runner) and not (tmp_path / 'failure.json').exists()
    assert main(['explain', str(tmp_path)]) == 0
    assert failure_in(tmp_path)['cause'] == 'diverged_rate'


def test_the_command_refuses_what_it_cannot_replay(tmp_path, capsys):
    kit.train(kit.config(tmp_path / 'good'))
    fail(regression(tmp_path / 'objects', 'nan', 0.05))
    for name, reason in (
        ('good', 'no failure'),
        ('objects', 'Python objects'),
        ('none', 'no such'),
    ):
        assert main(['explain', str(tmp_path / name)]) == 2 and reason in capsys.readouterr().err


def test_a_later_run_takes_the_file_away(tmp_path):
    fail(config(tmp_path, 'raises'))
    kit.train(config(tmp_path, 'raises', bad=()))
    assert [path.parent.parent for path in tmp_path.rglob('failure.json')] == [tmp_path]


def test_a_replay_without_hooks_that_fails_earlier_is_not_taken_for_the_run(tmp_path):
    def mend(runner, batch_idx, data_batch):
        data_batch[0].nan_to_num_() if runner.iter < 5 else None

    hook = kit.At('before_train_iter', None, None)
    hook.before_train_iter = mend
    assert facts(fail(config(tmp_path, 'nan', bad=(1, 33)), hook))[:3] == ['nan_input', 9, [33]]


@torch.library.custom_op('tests::padded_attention', mutates_args=())
def padded_attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As on CUDA, its second result is padded with infinity, and its backward reads that."""
    return x.clone(), torch.tensor([0.0, torch.inf])


padded_attention.register_autograd(
    lambda ctx, gradient, _: gradient * ctx.saved_tensors[0].repeat(2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class RootBehindAttention(nn.Linear):
    def forward(self, points, labels):
        hidden = padded_attention(super().forward(points))[0]
        return (0 * hidden).square().sum().sqrt()


def test_the_padding_inside_attention_is_not_blamed(tmp_path):
    cfg = kit.config(tmp_path, model=RootBehindAttention(4, 4), loss=None, val_evaluator=None)
    assert 'sqrt' in fail(cfg, kind=NonFiniteError)['details'][0]
