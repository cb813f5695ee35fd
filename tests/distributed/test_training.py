import gzip
import itertools
import json

import pytest
import torch

from runner_pkg.distributed import wrappers
from tests.services import trackers


def loader(batch_size):
    return dict(dataset=dict(type='Points'), batch_size=batch_size)


def test_ranks_start_equal_and_draw_their_own_data_and_noise(job):
    done = job(randomness=None).run(2)
    first, second = done.seen(0), done.seen(1)
    torch.testing.assert_close(first['first_weights'], second['first_weights'], rtol=0, atol=0)
    assert first['noise'] != second['noise']
    assert sorted(sum(first['indices'][:12] + second['indices'][:12], [])) == list(range(96))
    assert first['indices'][:12] != first['indices'][12:]


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=pytest.mark.slow)])
def test_two_ranks_at_batch_16_match_one_process_at_32(job, model_keys, fsdp):
    optimizer = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9), clip_grad=dict(max_norm=0.3))
    common = dict(**model_keys(), optim_wrapper=optimizer)
    alone = job(**common, train_dataloader=loader(32)).run(1).seen()
    pair = job(**common, train_dataloader=loader(16), fsdp=fsdp).run(2).seen()
    torch.testing.assert_close(pair['weights'], alone['weights'], rtol=0, atol=1e-6)
    assert not any(map(torch.equal, pair['weights'].values(), pair['first_weights'].values()))


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_travel_only_at_the_end_of_an_accumulation(job, model_keys, fsdp):
    optimizer = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=3)
    done = job(**model_keys(), optim_wrapper=optimizer, fsdp=fsdp).run(2)
    # DDP also agrees on its buckets in the first steps, and FSDP gathers weights in each.
    counts = done.seen()['collectives'][6:]
    inside, at_the_end = counts[0::3] + counts[1::3], counts[2::3]
    assert max(inside) < min(at_the_end)
    assert fsdp or not any(inside)


@pytest.mark.slow
def test_unused_parameters_need_their_option(job, model_keys):
    failed = job(**model_keys(unused=True)).run(2, check=False)
    assert all(failed.codes)
    assert 'find_unused_parameters' in failed.output()
    done = job(**model_keys(unused=True), find_unused_parameters=True).run(2)
    assert done.seen()['last_iter'] == 24


@pytest.mark.slow
def test_model_wrapper_cfg_reaches_the_wrapper(job, model_keys):
    cfg = dict(type='MMDistributedDataParallel', bucket_cap_mb=3)
    seen = job(**model_keys(), model_wrapper_cfg=cfg).run(2).seen()
    assert seen['wrapper'].endswith('DistributedDataParallel')
    assert seen['bucket_bytes'] == 3 * 2**20


@pytest.mark.slow
def test_sync_bn_on_the_cpu_is_refused(job):
    done = job(model=dict(type='Net', noisy=True), sync_bn='torch').run(2, check=False)
    assert all(done.codes) and 'Set sync_bn=False' in done.output()


@pytest.mark.parametrize('setting', [True, 'torch'])
def test_sync_bn_converts_the_layers_for_an_accelerator(setting):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    settings = dict(sync_bn=setting, model_wrapper_cfg=dict(type=Unwrapped))
    wrapped = wrappers.wrap(model, torch.device('cuda', 0), settings)
    assert type(wrapped.module[0]) is torch.nn.SyncBatchNorm


