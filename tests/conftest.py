import os

# Tests run side by side, and idle OpenMP threads spin on the cores that the others need.
os.environ['OMP_NUM_THREADS'] = '1'

import pytest
from hypothesis import settings

settings.register_profile('seeded', derandomize=True, deadline=None, database=None)
settings.load_profile('seeded')


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path
