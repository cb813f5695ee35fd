import gzip
import json
import os
import pstats
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from runner_pkg import Runner
from runner_pkg.cli import main
from runner_pkg.errors import RunError
from runner_pkg.hooks import CProfileHook, ProfilerHook, profiler_hook
from runner_pkg.profiling.trace_file import polish
from runner_pkg.testing import RunnerTestCase
from tests import kit
from tests.traces import assert_nests


def read(path):
    data = Path(path).read_bytes()
    return json.loads(gzip.decompress(data) if data[:2] == b'\x1f\x8b' else data)


def names(path):
    return [event['name'] for event in read(path)['traceEvents'] if event['ph'] == 'X']


def steps_in(path):
    return sorted(int(name[13:]) for name in names(path) if name.startswith('ProfilerStep#'))


def profile(tmp_path, by_epoch_run=True, **arguments):
    hook = ProfilerHook(**arguments)
    return kit.train(kit.config(tmp_path, by_epoch=by_epoch_run), hook), hook


SCHEDULE = dict(wait=1, warmup=1, active=2)


@pytest.mark.parametrize(
    'arguments, windows',
    [
        (dict(), [range(5)]),
        (dict(start=1), [range(5, 10)]),
        (dict(start=1, every=1), [range(5, 10), range(10, 15)]),
        (dict(by_epoch=False), [[0]]),
        (dict(by_epoch=False, start=3, profile_times=4), [range(3, 7)]),
        (dict(by_epoch=False, start=5, profile_times=10), [range(5, 15)]),
        (dict(by_epoch=False, profile_times=2, every=4, max_traces=2), [[8, 9], [12, 13]]),
        (dict(by_epoch=False, schedule=dict(SCHEDULE, repeat=2)), [[2, 3], [6, 7]]),
        (dict(schedule=dict(SCHEDULE, repeat=1, skip_first=2)), [[4, 5]]),
        (dict(by_epoch=False, schedule=SCHEDULE, max_steps=3), [[2, 3], [6]]),
        (dict(by_epoch=False, profile_times=3, every=8, max_steps=2), [[0, 1], [8, 9]]),
        (dict(max_steps=2), [[0, 1]]),
        (dict(phase='val', start=1), [[2, 3]]),
    ],
)
def test_each_trace_holds_exactly_the_steps_asked_for(tmp_path, arguments, windows):
    runner, hook = profile(tmp_path, **arguments)
    assert [steps_in(path) for path in hook.saved] == [list(window) for window in windows]
    assert len(list(tmp_path.rglob('*.pt.trace.json.gz'))) == len(windows)
    # Two linear layers a step: no validation or other step has slipped in.
    assert [names(path).count('aten::linear') for path in hook.saved] == [
        2 * len(w) for w in windows
    ]
    for path in hook.saved:
        assert_nests(read(path)['traceEvents'])
    assert ('at its cap max_steps' in kit.log_of(runner)) == ('max_steps' in arguments)
    assert 'Self CPU time total' in kit.log_of(runner)


def test_profiling_changes_no_weight_and_stays_out_of_the_verdict(tmp_path):
    runner, _ = profile(
        tmp_path / 'a', with_modules=True, profile_memory=True, with_stack=True, record_shapes=True
    )
    assert kit.weights(runner) == kit.weights(kit.train(kit.config(tmp_path / 'b')))
    diagnosis = json.loads((tmp_path / 'a/diagnosis.json').read_text())
    assert (diagnosis['steps'], diagnosis['profiled_steps']) == (10, 5)
    assert 'peak' in kit.log_of(runner).lower()


def test_a_window_counts_from_the_resume_and_one_that_never_ran_is_reported(tmp_path):
    cfg = kit.config(tmp_path)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(11))
    near, far = (ProfilerHook(by_epoch=False, start=start, profile_times=2) for start in (1, 9))
    runner = kit.train(cfg, near, far, resume=True)
    assert steps_in(near.saved[0]) == [11, 12] and 'start=9) never ran' in kit.log_of(runner)


