import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

from tests.distributed.conftest import PROJECT

pytestmark = pytest.mark.slow


def loader(workers=0, **spoiled):
    dataset = dict(type='Spoiled', **spoiled)
    return dict(dataset=dataset, batch_size=4, shuffle=False, num_workers=workers)


def facts(job):
    found = json.loads((job.work_dir / 'failure.json').read_text())
    return [found[key] for key in ('cause', 'step', 'rank', 'samples')]


@pytest.mark.parametrize('fsdp', [None, True])
def test_a_nan_gradient_is_traced_to_its_rank_and_its_sample(job, fsdp):
    saving = dict(checkpoint=dict(interval=2, by_epoch=False))
    keys = dict(model=dict(type='Rooted'), fsdp=fsdp, default_hooks=saving)
    failed = job(train_dataloader=loader(zero=[43]), **keys).run(2, check=False)
    assert failed.codes == [1, 1] and facts(failed) == ['nan_backward', 6, 1, [43]], failed.output()


def test_the_first_rank_to_fail_is_on_record_and_the_command_finds_its_sample(job):
    failed = job(train_dataloader=loader(mislabelled=[43])).run(2, check=False)
    assert facts(failed) == ['model', 6, 1, None]
    command = [sys.executable, '-m', 'runner_pkg', 'explain', failed.work_dir]
    environment = {**os.environ, 'PYTHONPATH': str(PROJECT), 'GLOO_SOCKET_IFNAME': 'lo'}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)
    assert 'sample 43' in done.stdout and facts(failed) == ['model', 6, 1, [43]], done.stderr


@pytest.mark.parametrize('workers, fsdp', [(0, None), (1, None), (0, True)])
def test_ranks_skip_together_and_end_as_if_told_also_across_a_kill(job, workers, fsdp):
    data = loader(workers, raises=[10, 71], nan=[27], zero=[52])
    keys = dict(
        delicate=True, model=dict(type='Rooted', noisy=True), train_dataloader=data, fsdp=fsdp
    )
    found = job(skip_bad=6, **keys).run(2)
    options = shlex.split(re.search('going back: (.*)', found.output(0))[1])
    assert options[1:] == ['skip.samples=[(10,2),(71,9)]', 'skip.steps=[4,7,16,19]']
    assert 'bit-exact' not in found.output()
    told = job(**keys).run(2, *options)
    kill = dict(type='Fault', kind='kill', rank=1, step=14)
    killed = job(skip_bad=6, hooks=[dict(kill, marker=str(found.folder / 'killed'))], **keys)
    killed.run(2, check=False).run(2, '--resume')
    for each in (found, killed):
        torch.testing.assert_close(each.seen()['weights'], told.seen()['weights'], rtol=0, atol=0)


def test_the_limit_is_of_all_ranks_together(job):
    failed = job(skip_bad=1, train_dataloader=loader(1, raises=[10, 11])).run(2, check=False)
    assert failed.codes == [1, 1] and 'skip_bad=1' in failed.output(1)


def test_one_rank_may_run_out_of_memory_alone(job):
    data = dict(dataset=dict(type='Points', ignored=True), batch_size=6)
    whole = job(model=dict(type='Rooted'), train_dataloader=data).run(2)
    split = job(
        model=dict(type='Rooted', room=2), train_dataloader=data, micro_batch_size='auto'
    ).run(2)
    assert 'ran out' in split.output(1) and 'ran out' not in split.output(0)
    for rank in range(2):
        torch.testing.assert_close(
            split.seen(rank)['weights'], whole.seen()['weights'], rtol=0, atol=1e-5
        )
