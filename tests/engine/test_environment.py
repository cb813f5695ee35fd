import platform
import subprocess
import sys

import pytest

from tests import kit

SCRIPT = """
import resource, sys, torch
from runner_pkg.engine.environment import keeping_freed_memory

with keeping_freed_memory(dict(keep_freed_memory=sys.argv[1] == 'on'), torch.device('cpu')):
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step = [bytearray(1 << 20) for _ in range(200)]
        del step
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='it is a setting of glibc')
def test_a_step_takes_no_page_faults_for_memory_that_the_last_one_freed():
    on, off = (
        int(subprocess.check_output([sys.executable, '-c', SCRIPT, word], cwd=kit.ROOT))
        for word in ('on', 'off')
    )
    assert on * 10 < off
