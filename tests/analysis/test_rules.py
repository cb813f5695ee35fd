import random
from dataclasses import replace
from pathlib import Path

import pytest

from runner_pkg.analysis import trends
from runner_pkg.analysis.advice import work_at
from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.timeline import (
    BatchCosts,
    Frame,
    HookFacts,
    ProbeResults,
    RankTimeline,
    RunSetup,
    Sample,
    Site,
    Stack,
    Usage,
)
from tests import kit

HEALTHY = {
    'forward': 40,
    'backward': 50,
    'optimizer': 5,
    'data_wait': 2,
    'validation': 8,
    'checkpoint': 1,
}


BLUR = Site([Frame('Blur.transform', 'blur.py', 31, 'return blur(image)', own=True)], '', [])
REST = Site([], 'torch.default_collate', ['torch.utils'])


def loading_stacks(seconds):
    """As the sampler saves them, with nine tenths in `BLUR`."""
    return [
        Stack('data_wait', BLUR, 0.9 * seconds, samples=900),
        Stack('data_wait', REST, 0.1 * seconds, samples=100),
    ]


def rank(number=0, *, seconds=None, facts=None, batch=(0.002, 0.0), **fields):
    """1,000 steps in ten epochs. `batch` is the computing and the waiting in making one."""
    lines = {**HEALTHY, **(seconds or {})}
    cpu_s, blocked_s = batch
    saving = HookFacts('default_hooks.checkpoint', interval=1, by_epoch=True)
    usual = RunSetup(
        cores=8,
        threads=4,
        loader_in_config=True,
        dataset='Data',
        max_iters=1000,
        max_epochs=10,
        val_interval=1,
        hooks={'CheckpointHook': saving},
    )
    set_up = replace(usual, **(facts or {}))
    data = BatchCosts(batches=100, cpu_s=100 * cpu_s, wall_s=100 * (cpu_s + blocked_s))
    inside = ProbeResults()
    if set_up.workers:  # they sample the batches that they time
        data = replace(data, stacks=loading_stacks(data.wall_s))
    else:
        inside = ProbeResults(stacks=loading_stacks(lines['data_wait']))
    wall_s = sum(lines.values())
    timeline = RankTimeline(
        rank=number,
        state='finished',
        host='node',
        steps=1001,
        totals=lines,
        train=lines,
        steady=lines,
        garbage_by_line={'forward': 1},
        longest_collection_s=1,
        usage=Usage(wall_s, process_cpu_s=wall_s, thread_cpu_s=wall_s),
        validations=10,
        saves=10,
        passes=10,
        first_steps_s=0.0,
        facts=set_up,
        data=data,
        inside=inside,
        series=[],
    )
    return replace(timeline, **fields)


def findings(*ranks):
    result = diagnose(Run(Path(), list(ranks)))
    assert not result.failed_rules
    return result.findings


def test_a_released_timeline_which_has_no_stacks_still_names_the_slow_function():
    released = Run.at(kit.ROOT / 'tests/fixtures/format_1').ranks[0].data
    assert released.places and not released.stacks
    lines = {'data_wait': 3, 'forward': 1}
    found = findings(
        rank(totals=lines, train=lines, steady=lines, data=released, inside=ProbeResults())
    )
    assert found[0].where == 'Points.__getitem__ (kit.py:33)'


def test_a_healthy_run_has_no_finding():
    assert findings(rank()) == []
    assert (
        findings(rank(seconds={'waiting_for_ranks': 5}), rank(1, seconds={'waiting_for_ranks': 4}))
        == []
    )


def test_a_writer_that_takes_the_models_cores_counts_as_checkpoint_time():
    usage = Usage(wall_s=106, thread_cpu_s=90, process_cpu_s=200, queued_s=4)
    gains = [
        findings(rank(seconds={'checkpoint': 30}, usage=usage, writer_cpu_s=cpu_s))[0].speedup
        for cpu_s in (0, 20)
    ]
    assert gains[1] > 1.05 * gains[0]


def test_the_slow_step_after_each_start_of_workers_counts_as_start_up():
    restarting = dict(seconds={'loader_start': 20}, facts={'workers': 2})
    usual, slow = (findings(rank(first_steps_s=s, **restarting))[0] for s in (0.5, 10))
    assert slow.cause == 'loader_startup' and slow.share - usual.share > 0.07


