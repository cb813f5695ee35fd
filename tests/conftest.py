import os
import sys
from contextlib import suppress
from types import SimpleNamespace

# Tests run side by side, and idle OpenMP threads spin on the cores that the others need.
os.environ['OMP_NUM_THREADS'] = '1'
# cpu, sim or cuda: where a Runner whose config names no device trains.
DEVICE = os.environ.setdefault('RUNNER_PKG_TEST_DEVICE', 'cpu')
if DEVICE != 'cuda':  # for the processes that tests start, too
    os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['ASCEND_RT_VISIBLE_DEVICES'] = ''
else:
    os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'  # cuBLAS reads it once, in the first test

import mmengine.device.utils  # noqa: E402
import pytest  # noqa: E402

from tests import clock  # noqa: E402

if DEVICE == 'sim':
    import tests.device.sim  # noqa: F401
mmengine.device.utils.DEVICE = DEVICE

with suppress(ImportError):  # the device tests do without it
    from hypothesis import settings

    settings.register_profile('seeded', derandomize=True, deadline=None, database=None)
    settings.load_profile('seeded')


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def no_pause_in_mmengines_loop(monkeypatch):
    """It sleeps for 2 s each time that its loader ends."""
    if loops := sys.modules.get('mmengine.runner.loops'):
        monkeypatch.setattr(loops, 'time', SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def fake_clock():
    """Time passes only in `clock.sleep` and `clock.compute`."""
    with clock.faked():
        yield


@pytest.fixture
def costed_operators(fake_clock):
    """On the fake clock, torch's operators take time too."""
    with clock.costed_operators():
        yield
