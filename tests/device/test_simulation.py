"""The simulated device has the faults of a real one, or the other tests would prove nothing."""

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
