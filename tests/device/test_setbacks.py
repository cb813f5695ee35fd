import pytest
import torch

from runner_pkg.errors import NonFiniteError
from tests import kit
from tests.device.models import deep
from tests.device.tools import counting_syncs, only_sim
from tests.recovery import faulty


def test_a_nan_that_is_read_late_is_traced_to_its_sample(tmp_path):
    with pytest.raises(NonFiniteError):
        kit.train(faulty.config(tmp_path, 'zero', first=faulty.Length))
    found = faulty.failure_in(tmp_path)
    assert [found[key] for key in ('cause', 'step', 'samples')] == ['nan_backward', 4, [13]]
    assert found['where'] == faulty.line_of('takes the root')


def test_skipping_ends_as_a_run_that_was_told(tmp_path):
    keys = dict(randomness=dict(seed=3, deterministic=True))
    found = kit.train(faulty.config(tmp_path / 'a', 'nan', skip_bad=3, **keys))
    told = kit.train(faulty.config(tmp_path / 'b', 'nan', skip=dict(steps=[4, 14, 24]), **keys))
    assert kit.weights(found) == kit.weights(told) and 'bit-exact' not in kit.log_of(found)


@pytest.mark.parametrize('size', [2, 'auto'])
def test_a_healthy_step_never_waits_with_skipping_and_micro_batches_on(tmp_path, size):
    cfg = kit.config(tmp_path, by_epoch=False, default_hooks={}, skip_bad=5, micro_batch_size=size)
    counts = []
    with counting_syncs() as syncs:
        note = kit.At('before_train_iter', None, lambda _: counts.append(len(syncs)))
        kit.train(cfg, note, train_cfg=dict(max_iters=9))
    assert syncs[counts[4] : counts[8]] == []


def oversized(work_dir, **keys):
    data = dict(dataset=dict(type=kit.Points, size=2048), batch_size=1024)
    wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
    cfg = kit.config(work_dir, model=dict(type=deep), train_dataloader=data, optim_wrapper=wrapper)
    return {**cfg, 'train_cfg': dict(max_epochs=1), **keys}


@only_sim
def test_the_setting_that_a_failure_names_fits_and_gives_the_same_update(tmp_path):
    whole = kit.train(oversized(tmp_path / 'whole')).model.cpu().state_dict()
    torch.sim.limit_memory(6 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        kit.train(oversized(tmp_path / 'failed'))
    found = faulty.failure_in(tmp_path / 'failed')
    assert found['cause'] == 'out_of_memory' and found['layer']
    assert 'Held then: activations' in str(found) and 'micro_batch_size=256' in found['details'][-1]
    for size in (256, 'auto'):
        split = kit.train(oversized(tmp_path / str(size), micro_batch_size=size)).model.cpu()
        torch.testing.assert_close(split.state_dict(), whole, rtol=0, atol=1e-5)
