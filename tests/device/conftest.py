"""These tests run on the device that RUNNER_PKG_TEST_DEVICE names, and not on the CPU."""

import pytest
import torch

from tests.device.tools import DEVICE

collect_ignore_glob = ['test_*.py'] if DEVICE == 'cpu' else []


@pytest.fixture(autouse=True)
def fresh_device():
    yield
    torch.use_deterministic_algorithms(False)
    if DEVICE == 'sim':
        aborts = list(torch.sim.aborts)
        torch.sim.reset()
        assert not aborts, 'Pinned memory was freed after a fault, which aborts a process on CUDA.'


@pytest.fixture
def device_time(request):
    """The simulated device runs by the fake clock. A GPU has only the real one."""
    if DEVICE == 'sim':
        request.getfixturevalue('costed_operators')
