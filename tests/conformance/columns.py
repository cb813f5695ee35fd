"""The columns. Each is one promise: a function of a row's runs that raises `Broken` or returns."""

import json
from signal import SIGKILL, SIGTERM

import numpy as np

from tests.conformance import samples
from tests.conformance.child import Signal
from tests.conformance.runs import Broken, HarnessError

# An epoch has 4 steps, so step 6 is inside the second epoch, and inside a log window.
IN_STEP_6 = Signal(SIGTERM, 'before_train_iter', iter=5)
IN_STEP_7 = Signal(SIGTERM, 'before_train_iter', iter=6)
RESUME = dict(resume='auto')
# The loop adds the same numbers in another order.
TOLERANCE = 2e-5
# For a few scalars, such as losses that wait to be logged, whose lives depend on the clock.
SLACK_BYTES = 256


# The weights are the hand-written loop's


def train(runs):
    _same_as_by_hand(runs.straight, runs.by_hand())


def accumulate(runs):
    """Windows of 3 batches run across the ends of epochs, and hold batches of unequal size."""
    _same_as_by_hand(runs.runner(window=3), runs.by_hand(window=3))


def two_ranks(runs):
    _same_as_by_hand(runs.runner(ranks=2), runs.by_hand(ranks=2))


def device(runs):
    _same_as_by_hand(runs.runner(device='sim'), runs.by_hand(device='sim'))


# Each sample counts once, and the numbers are the loop's


def validate(runs, ranks=1):
    expected = runs.by_hand('validate').metrics
    metrics = runs.runner('validate', ranks=ranks).metrics
    reported = {name: metrics[name] for name in expected if name in metrics}
    _compare(reported, expected, 'the loop', TOLERANCE)


def predict(runs, ranks=1):
    expected = runs.by_hand('predict').predictions
    written = runs.runner('predict', ranks=ranks).predictions
    _compare({'lines': len(written)}, {'lines': len(expected)}, 'the loop')
    _compare({'predictions': written}, {'predictions': expected}, 'the loop', TOLERANCE)


def evaluate_on_two_ranks(runs):
    """Against the loop on one process."""
    validate(runs, ranks=2)
    predict(runs, ranks=2)


# Weights, the user's state and the records are a straight run's, with no warning


def sigterm_in_step(runs):
    _resume_after(runs, dict(signal=IN_STEP_6))


def sigterm_in_validation(runs):
    """No checkpoint is due before that validation, so the resume reads the one of the signal."""
    stop = dict(signal=Signal(SIGTERM, 'before_val_iter', iter=1))
    _resume_after(runs, stop, keys=_saving(interval=12, by_epoch=False))


def sigkill(runs):
    """It is killed in step 8, so step 7 runs twice."""
    saving = _saving(interval=3, by_epoch=False, background=False)
    killed = dict(signal=Signal(SIGKILL, 'before_train_iter', iter=7))
    _resume_after(runs, killed, keys=saving)


def epoch_end(runs):
    """A run of one epoch goes on with a higher limit."""
    _resume_after(runs, dict(epochs=1))


def second_resume(runs):
    """The last start reads a checkpoint that a resumed run wrote in the epoch that it began in."""
    _resume_after(runs, dict(signal=IN_STEP_6), dict(signal=IN_STEP_7))


def sigkill_on_two_ranks(runs):
    """An epoch then has 2 steps, so the save after step 3 is inside the second."""
    saving = _saving(interval=3, by_epoch=False, background=False)
    killed = dict(signal=Signal(SIGKILL, 'after_train_iter', iter=4))
    _resume_after(runs, killed, keys=saving, ranks=2)


# The others


def going_back(runs):
    told = runs.runner(keys=dict(skip=dict(steps=[6])))
    if told.state == runs.straight.state:
        raise Broken('skip.steps changed nothing.')
    found = runs.runner(nan_step=6, keys=dict(skip_bad=1))
    _same_run(found, told, 'a run that was told to skip')


def probes(runs):
    """On the simulated device, which counts its memory to the byte."""
    on, epochs = _run_with_a_watched_step(runs)
    off = runs.runner(device='sim', epochs=epochs)
    _same_run(on, off, 'a run with no probes')
    if on.compilations != off.compilations:
        raise Broken(f'{on.compilations} compilations with probes, {off.compilations} without.')
    if on.peak_bytes > off.peak_bytes + SLACK_BYTES:
        raise Broken(f'A peak of {on.peak_bytes} bytes with probes, {off.peak_bytes} without.')