def test_a_longer_interval_is_not_credited_with_saves_of_the_best_model():
    alone, with_best = (findings(rank(seconds={'checkpoint': 30}, saves=n))[0] for n in (10, 20))
    assert alone.share == with_best.share
    assert 1 - 1 / with_best.speedup <= alone.share / 2 < 1 - 1 / alone.speedup


def test_workers_that_fill_the_cores_get_no_company_on_a_busy_machine():
    facts = {'cores': 2, 'threads': 1, 'workers': 2, 'persistent': True}
    (finding,) = findings(rank(seconds={'data_wait': 600}, batch=(0.6, 0), facts=facts))
    assert not finding.cfg_options and 'No core is free' in finding.fix


CROWDED = Usage(wall_s=106, thread_cpu_s=30, process_cpu_s=200, queued_s=60)
PLANTED = [
    (
        'loader_startup',
        'train_dataloader',
        'train_dataloader.persistent_workers',
        [rank(seconds={'loader_start': 30}, facts={'workers': 2})],
    ),
    ('hook', 'Slow', None, [rank(seconds={'hook:Slow': 30})]),
    ('validation', 'val_dataloader', 'train_cfg.val_interval', [rank(seconds={'validation': 60})]),
    (
        'checkpoint',
        'CheckpointHook',
        'default_hooks.checkpoint.interval',
        [rank(seconds={'checkpoint': 30})],
    ),
    (
        'garbage_collection',
        'forward',
        'env_cfg.gc_freeze',
        [rank(seconds={'garbage_collection': 30})],
    ),
    (
        'thread_contention',
        '16 threads',
        'env_cfg.num_threads',
        [rank(facts={'threads': 16, 'cores': 2}, usage=CROWDED)],
    ),
    (
        'straggler',
        'rank 1: hook Slow',
        None,
        [
            rank(seconds={'waiting_for_ranks': 42}),
            rank(1, seconds={'hook:Slow': 40, 'waiting_for_ranks': 2}),
        ],
    ),
    (
        'communication',
        'gradient',
        'optim_wrapper.accumulative_counts',
        [rank(n, seconds={'waiting_for_ranks': 60}) for n in (0, 1)],
    ),
]


@pytest.mark.parametrize('cause, where, option, ranks', PLANTED, ids=[case[0] for case in PLANTED])
def test_a_planted_cause_is_the_only_finding(cause, where, option, ranks):
    (finding,) = findings(*ranks)
    assert (finding.cause, next(iter(finding.cfg_options), None)) == (cause, option)
    assert finding.where.startswith(where)
    assert finding.speedup_range[0] <= finding.speedup <= finding.speedup_range[1]


def test_slow_loading_gets_workers_and_its_line_and_nothing_else():
    by_workers, by_line = findings(rank(seconds={'data_wait': 200}, batch=(0.2, 0)))
    assert by_workers.cfg_options['train_dataloader.num_workers'] == 3
    assert (by_line.code, by_line.cfg_options) == ('return blur(image)', {})
    for finding in (by_workers, by_line):
        assert (finding.cause, finding.where) == ('data_loading', 'Blur.transform (blur.py:31)')
        assert finding.speedup_range[0] <= finding.speedup <= finding.speedup_range[1]


def test_workers_are_offered_for_waiting_but_not_for_computing_when_no_core_is_free():
    busy = dict(seconds={'data_wait': 106}, facts={'cores': 1, 'threads': 1})
    (computing,) = findings(rank(batch=(0.106, 0), **busy))
    assert not computing.cfg_options and 'No core is free' in computing.fix
    saving_s = 0.9 * 0.9 * 106  # a tenth of a mended line is taken to stay
    assert computing.speedup == pytest.approx(210 / (210 - saving_s))
    waiting = findings(rank(batch=(0.001, 0.105), **busy))
    assert [each.cfg_options.get('train_dataloader.num_workers') for each in waiting] == [1, None]


def test_workers_that_cost_more_than_they_save_are_named():
    (finding,) = findings(rank(seconds={'data_wait': 60}, facts={'workers': 2, 'persistent': True}))
    assert finding.cfg_options == {'train_dataloader.num_workers': 0}


