"""Two network namespaces joined by one cable, each with its own agent and its own folder."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest
import torch

pytestmark = pytest.mark.slow
# These exist only inside the namespaces, which have no route to anywhere else.
ADDRESSES = ('10.77.0.1', '10.77.0.2')
TIMEOUT_S = 180


def ip(*words):
    subprocess.run(['ip', *words], check=True, capture_output=True, timeout=30)


@pytest.fixture
def machines():
    if not shutil.which('ip'):
        pytest.skip('needs the ip command')
    names = [f'runner-pkg-{os.getpid()}-{index}' for index in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip('netns', 'add', name)
                stack.callback(ip, 'netns', 'delete', name)
            peer = ('peer', 'name', 'cable', 'netns', names[1])
            ip('-n', names[0], 'link', 'add', 'cable', 'type', 'veth', *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f'cannot make network namespaces: {error.stderr.decode().strip()}')
        for name, address in zip(names, ADDRESSES, strict=True):
            ip('-n', name, 'address', 'add', f'{address}/24', 'dev', 'cable')
            for link in ('lo', 'cable'):
                ip('-n', name, 'link', 'set', link, 'up')
        yield names


def test_a_run_survives_losing_a_machine_and_ends_bit_equal(machines, job, tmp_path):
    frozen = tmp_path / 'frozen'
    hooks = [dict(type='Fault', kind='freeze', rank=1, step=18, marker=str(frozen))]
    jobs = [job(delicate=True, hooks=hooks) for _ in machines]

    def boot(index):
        options = ['--nnodes=2', '--nproc-per-node=1', '--max-restarts=3', '--rdzv-id=job']
        options += ['--rdzv-backend=c10d', f'--rdzv-endpoint={ADDRESSES[0]}:29400']
        options += [f'--local-addr={ADDRESSES[index]}']
        options += [f'--rdzv-conf=is_host={int(index == 0)},keep_alive_interval=2']
        prefix = ['ip', 'netns', 'exec', machines[index]]
        # An agent that shares its store tells its address only once, and a new one never hears it.
        variables = dict(GLOO_SOCKET_IFNAME='cable', TORCH_DISABLE_SHARE_RDZV_TCP_STORE='1')
        return jobs[index].start_agent(options, prefix=prefix, **variables)

    def output():
        return '\n'.join(each.output() for each in jobs)

    agents = [boot(0), boot(1)]
    deadline = time.monotonic() + TIMEOUT_S
    while not frozen.exists():
        assert time.monotonic() < deadline, output()
        assert all(agent.poll() is None for agent in agents), output()
        time.sleep(0.1)
    jobs[1].kill()
    assert not list(jobs[1].work_dir.glob('*.pth'))
    agents[1] = boot(1)
    assert [agent.wait(TIMEOUT_S) for agent in agents] == [0, 0], output()

    whole = job(delicate=True).run(2)
    for rank, machine in enumerate(jobs):
        seen = machine.seen(rank)
        assert seen['first_iter'] in (10, 15)
        torch.testing.assert_close(seen['weights'], whole.seen(rank)['weights'], rtol=0, atol=0)