def test_phases_hooks_and_layers_are_named_ranges_in_strict_json(tmp_path):
    def quoted(runner):
        with torch.profiler.record_function('say "hi"'):
            pass

    hook = ProfilerHook(
        with_modules=True,
        on_trace_ready=dict(type='tb_trace'),
        json_trace_path=tmp_path / 'a"b/t.json',
    )
    runner = kit.train(kit.config(tmp_path), hook, kit.At('after_train_iter', 1, quoted))
    (path,) = Path(runner.log_dir, 'tf_tracing_logs').glob('rank0.*.pt.trace.json')
    wanted = {
        'data_wait',
        'forward',
        'backward',
        'optimizer',
        'hook: At.after_train_iter',
        'module: 4',
    }
    assert {'say "hi"', "say 'hi'"} & set(names(path))  # torch 2.15 changes the quotes itself
    assert wanted <= set(names(path)) and read(path)['distributedInfo']['rank'] == 0
    assert read(tmp_path / 'a"b/t.json') == read(path) and not runner.timeline.listeners


def test_a_repair_leaves_the_fields_after_a_name_alone(tmp_path):
    """The layout of torch 2.10."""
    (tmp_path / 't.json').write_text(
        '{"traceEvents": [{\n "ph": "X", "cat": "cpu_op", "name": "a"b", "pid": 1\n},'
        '{\n "name": "End", "ph": "i", "s": "g",\n "pid": 1}]}'
    )
    events = json.loads(polish(tmp_path / 't.json', None).to_bytes())['traceEvents']
    assert [(each['name'], each['ph']) for each in events] == [('a"b', 'X'), ('End', 'i')]


def test_a_window_across_a_validation_prints_nothing_about_gpus(tmp_path, capfd):
    kit.train(kit.config(tmp_path), ProfilerHook(by_epoch=False, profile_times=8))
    assert 'GPU' not in capfd.readouterr().err


@pytest.mark.parametrize(
    'ender, error',
    [
        (kit.crash_at(3), kit.Crash),
        (kit.signal_at('after_train_iter', 2, signal.SIGTERM), SystemExit),
    ],
)
def test_a_crash_or_a_signal_exports_what_was_recorded(tmp_path, ender, error):
    hook = ProfilerHook()
    with pytest.raises(error):
        kit.train(kit.config(tmp_path), hook, ender)
    assert steps_in(hook.saved[0]) == [0, 1, 2] and not torch.autograd._profiler_enabled()


def test_a_failed_export_is_logged_and_training_goes_on(tmp_path):
    runner, _ = profile(tmp_path, on_trace_ready=lambda profiler: 1 / 0)
    assert runner.iter == 15 and 'could not export: ZeroDivisionError' in kit.log_of(runner)


def test_a_function_gets_a_torch_profiler(tmp_path):
    counts = {}
    profile(
        tmp_path, on_trace_ready=lambda p: counts.update({e.key: e.count for e in p.key_averages()})
    )
    assert counts['ProfilerStep*'] == 5


def test_a_wrong_schedule_says_the_least_value():
    with pytest.raises(ValueError, match='schedule.active must be a whole number from 1 up'):
        ProfilerHook(schedule=dict(SCHEDULE, active=0))


def test_a_second_profiler_gets_an_error(tmp_path):
    with pytest.raises(RunError, match='already running'):
        kit.train(kit.config(tmp_path), ProfilerHook(), ProfilerHook())
    for schedule in (None, torch.profiler.schedule(wait=0, warmup=9, active=1)):
        with (
            torch.profiler.profile(schedule=schedule),
            pytest.raises(RunError, match='already running'),
        ):
            kit.train(kit.config(tmp_path), ProfilerHook())
    inner = kit.At('before_train_iter', 1, lambda _: torch.profiler.profile().start())
    with pytest.raises(RunError, match='cannot start while'):
        kit.train(kit.config(tmp_path), ProfilerHook(), inner)


