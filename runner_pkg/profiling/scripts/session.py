"""`with runner_pkg.diagnose():`. It leaves it to the script to import torch.

A script may set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES first, and torch reads those only once.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner_pkg import files
from runner_pkg.analysis.diagnosis import Diagnosis
from runner_pkg.analysis.diagnosis import diagnose as diagnosis_of
from runner_pkg.analysis.report.console import say
from runner_pkg.analysis.report.markup import beginning
from runner_pkg.analysis.report.page import render
from runner_pkg.analysis.run import Run
from runner_pkg.errors import InputError
from runner_pkg.profiling.sampler import RunSampler
from runner_pkg.profiling.scripts.running import EnoughSteps, after_import
from runner_pkg.timer import Timeline

if TYPE_CHECKING:
    from runner_pkg.profiling.scripts.watch import Watch

PATIENCE_S = 20  # for the other ranks to end
NO_STEP = (
    'No training step was seen, so there is no diagnosis. Steps are found by backward and by '
    "torch's optimizers, in this process and thread: start many processes with torchrun."
)


@dataclass
class Result:
    """After the block, on rank 0, if it trained."""

    diagnosis: Diagnosis | None = None
    report: Path | None = None


@contextmanager
def diagnose(
    work_dir: str | os.PathLike[str] = 'work_dirs/diagnosis', *, steps: int | None = None
) -> Iterator[Result]:
    """Watch any training in a `with` block, and then print why it was slow.

    Args:
        work_dir: Where `diagnosis.json` and `report.html` go.
        steps: The block ends after that many steps.

    Example:
        >>> with runner_pkg.diagnose('out', steps=200) as result:
        ...     trainer.fit(model, loader)
        >>> result.diagnosis.findings, result.report
    """
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int) or steps < 1):
        raise InputError(f'steps must be a whole number from 1 up, not {steps!r}.')
    folder = Path(work_dir).expanduser().absolute()
    files.check_writable(folder, 'work_dir')
    timeline, result, owner = Timeline(), Result(), os.getpid()
    sampler, state = RunSampler(timeline), 'failed'
    watches: list[Watch] = []
    try:
        with ExitStack() as stack:

            def listen() -> None:
                from runner_pkg.profiling.scripts.watch import Watch

                watches.append(Watch(timeline, sampler, folder, steps))
                stack.enter_context(watches[0].listening())

            stack.enter_context(after_import('torch', listen))
            stack.enter_context(sampler)
            yield result
        state = 'finished'
    except EnoughSteps:
        state = 'stopped'
    except (KeyboardInterrupt, SystemExit) as error:
        code = getattr(error, 'code', 'interrupted')
        state = 'stopped' if code == 'interrupted' else 'failed' if code else 'finished'
        raise
    finally:
        if os.getpid() == owner:
            try:
                _conclude(watches[0] if watches else None, state, folder, result)
            except Exception as error:  # it must not take the place of the script's own ending
                print(f'The diagnosis could not be written: {error!r}', file=sys.stderr)


def _conclude(watch: 'Watch | None', state: str, work_dir: Path, result: Result) -> None:
    monitor = watch.finish(state) if watch else None
    if monitor is None:
        if state != 'failed' and os.environ.get('RANK', '0') == '0':
            say([NO_STEP])
        return
    if monitor.rank:
        return
    deadline = time.monotonic() + (0 if state == 'failed' else PATIENCE_S)
    run = Run.at(monitor.log_dir)
    while any(each.state == 'running' for each in run.ranks) and time.monotonic() < deadline:
        time.sleep(0.2)
        run = Run.at(monitor.log_dir)
    found = result.diagnosis = diagnosis_of(run)
    found.save(monitor.log_dir, work_dir)
    result.report = work_dir / 'report.html'
    files.make_way(result.report, beginning())
    with files.replacing(result.report) as file:
        file.write(render(run, found).encode())
    with suppress(OSError, ValueError):  # the script may have closed its output
        say([*found.lines(), *found.failed_rules, f'Report: {result.report}'])