def files(runs):
    """With the probes, and with checkpoints from inside an epoch and from the end of one."""
    work_dir = runs.new_folder()
    runs.runner(work_dir=work_dir, keys=dict(_saving(interval=6, by_epoch=False), probes=True))
    if not any(work_dir.glob('*.pth')):
        raise HarnessError('The run left no checkpoint to search.')
    traces, leaks = samples.traces(), set()
    for path in filter(lambda path: path.is_file(), work_dir.rglob('*')):
        content = path.read_bytes()
        leaks |= {f'{path.name} has {what}' for trace, what in traces.items() if trace in content}
    if leaks:
        raise Broken('; '.join(sorted(leaks)))


QUICK = (train, validate, predict)
SLOW = (
    accumulate,
    sigterm_in_step,
    files,
    sigterm_in_validation,
    epoch_end,
    going_back,
    two_ranks,
    device,
    sigkill,
    second_resume,
    probes,
    evaluate_on_two_ranks,
    sigkill_on_two_ranks,
)


def _saving(**arguments):
    return dict(default_hooks=dict(checkpoint=arguments))


def _resume_after(runs, *stops, keys=None, ranks=1):
    """Each of `stops` is the plan of a start that ends early. One more start finishes the run."""
    straight = runs.straight if ranks == 1 else runs.runner(ranks=ranks)
    work_dir, keys = runs.new_folder(), keys or {}
    starts = [runs.runner(work_dir=work_dir, keys=keys, ranks=ranks, **stops[0])]
    if not any(work_dir.glob('*.pth')):
        raise Broken('The run left no checkpoint.')
    for stop in (*stops[1:], {}):
        starts.append(runs.runner(work_dir=work_dir, keys={**keys, **RESUME}, ranks=ranks, **stop))
    _same_run(starts[-1], straight, 'a straight run')
    for start in filter(None, starts):
        for text in start.warnings:
            # That a signal has stopped the run is itself said in a warning.
            if text not in straight.warnings and 'SIGTERM' not in text:
                raise Broken(f'The resume is exact, but warns: {text}')


def _run_with_a_watched_step(runs):
    """The clock decides when a step is watched, so train for longer until one was."""
    for epochs in (3, 12, 48, 192):
        work_dir = runs.new_folder()
        result = runs.runner(work_dir=work_dir, device='sim', epochs=epochs, keys=dict(probes=True))
        timed_layers = json.loads((work_dir / 'diagnosis.json').read_text())['modules']
        # Where something is compiled, the Runner may rightly watch no step at all.
        if timed_layers or (runs.row.compiles and epochs >= 48):
            return result, epochs
    raise HarnessError('The probes watched no step, so this column could not fail.')


def _same_as_by_hand(result, expected):
    _compare({'steps': result.steps}, {'steps': expected.steps}, 'the loop')
    _compare(result.state, expected.state, 'the loop', TOLERANCE)


def _same_run(result, expected, other):
    _compare({'steps': result.steps}, {'steps': expected.steps}, other)
    _compare(result.state, expected.state, other)
    if not expected.records:
        raise HarnessError('The run logged no record to compare.')
    for record, wanted in zip(result.records, expected.records, strict=False):
        if record != wanted:
            raise Broken(f'A record is {record}, and in {other} {wanted}.')
    _compare({'records': len(result.records)}, {'records': len(expected.records)}, other)


def _compare(values, expected, other, tolerance=0.0):
    if values.keys() != expected.keys():
        raise Broken(f'It has {sorted(values)}, and {other} has {sorted(expected)}.')
    for name in expected:
        value, wanted = np.array(values[name], float), np.array(expected[name], float)
        if value.shape != wanted.shape:
            raise Broken(f'{name} has the shape {value.shape}, and in {other} {wanted.shape}.')
        if np.allclose(value, wanted, rtol=tolerance, atol=tolerance):
            continue
        if not value.ndim:
            raise Broken(f'{name} is {value:.9g}, and in {other} {wanted:.9g}.')
        raise Broken(f'{name} differs from {other} by {np.abs(value - wanted).max():.3g}.')