def test_validation_alone_can_be_profiled(tmp_path):
    runner = Runner.from_cfg(kit.config(tmp_path))
    hook, unused = (
        runner.register_hook(ProfilerHook(phase='val')),
        runner.register_hook(ProfilerHook()),
    )
    runner.val()
    assert steps_in(hook.saved[0]) == [0, 1] and not unused.saved


@pytest.mark.parametrize(
    'arguments, message',
    [
        (
            dict(on_trace_ready=dict(type='log_trace', sort_by='cpu_total')),
            "Did you mean 'cpu_time_total'",
        ),
        (dict(on_trace_ready=dict(type='tb_trace', dir_name='/dev/null/x')), 'cannot write'),
        (dict(json_trace_path='/dev/null/x.json'), 'cannot write'),
        (dict(by_epoch=False, start=14, profile_times=2), 'past max_iters=15'),
        (dict(schedule=dict(wait=20, warmup=1, active=1)), 'past max_iters=15'),
        (dict(start=3), 'past max_epochs=3'),
    ],
)
def test_bad_arguments_fail_before_the_first_step(tmp_path, arguments, message):
    calls = kit.Calls()
    with pytest.raises(ValueError, match=message):
        kit.train(
            kit.config(tmp_path, custom_hooks=[dict(type='ProfilerHook', **arguments)]), calls
        )
    assert not calls.at('before_train_iter')


def test_a_running_job_profiles_when_asked(tmp_path):
    def ask(runner):
        assert main(['profile', str(tmp_path), '--steps', '3']) == 0
        runner.timeline.tick_at = 0

    kit.train(kit.config(tmp_path), kit.At('after_train_iter', 6, ask))
    assert [steps_in(path) for path in tmp_path.rglob('*.pt.trace.json.gz')] == [[7, 8, 9]]
    assert main(['profile', str(tmp_path)]) == 2


def test_cprofile_covers_its_window_and_not_validation(tmp_path):
    hook = CProfileHook(start=3, profile_times=4)
    runner = kit.train(kit.config(tmp_path), hook)
    stats = pstats.Stats(str(hook.path)).stats
    assert [
        row[0]
        for (file, _, name), row in stats.items()
        if 'kit.py' in file and name == '__getitem__'
    ] == [16]
    assert 'tottime' in kit.log_of(runner)


@pytest.mark.slow
def test_tensorboard_books_the_loaders_time_to_the_loader(tmp_path):
    cfg = kit.config(tmp_path)
    cfg['train_dataloader']['dataset']['sleep_s'] = 0.03
    logs = tmp_path / 'traces'
    kit.train(cfg, ProfilerHook(on_trace_ready=dict(type='tb_trace', dir_name=str(logs / 'run'))))
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [
        sys.executable,
        '-m',
        'tensorboard.main',
        '--logdir',
        logs,
        '--host',
        '127.0.0.1',
        '--port',
        port,
        '--load_fast=false',
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **query):
        url = f'http://127.0.0.1:{port}/data/plugin/pytorch_profiler/{route}?{urllib.parse.urlencode(query)}'
        return json.loads(opener.open(url, timeout=10).read())

    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            for _ in range(180):
                try:
                    if get('runs')['runs']:
                        break
                except OSError:
                    pass
                time.sleep(0.5)
            (span,) = get('spans', run='run', worker='rank0') or ['default']
            parts = get('overview', run='run', worker='rank0', span=span)['performance'][0][
                'children'
            ]
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # the plugin starts processes of its own
    # The profiler has its own clock. Load can only add to the four sleeps of a step.
    assert next(part['value'] for part in parts if part['name'] == 'DataLoader') >= 4 * 30_000


