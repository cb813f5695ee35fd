"""The double follows the source of torch_npu 2.14.

The real API prints a mistake and carries on, so the double notes each one in `complaints`, and
every test ends by checking that there are none.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from runner_pkg.errors import ConfigError, RunError
from runner_pkg.hooks import NPUProfilerHook
from runner_pkg.profiling.owner import claim, release

HOOK = dict(type='NPUProfilerHook', exit_after_profiling=False)
STEP_HEADER = 'Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free'
KERNELS = """Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us)
1,0,aclnnMm_MatMul,MatMulV2,AI_CORE,1700000000.1\t,500,0
1,0,aclnnAddmm_MatMul,MatMulV2,AI_CORE,1700000001.1\t,250.0\t,0
1,0,aclnnRelu,N/A,N/A,1700000002.1\t,250,0
1,0,aclnnRelu,N/A,N/A,1700000003.1\t,N/A,0
"""


def make_double():
    state = SimpleNamespace(complaints=[], made=[], parses=True, writes=True, now=lambda: None)
    levels = SimpleNamespace(Level0='Level0', Level1='Level1', Level2='Level2')
    metrics = SimpleNamespace(PipeUtilization='ACL_PIPE', Memory='ACL_MEM', AiCoreNone='ACL_NONE')
    activity = SimpleNamespace(CPU=object(), NPU=object())

    def require(holds, complaint):
        if not holds:
            state.complaints.append(complaint)

    class Schedule:
        def __init__(self, wait, active, warmup=0, repeat=0, skip_first=0):
            require(active > 0 and min(wait, warmup, skip_first) >= 0, 'bad schedule')
            require(repeat == 1, 'the schedule cycles')
            self.active = range(skip_first + wait + warmup, skip_first + wait + warmup + active)

    class Experimental:
        def __init__(self, profiler_level='Level0', aic_metrics='ACL_PIPE', l2_cache=False):
            require(profiler_level in vars(levels).values(), 'bad level')
            require(aic_metrics in vars(metrics).values(), 'bad metrics')
            require(profiler_level != 'Level0' or aic_metrics == 'ACL_NONE', 'metrics at Level0')
            self.values = profiler_level, aic_metrics

    def handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
        require(isinstance(dir_name, str), 'dir_name is not a str')
        state.stem = f'{dir_name}/{worker_name}_{os.getpid()}'

        def parse(profiler):
            if state.parses and state.writes:
                output = profiler.folder / 'ASCEND_PROFILER_OUTPUT'
                output.mkdir()
                rows = [f'0,{step},3000,0,0,0,1000' for step in profiler.recorded]
                (output / 'step_trace_time.csv').write_text('\n'.join([STEP_HEADER, *rows]))
                (output / 'kernel_details.csv').write_text(KERNELS)

        return parse

    class Profile:
        def __init__(
            self,
            *,
            activities=None,
            schedule=None,
            on_trace_ready=None,
            record_shapes=False,
            profile_memory=False,
            with_stack=False,
            experimental_config=None,
        ):
            self.flags = record_shapes, profile_memory, with_stack
            require(set(activities) == set(vars(activity).values()), 'foreign activities')
            require(isinstance(schedule, Schedule), 'foreign schedule')
            require(all(isinstance(flag, bool) for flag in self.flags), 'a flag is not a bool')
            self.active, self.ready, self.config = (
                schedule.active,
                on_trace_ready,
                experimental_config,
            )
            self.running, self.steps, self.recorded = False, 0, []
            state.made.append(self)

        def __enter__(self):
            require(not any(each.running for each in state.made), 'two profilers')
            self.running = True
            self.folder = Path(f'{state.stem}_{len(state.made):017}_ascend_pt')
            if state.writes:
                self.folder.mkdir()

        def step(self):
            require(self.running, 'step after stop')
            if self.steps in self.active:
                self.recorded.append(state.now())
            self.steps += 1
            if self.steps == self.active.stop:
                self.ready(self)

        def __exit__(self, exe_type, exe_val, exc_tb):
            require(self.running, 'stopped twice')
            self.running = False
            if self.steps in self.active:
                self.ready(self)

    state.profiler = SimpleNamespace(
        profile=Profile,
        schedule=Schedule,
        tensorboard_trace_handler=handler,
        _ExperimentalConfig=Experimental,
        ProfilerActivity=activity,
        ProfilerLevel=levels,
        AiCMetrics=metrics,
    )
    return state


@pytest.fixture(autouse=True)
def npu(monkeypatch):
    state = make_double()
    module = type(sys)('torch_npu')
    module.profiler, module.npu = state.profiler, SimpleNamespace()
    monkeypatch.setitem(sys.modules, 'torch_npu', module)
    yield state
    assert state.complaints == []
    assert not any(each.running for each in state.made)


@pytest.fixture
def watched(make_run, npu):
    def make(*hooks, **changes):
        run = make_run(*hooks, **changes)
        npu.now = lambda: run.runner.iter
        return run

    return make


@pytest.mark.parametrize(('begin', 'end'), [(0, 1), (4, 8)])
def test_the_window_holds_the_steps_asked_for_and_is_summarized(watched, npu, begin, end):
    run = watched(dict(HOOK, begin=begin, end=end)).train()
    assert npu.made[0].recorded == list(range(begin, end))
    assert npu.made[0].folder.parent == run.work_dir / 'cann_profiling'
    rows = [line.split() for line in run.lines]
    assert ['Computing', '3.000', 'ms', '75.0%'] in rows
    assert ['MatMulV2', '0.750', 'ms', '75.0%', '2', 'calls'] in rows
    assert ['aclnnRelu', '0.250', 'ms', '25.0%', '2', 'calls'] in rows
    assert (len(run.losses), run.warnings) == (12, [])


def test_the_window_counts_from_a_resume_and_a_short_one_is_reported(watched, npu):
    watched(resume=False, epochs=1).train()
    run = watched(dict(HOOK, begin=4, end=8), resume=True).train()
    assert npu.made[0].recorded == [10, 11]
    assert 'recorded 2 of 4 steps' in run.warnings[-1]


def test_by_default_the_run_ends_cleanly_with_the_window(watched, runner_kind):
    run = watched(dict(type='NPUProfilerHook', end=2))
    if runner_kind == 'stock':
        with pytest.raises(SystemExit, match='0'):
            run.train()
    else:
        run.train()
    assert list(run.losses) == [1, 2]
    assert 'Kernels by total time' in run.log


@pytest.mark.parametrize('runner_kind', ['ours'])
def test_a_crash_saves_what_was_recorded(watched):
    assert 'the mean of 2' in watched(dict(HOOK, end=5), crash_at=2).crash().log


@pytest.mark.parametrize('runner_kind', ['stock'])
class TestOnOneRunner:
    def test_options_reach_the_profiler(self, watched, npu):
        options = dict(profiler_level='Level1', aic_metrics='Memory', record_shapes=1)
        watched(dict(HOOK, with_stack=True, **options)).train()
        assert npu.made[0].config.values == ('Level1', 'ACL_MEM')
        assert npu.made[0].flags == (True, False, True)

    @pytest.mark.parametrize(('fault', 'said'), [('writes', 'no new profile'), ('parses', 'PATH')])
    def test_an_older_profile_does_not_hide_missing_output(self, watched, npu, fault, said):
        watched(HOOK).train()
        setattr(npu, fault, False)
        [warning] = watched(HOOK).train().warnings
        assert said in warning

    def test_an_old_release_gets_the_old_call(self, watched):
        calls = []

        class OldProfile:
            def __init__(self, profiler_result_path='./', use_e2e_profiler=False):
                self.folder = Path(profiler_result_path, 'PROF_1')
                calls.append(use_e2e_profiler)

            def __enter__(self):
                calls.append(run.runner.iter)

            def __exit__(self, *error):
                calls.append(run.runner.iter)
                self.folder.mkdir()

        del sys.modules['torch_npu'].profiler
        sys.modules['torch_npu'].npu.profile = OldProfile
        run = watched(dict(HOOK, begin=1, end=3, use_e2e_profiler=True, with_stack=True))
        [warning] = run.train().warnings
        assert calls == [True, 1, 2]
        assert 'ignores' in warning and 'Parse it with msprof' in run.log

    def test_a_second_profiler_is_refused(self, watched, npu):
        other = object()
        claim(other, lambda: None)
        try:
            with pytest.raises(RunError):
                watched(HOOK).train()
        finally:
            release(other)
        assert npu.made == []


def test_a_window_past_the_end_stops_training_but_not_validation(watched):
    run = watched(dict(HOOK, end=13))
    with pytest.raises(TypeError, match='end is 13, but the run has 12'):
        run.train()
    assert run.losses == {}
    assert 'accuracy/top1' in watched(dict(HOOK, end=13)).runner.val()


def test_it_works_with_the_mocks_of_tests_written_for_mmengine(tmp_path, monkeypatch):
    monkeypatch.setenv('GE_PROFILING_TO_STD_OUT', '0')
    hook = NPUProfilerHook(result_path=str(tmp_path / 'a/b'), ge_profiling_to_std_out=True)
    assert (tmp_path / 'a/b').is_dir()
    assert os.environ['GE_PROFILING_TO_STD_OUT'] == '1'
    runner = MagicMock(iter=0, max_iters=1)
    hook.before_run(runner)
    with pytest.raises(ValueError, match='Lower end'):
        NPUProfilerHook(end=10).before_run(runner)
    hook.profiler = profiler = MagicMock()
    hook.after_train_iter(runner, 1)
    profiler.__exit__.assert_called_once()


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(begin=1, end=0), 'must be above begin'),
        (dict(begin=-1), 'begin must be a whole number'),
        (dict(profiler_level='level1'), "Did you mean 'Level1'"),
        (dict(aic_metrics='Memory'), "Set profiler_level='Level1'"),
        (dict(aic_metrics='Memroy', profiler_level='Level1'), "Did you mean 'Memory'"),
        (dict(result_path=f'{__file__}/below'), 'result_path: cannot write'),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        NPUProfilerHook(**arguments)


def test_without_torch_npu_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, 'torch_npu', None)
    with pytest.raises(ImportError, match='pip install torch-npu'):
        NPUProfilerHook()
