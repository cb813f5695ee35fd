"""The simulated device has the faults of a real one, or the other tests would prove nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.device.tools import DEVICE, counting_syncs, only_sim, work


def ones():
    return torch.ones(3, device=DEVICE)


def test_its_tensors_do_not_mix_with_the_hosts():
    with pytest.raises(RuntimeError, match='same device'):
        ones() + torch.ones(3)


@pytest.mark.parametrize(
    'action',
    [
        lambda: ones().sum().item(),
        lambda: ones().cpu(),
        lambda: ones().nonzero(),
        lambda: torch.ones(3).to(DEVICE),
    ],
)
def test_each_kind_of_wait_is_counted(action):
    with counting_syncs() as syncs:
        action()
    assert len(syncs) == 1


def test_a_moved_model_keeps_its_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert len(list(model.to(DEVICE).parameters())) == 3


@only_sim
def test_a_copy_that_does_not_block_holds_rubbish_until_it_is_waited_for():
    work(0.01)
    copy = ones().to('cpu', non_blocking=True)
    assert copy.isnan().all()
    torch.sim.synchronize()
    assert copy.tolist() == [1, 1, 1]


@only_sim
def test_it_has_its_own_generator():
    host, own = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.rand(3, device='sim')
    torch.sim.set_rng_state(own)
    assert first.equal(torch.rand(3, device='sim')) and host.equal(torch.get_rng_state())


@only_sim
def test_its_memory_is_limited_and_comes_back():
    torch.sim.limit_memory(6000)
    held = torch.empty(1000, device='sim')
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()
    del held
    assert len(torch.empty(1000, device='sim')) == 1000


@only_sim
def test_an_error_sticks():
    torch.sim.trip()
    for action in (ones, torch.sim.synchronize, torch.sim.Event().record):
        with pytest.raises(RuntimeError, match='device-side assert'):
            action()


@only_sim
def test_it_has_two_devices_and_each_thread_begins_on_the_first():
    with torch.sim.device(1), ThreadPoolExecutor() as pool:
        assert (ones().device.index, pool.submit(ones).result().device.index) == (1, 0)
    with pytest.raises(RuntimeError, match='same device'):
        ones() + ones().to('sim:1')


@only_sim
def test_a_stream_must_wait_for_the_one_that_writes(fake_clock):
    with torch.sim.stream(side := torch.sim.Stream()):
        work(1)
        late = ones()
    with pytest.raises(RuntimeError, match='yet to write'):
        late + 1
    torch.sim.current_stream().wait_stream(side)
    assert (late + 1).tolist() == [2, 2, 2]


@only_sim
@pytest.mark.parametrize('action', [lambda: torch.sim.Event().query(), torch.ones(1).pin_memory])
def test_another_thread_can_break_a_capture(action):
    with pytest.raises(RuntimeError, match='capture was broken'), torch.sim.capture():
        ThreadPoolExecutor().submit(action).result()


@only_sim
def test_freed_memory_stays_reserved_until_the_cache_is_emptied():
    before = torch.sim.memory_reserved()
    for _ in range(3):
        torch.empty(1000, device='sim')
    assert torch.sim.memory_reserved() == before + 4000 == torch.sim.memory_allocated() + 4000
    torch.sim.empty_cache()
    assert torch.sim.memory_reserved() == before


@only_sim
def test_freeing_pinned_memory_after_a_fault_aborts():
    copy = ones().to('cpu', non_blocking=True)
    torch.sim.trip()
    del copy
    assert torch.sim.aborts.pop() == 'MainThread'