class TestWhatMmenginesUsersRelyOn(RunnerTestCase):
    def mock(self, **attributes):
        return MagicMock(log_dir=self.temp_dir.name, **attributes)

    def test_constructor(self):
        assert profiler_hook.check_kineto()
        for bad in (
            dict(profile_times=0),
            dict(by_epoch=True, profile_times=2),
            dict(on_trace_ready=0),
        ):
            self.assertRaises(ValueError, ProfilerHook, **bad)
        self.assertRaises(TypeError, ProfilerHook, schedule={})

    def test_the_trace_config_is_read_and_left_alone(self):
        hook = ProfilerHook()
        for cfg in (
            None,
            print,
            dict(type='log_trace', row_limit=3),
            dict(type='tb_trace', dir_name='tb'),
        ):
            hook.on_trace_ready, before = cfg, repr(cfg)
            assert (
                callable(hook._parse_trace_config(self.mock()))
                and repr(hook.on_trace_ready) == before
            )
        hook.on_trace_ready = dict(type='unknown')
        self.assertRaises(ValueError, hook._parse_trace_config, self.mock())

    def test_it_is_entered_by_before_run_and_exports_at_once(self):
        path = Path(self.temp_dir.name, 'demo.json')
        hook, runner = ProfilerHook(json_trace_path=str(path)), self.mock(max_epochs=1000)
        hook.before_run(runner)
        assert torch.autograd._profiler_enabled()
        hook._export_chrome_trace(runner)
        hook.profiler.__exit__(None, None, None)
        assert 'traceEvents' in read(path)
        self.assertRaises(
            ValueError,
            ProfilerHook(by_epoch=False, profile_times=11).before_run,
            self.mock(max_iters=10),
        )

    def test_a_mock_profiler_is_stepped_and_closed(self):
        hook, runner = ProfilerHook(), self.mock(max_epochs=1000, epoch=0)
        hook.before_run(runner)
        hook.profiler.__exit__(None, None, None)
        hook.profiler = MagicMock()
        hook.after_train_epoch(runner)
        hook.profiler.__exit__.assert_called_once()
        for arguments, calls in (
            (dict(profile_times=10), 1),
            (dict(schedule=dict(wait=1, warmup=1, active=3, repeat=1)), 0),
        ):
            hook = ProfilerHook(by_epoch=False, **arguments)
            hook.profiler = MagicMock()
            hook.after_train_iter(self.mock(iter=9), 1, 1, 1)
            assert hook.profiler.step.call_count == hook.profiler.__exit__.call_count == calls

    def test_it_runs_on_both_runners(self):
        for stock in (False, True):
            path = Path(self.temp_dir.name, f'{stock}.json')
            for arguments in (dict(activity_with_cpu=False), dict(json_trace_path=str(path))):
                self.epoch_based_cfg['custom_hooks'] = [
                    dict(type='runner_pkg.ProfilerHook', **arguments)
                ]
                runner = self.build_runner(self.epoch_based_cfg, stock)
                runner.train()
                assert runner.iter == 8
            assert steps_in(path) == [0, 1, 2, 3]


def test_a_handler_sees_the_step_numbers_that_torchs_own_profiler_gives(tmp_path):
    ours, torchs, cycles = [], [], dict(SCHEDULE, repeat=3)
    profile(
        tmp_path,
        False,
        by_epoch=False,
        schedule=cycles,
        on_trace_ready=lambda cycle: ours.append(cycle.step_num),
    )
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(**cycles),
        on_trace_ready=lambda profiler: torchs.append(profiler.step_num),
    ) as profiler:
        for _ in range(12):
            profiler.step()
    assert ours == torchs == [4, 8, 12]


def test_with_stacks_every_event_nests_and_the_stacks_can_be_exported(tmp_path):
    trace, stacks = tmp_path / 'trace.json', tmp_path / 'stacks.txt'
    profile(
        tmp_path,
        False,
        by_epoch=False,
        start=1,
        profile_times=2,
        with_stack=True,
        with_modules=True,
        json_trace_path=trace,
        on_trace_ready=lambda cycle: cycle.export_stacks(str(stacks)),
    )
    assert_nests(read(trace)['traceEvents'])
    assert steps_in(trace) == [1, 2] and 'forward' in stacks.read_text()
