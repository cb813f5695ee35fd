import signal

import pytest
import torch

slow = pytest.mark.slow
LONG = dict(by_epoch=False, max_iters=100_000)


def fault(kind, step, rank=1, **options):
    return [dict(type='Fault', kind=kind, rank=rank, step=step, **options)]


@slow
@pytest.mark.parametrize(('rank', 'fsdp'), [(1, None), (0, True)])
def test_torchrun_restarts_after_a_kill_and_ends_bit_equal(job, tmp_path, rank, fsdp):
    whole = job(delicate=True, fsdp=fsdp).run(2)
    hooks = fault('kill', 18, rank, marker=str(tmp_path / 'killed'))
    restarted = job(delicate=True, fsdp=fsdp, hooks=hooks).torchrun(restarts=1)
    assert restarted.seen()['first_iter'] in (10, 15)  # the kill may cut a background write short
    torch.testing.assert_close(restarted.seen()['weights'], whole.seen()['weights'], rtol=0, atol=0)


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=slow)])
def test_sigterm_on_one_rank_stops_all_at_one_step_with_a_checkpoint(job, fsdp):
    settings = dict(delicate=True, fsdp=fsdp, param_scheduler=None, default_hooks=None)
    stopped = job(**settings, train_cfg=LONG, hooks=fault('terminate', 7)).run(2, check=False)
    assert stopped.codes == [128 + signal.SIGTERM] * 2, stopped.output()
    step = stopped.seen(0)['last_iter']
    assert 7 <= step == stopped.seen(1)['last_iter'] < 1000
    settings['train_cfg'] = dict(by_epoch=False, max_iters=step // 3 * 3 + 6)
    resumed = job(**settings).run(2, '--resume', stopped.work_dir / f'iter_{step}.pth')
    whole = job(**settings).run(2)
    torch.testing.assert_close(resumed.seen()['weights'], whole.seen()['weights'], rtol=0, atol=0)


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=slow)])
def test_a_nan_on_one_rank_stops_all_at_one_step(job, fsdp):
    failed = job(train_cfg=LONG, hooks=fault('nan', 7), fsdp=fsdp).run(2, check=False)
    assert failed.codes == [1, 1], failed.output()
    assert failed.seen(0)['last_iter'] == failed.seen(1)['last_iter'] < 1000
    for rank in range(2):
        assert 'On rank 1: The loss became NaN or infinite at step 7' in failed.output(rank)
    assert not list(failed.work_dir.glob('*.pth'))


def test_an_exception_on_one_rank_ends_all_and_is_in_that_ranks_file(job):
    failed = job(train_cfg=LONG, hooks=fault('throw', 7)).run(2, check=False)
    assert all(failed.codes)
    errors = (failed.run_dir / 'errors_rank1.log').read_text()
    assert 'Failed on rank 1 in hook: Fault.before_train_iter' in errors
    assert 'in throw' in errors
    assert 'ZeroDivisionError: planted fault' in errors


@slow
def test_torchrun_shows_the_traceback_of_the_rank_that_failed(job):
    failed = job(train_cfg=LONG, hooks=fault('throw', 7)).torchrun(check=False)
    assert failed.codes == [1]
    assert 'ZeroDivisionError: planted fault' in failed.output()
    assert 'Failed on rank 1' in failed.output()


@slow
@pytest.mark.parametrize(
    ('ranks', 'behind', 'settings'),
    [
        (2, 1, dict(delicate=True)),  # the other rank runs on to the end of the accumulation
        (3, 0, {}),
        (2, 1, dict(fsdp=True)),  # the other rank waits inside forward
    ],
)
def test_the_watchdog_names_the_rank_that_is_behind(job, ranks, behind, settings):
    done = job(watchdog=2, hooks=fault('stall', 7, behind), **settings).run(ranks)
    assert f'Behind: rank {behind}, at step 7, in hook: Fault.before_train_iter' in done.output(0)
    assert 'in stall' in done.output(behind)
    assert done.seen()['last_iter'] == 2 * 96 // (4 * ranks)


@slow
@pytest.mark.parametrize('failing', [0, 1])
def test_a_rank_that_waits_for_a_failed_one_ends_as_a_failure_and_no_hang(job, failing):
    hooks = [*fault('throw', 7, failing), *fault('freeze', 7, 1 - failing)]  # as NCCL would wait
    failed = job(train_cfg=LONG, hooks=hooks, watchdog=dict(exit=True)).run(2, check=False)
    assert failed.codes == [1, 1] and f'Rank {failing} has failed' in failed.output(1 - failing)