def test_findings_are_sorted_and_small_ones_left_out():
    found = findings(rank(seconds={'hook:A': 20, 'hook:B': 40, 'hook:C': 4}))
    assert [finding.where for finding in found] == ['B', 'A']


def test_host_time_alone_gives_no_verdict_on_an_accelerator():
    result = diagnose(Run(Path(), [rank(seconds={'hook:Slow': 300}, device='mps')]))
    assert not result.findings and 'mps device' in result.not_measured[0]


def series(step_s, memory_mb):
    noise, rows, total = random.Random(0), [], 0.0
    for step in range(0, 1000, 10):
        total += 10 * step_s(step) * noise.uniform(0.9, 1.1)
        rows.append(Sample(step, step, total, 0, memory_mb(step), 0))
    return rows


def test_a_slowdown_and_a_leak_are_dated():
    slower, leak = trends.find(
        series(lambda n: 1 + max(0, n - 400) / 300, lambda n: 500 + max(0, n - 600))
    )
    assert (slower.kind, leak.kind) == ('step_time', 'memory')
    assert abs(slower.since_step - 400) <= 40 and abs(leak.since_step - 600) <= 10


def test_a_stall_and_a_cache_that_levels_off_are_no_trends():
    assert trends.find(series(lambda n: 30 if n == 950 else 1, lambda n: 500 + min(n, 200))) == []


@pytest.mark.parametrize('queued_s', [0, 53])
def test_a_machine_that_other_programs_crowd_is_mentioned(queued_s):
    usage = Usage(wall_s=106, thread_cpu_s=106 - queued_s, process_cpu_s=106, queued_s=queued_s)
    text = '\n'.join(diagnose(Run(Path(), [rank(usage=usage)])).lines())
    assert ('waited for a free core for 50%' in text) == bool(queued_s)


@pytest.mark.parametrize(
    'code, call, words',
    [
        ('rows = {k: v.copy() for k, v in store.items()}', 'v.copy', 'Use a view'),
        ('batch = next(iter(loader))', 'multiprocessing.BaseProcess.join', 'iterator once'),
        ('blob = gzip.compress(raw)', 'gzip.compress', 'uncompressed, use'),
        ('out.writerows(rows)', 'csv.DictWriter.writerows', 'Append only'),
        ('at = np.random.choice(n, 8, replace=False)', 'np.random.choice', 'randint'),
        ('rest = [n for n in names if n not in taken]', '', 'a set'),
        ('ids = [words.index(w) for w in text]', 'words.index', 'a dict'),
        ('for name in names:', '', None),
        ('centred = rows - mean[None]', 'sub', None),
    ],
)
def test_the_advice_fits_the_line(code, call, words):
    work = work_at(Site([Frame('f', 'a.py', 1, code, True)], call, []), in_loader=False)
    assert words in work.fix if words else work is None


def test_no_workers_are_offered_beyond_the_cores_or_for_a_loader_that_takes_none():
    waits = dict(seconds={'data_wait': 2000}, batch=(0.001, 2.0))
    offered = [f.cfg_options.get('train_dataloader.num_workers') for f in findings(rank(**waits))]
    assert set(offered) == {8, None}
    (finding,) = findings(rank(facts={'takes_workers': False}, **waits))
    assert 'worker' not in finding.fix


@pytest.mark.parametrize(('epochs', 'interval'), [(3, None), (4, 2), (10, 5)])
def test_a_longer_interval_leaves_two_validations(epochs, interval):
    timeline = rank(seconds={'validation': 200}, facts={'max_epochs': epochs}, validations=epochs)
    (finding,) = findings(timeline)
    assert finding.cfg_options.get('train_cfg.val_interval') == interval
    assert ('Validate every' in finding.fix) == bool(interval)


def test_no_hook_is_said_to_be_removed():
    (finding,) = findings(rank(seconds={'hook:Average': 30}))
    assert 'remove' not in finding.fix.lower() and 'less often' in finding.fix


@pytest.mark.parametrize('has_file', [True, False])
def test_flags_are_only_for_a_run_with_a_config_file(has_file):
    (finding,) = findings(rank(seconds={'validation': 60}, facts={'has_config_file': has_file}))
    text = '\n'.join(finding.lines())
    assert 'train_cfg.val_interval=' in text and ('--cfg-options' in text) == has_file
