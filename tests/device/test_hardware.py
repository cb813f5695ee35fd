"""What only a real GPU can settle."""

import json
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.cli import main
from runner_pkg.config.text import to_python
from runner_pkg.errors import NonFiniteError
from tests import kit
from tests.device.models import BadLabel, Recurrent, RootBehindAttention, blocks
from tests.device.tools import SETTINGS, only_cuda

pytestmark = only_cuda


@pytest.fixture
def command(here, monkeypatch):
    """Runs `train` on a config, in a process of its own."""
    monkeypatch.setenv('PYTHONPATH', str(kit.ROOT), prepend=':')

    def run(cfg, *words, launcher=()):
        (here / 'run.py').write_text(to_python({**cfg, **SETTINGS}))
        line = [sys.executable, *launcher, '-m', 'runner_pkg', 'train', 'run.py', *words]
        return subprocess.run(line, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize('how', [{}, dict(accumulative_counts=3), dict(micro_batch_size=2)])
def test_cuda_graphs_log_the_losses_of_an_eager_run(tmp_path, how):
    losses = []
    for name, mode in (('eager', False), ('graphs', dict(mode='reduce-overhead'))):
        cfg = kit.config(tmp_path / name, compile=mode, model=dict(type=OwnLoss), loss=None)
        cfg['default_hooks']['logger']['interval'] = 5
        (cfg if 'micro_batch_size' in how else cfg['optim_wrapper']).update(how)
        kit.train(dict(cfg, val_evaluator=None))
        losses.append([record['loss'] for record in kit.records(tmp_path / name)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


class OwnLoss(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, points, labels):
        return nn.functional.cross_entropy(super().forward(points), labels)


def test_a_device_side_assert_is_not_blamed_on_our_clock(command, here):
    done = command(kit.config('run', model=dict(type='Linear', in_features=4, out_features=1)))
    assert done.returncode and 'device-side assert' in done.stderr
    assert 'During handling' not in done.stderr and 'device_clock' not in done.stderr
    assert json.loads((here / 'run/diagnosis.json').read_text())['state'] == 'failed'


@pytest.mark.parametrize('loader, index', [('val_dataloader', 1500), ('train_dataloader', 2000)])
def test_a_bad_label_far_into_a_run_is_reported_and_aborts_nothing(command, here, loader, index):
    cfg = kit.config('run', default_hooks={}, explain=False)
    cfg[loader] = dict(dataset=dict(type=BadLabel, index=index), batch_size=4, shuffle=False)
    done = command(cfg)
    assert done.returncode == 1 and 'device-side assert' in done.stderr, done.stderr
    assert (here / 'run/failure.json').exists() and 'terminate called' not in done.stderr


def test_an_lstm_with_dropout_resumes_exactly_when_deterministic(tmp_path):
    keys = dict(model=dict(type=Recurrent), randomness=dict(seed=0, deterministic=True))
    whole = kit.weights(kit.train(kit.config(tmp_path / 'whole', **keys)))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path, **keys), kit.crash_at(7))
    assert kit.weights(kit.train(kit.config(tmp_path, **keys), resume=True)) == whole


def test_a_nan_behind_attention_is_not_blamed_on_its_padding(tmp_path):
    cfg = kit.config(tmp_path, model=dict(type=RootBehindAttention), loss=None, val_evaluator=None)
    with pytest.raises(NonFiniteError):
        kit.train(cfg)
    assert 'sqrt' in json.loads((tmp_path / 'failure.json').read_text())['details'][0]


def test_a_step_may_capture_a_graph(tmp_path):
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros((), device='cuda')

    class Capturing(nn.Linear):
        calls = 0

        def forward(self, points):
            self.calls += 1
            if self.calls == 4:
                with torch.cuda.graph(graph):
                    counter.add_(1)
                    time.sleep(0.5)  # for any other thread of ours
            elif self.calls > 4 and self.training:
                graph.replay()
            return super().forward(points)

    kit.train(kit.config(tmp_path, model=Capturing(4, 2)))
    assert counter.item() == 11


def test_a_pinning_loader_gives_pinned_batches(tmp_path):
    cfg, pinned = kit.config(tmp_path, workers=2), []
    cfg['train_dataloader']['pin_memory'] = True
    hook = kit.At('before_train', None, lambda _: None)
    hook.before_train_iter = lambda _, batch_idx, data_batch: pinned.append(
        data_batch[0].is_pinned()
    )
    kit.train(cfg, hook)
    assert pinned == [True] * 15


@pytest.mark.parametrize('fsdp', [False, True, dict(mp_policy=dict(param_dtype='bfloat16'))])
def test_nccl_on_one_rank_resumes_exactly_and_leaves_cleanly(command, here, fsdp):
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=1', '--master-addr=127.0.0.1']
    cfg = kit.config('run', model=dict(type=blocks), fsdp=fsdp, launcher='pytorch')
    cfg.update(randomness=dict(seed=0, deterministic=True))
    cfg['optim_wrapper']['accumulative_counts'] = 3
    for words in ([], ['--work-dir', 'again', '--resume', str(here / 'run/epoch_1.pth')]):
        done = command(cfg, *words, launcher=torchrun)
        assert not done.returncode and 'destroy_process_group' not in done.stderr, done.stderr
    whole, again = (
        [each['loss'] for each in kit.records(here / name)] for name in ('run', 'again')
    )
    assert again == whole[5:]


def test_a_profile_has_kernels_and_puts_them_first(here, capsys):
    cfg = kit.config('run', **SETTINGS, train_cfg=dict(max_iters=30))
    (here / 'run.py').write_text(to_python(cfg))
    assert main(['train', 'run.py', '--profile']) == 0
    assert 'Self device time total' in capsys.readouterr().out
    (trace,) = analyze(next((here / 'run').rglob('*trace*.json*'))).traces
    assert trace.device.compute_us > 0 and trace.top_kernels and not trace.notes


@pytest.mark.parametrize('allowed', [True, False])  # and so it ends as other tests need it
def test_tf32_decides_the_precision_of_a_product(tmp_path, allowed):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip('this GPU has no TF32')
    kit.train(kit.config(tmp_path, env_cfg=dict(tf32=allowed)))
    matrix = torch.randn(512, 512, device='cuda')
    error = (matrix @ matrix - matrix.double() @ matrix.double()).abs().max()
    assert (error > 2e-3) == allowed