class Unwrapped(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


@pytest.mark.slow
def test_fsdp_shards_the_named_layers(job):
    done = job(fsdp=dict(layers=['Block'])).run(2)
    assert done.seen()['sharded'] == ['', 'blocks.0', 'blocks.1']
    failed = job(fsdp=dict(layers=['Blok'])).run(2, check=False)
    assert failed.codes == [2, 2]
    assert "Did you mean 'Block'?" in failed.output()


def test_the_logged_loss_is_the_mean_over_ranks(job, model_keys):
    done = job(**model_keys(), default_hooks=dict(logger=dict(interval=4))).run(2)
    losses = torch.tensor([done.seen(rank)['losses'] for rank in range(2)])
    logged = [record['loss'] for record in done.records('train')]
    assert logged == pytest.approx(losses.mean(0).view(-1, 4).mean(1).tolist(), abs=1e-5)
    assert not torch.allclose(losses[0], losses[1])


def test_only_rank_0_writes_logs_and_checkpoints(job):
    done = job().run(2, apart=True)
    theirs = [path for path in (done.folder / 'machine1').rglob('*') if path.is_file()]
    assert [path.name for path in theirs] == ['rank1.json']
    assert done.output(1) == ''
    ours = {path.name for path in done.work_dir.rglob('*')}
    assert {'epoch_2.pth', 'metrics.jsonl', 'rank0.json', 'rank1.json'} <= ours


def test_a_rank_that_comes_first_waits_in_silence(job):
    late = job()
    pause = "__import__('time').sleep(2 * (__import__('os').environ['RANK'] == '0'))\n"
    late.config.write_text(late.config.read_text() + pause)
    assert late.run(2).output(1) == ''


@pytest.mark.slow
def test_each_rank_writes_its_own_trace(job):
    ready = dict(type='tb_trace')
    hook = dict(type='ProfilerHook', by_epoch=False, start=3, profile_times=2, on_trace_ready=ready)
    done = job(hooks=[hook]).run(2)
    traces = [
        gzip.decompress(path.read_bytes()) if path.suffix == '.gz' else path.read_bytes()
        for path in done.work_dir.rglob('*.pt.trace.json*')
    ]
    assert sorted(json.loads(trace)['distributedInfo']['rank'] for trace in traces) == [0, 1]


def test_steps_between_logs_make_no_blocking_exchange(job):
    done = job(default_hooks=dict(logger=dict(interval=100))).run(2)
    assert len(set(done.seen()['exchanges'][1:11])) == 1  # the first step sets up


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=pytest.mark.slow)])
def test_a_loss_that_learns_does_so_on_two_ranks_as_on_one(job, fsdp):
    optimizer = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9), accumulative_counts=2)
    optimizer['clip_grad'] = None if fsdp else dict(max_norm=0.3)
    common = dict(loss=dict(type='Tempered'), optim_wrapper=optimizer)
    alone = job(**common, train_dataloader=loader(32)).run(1).seen()
    pair = job(**common, train_dataloader=loader(16), fsdp=fsdp).run(2)
    assert alone['loss_state']['log_scale'] != 0
    for rank, part in itertools.product((0, 1), ('weights', 'loss_state')):
        torch.testing.assert_close(pair.seen(rank)[part], alone[part], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_each_rank_resumes_its_own_state_of_the_loss(job):
    common = dict(delicate=True, loss=dict(type='Tempered', counting=True))
    whole, parts = job(**common).run(2), job(**common).run(2)
    parts.run(2, '--resume', 'iter_10.pth')
    assert parts.seen()['first_iter'] == 10
    assert torch.equal(*(whole.seen(rank)['loss_state']['seen'] for rank in (0, 1)))  # rank 0's
    for rank, part in itertools.product((0, 1), ('weights', 'loss_state')):
        torch.testing.assert_close(parts.seen(rank)[part], whole.seen(rank)[part], rtol=0, atol=0)


@pytest.mark.slow
def test_a_tracker_gets_one_run_with_the_mean_loss_of_all_ranks_across_a_resume(job, monkeypatch):
    pytest.importorskip('wandb')
    for name, value in trackers.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    hook = dict(type='WandbHook', mode='offline', interval=1, wait=90)
    both = job(hooks=[hook], default_hooks=dict(logger=dict(interval=1)))
    records = both.run(2, '--cfg-options', 'train_cfg.max_epochs=1').records('train')
    records += both.run(2, '--resume').records('train')
    sent = trackers.WandbFolder(both.work_dir)
    logged = [(each['iter'], pytest.approx(each['loss'])) for each in records]
    assert len(sent.ids) == 1 and sent.curve('train/loss') == logged and len(logged) == 24


OWN_OPTIMIZER = """
import torch
from ranks_project import Net

torch.manual_seed(0)
model = Net()
optim_wrapper = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)
"""


@pytest.mark.slow
def test_fsdp_trains_with_an_optimizer_that_the_script_built(job):
    ends = []
    for fsdp in (None, True):
        made = job(model=None, optim_wrapper=None, fsdp=fsdp)
        made.config.write_text(made.config.read_text() + OWN_OPTIMIZER)
        ends.append(made.run(2).seen())
    torch.testing.assert_close(ends[1]['weights'], ends[0]['weights'])
    assert ends[1]['sharded'] and ends[1]['losses'][-1] < ends[1]['losses'][0]
