"""Starting a training in a process of its own, and collecting what it reports."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import msgspec

from runner_pkg.analysis.for_code import KEEPING_FREED_MEMORY
from runner_pkg.cli.harness.plan import GAPS, OBSERVED, OUTPUT, Gap, Observed, Plan
from runner_pkg.cli.trials.processes import Outcome
from runner_pkg.errors import InputError, RunError
from runner_pkg.logs.redact import redact_text
from runner_pkg.profiling.scripts.running import check_script

_PLAIN_FLAGS = ('-u', '-B', '-O', '-OO', '-s', '-q')
NO_STEP = (
    "No update was seen. Updates are found by torch's optimizers and by backward, in the script's "
    'own process and thread'
)


class Job(Protocol):
    def run(self, plan: Plan, timeout_s: float | None) -> Outcome:
        """It writes into the plan's folder."""


@dataclass(frozen=True)
class ScriptJob:
    """`flags` are for Python itself. `options` have a config's keys, and apply at `places`."""

    words: list[str]
    flags: list[str] = field(default_factory=list)
    options: Mapping[str, Any] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, command: str) -> 'ScriptJob':
        """From what would follow `python` in a shell."""
        try:
            words = [command] if os.path.isfile(command) else shlex.split(command)
        except ValueError as error:
            raise InputError(f'{command}: {error}.') from None
        flags = []
        while words[:1] and words[0] in _PLAIN_FLAGS:
            flags.append(words.pop(0))
        if words[:1] == ['runner-pkg']:
            words[:1] = ['-m', 'runner_pkg']
        if not words or words == ['-m'] or (words[0].startswith('-') and words[0] != '-m'):
            raise InputError(f'{command!r}: give a script or -m and a module, with its arguments.')
        if words[0] != '-m':
            check_script(words[0])
        return cls(words, flags)

    def run(self, plan: Plan, timeout_s: float | None) -> Outcome:
        plan = replace(plan, options=dict(self.options), places=dict(self.places))
        plan.path('plan.json').write_bytes(msgspec.json.encode(plan))
        environment = {'PYTHONHASHSEED': '0', **os.environ}
        if self.options.get('env_cfg.keep_freed_memory'):
            environment.update(KEEPING_FREED_MEMORY)
        starter = ['-m', 'runner_pkg.cli.harness.script', str(plan.path('plan.json'))]
        with plan.path(OUTPUT).open('ab') as output:
            process = subprocess.Popen(
                [sys.executable, *self.flags, *starter, *self.words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that its workers can be ended with it
            )
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return Outcome(error='it ran out of time', status=None)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return Outcome(error=f'it ended with status {status}' if status else None, status=status)


@dataclass(frozen=True)
class Finished:
    folder: Path
    outcome: Outcome
    observed: Observed
    gaps: list[Gap]

    def last_lines(self, count: int = 15) -> list[str]:
        """Of its output; or with 0, all of it."""
        path = self.folder / OUTPUT
        text = path.read_text(errors='replace') if path.exists() else ''
        return redact_text(text).splitlines()[-count:]


class TrialFailed(RunError):
    def __init__(self, name: str, reason: str, last_lines: list[str]) -> None:
        super().__init__('\n'.join([f'{name} failed: {reason}.', *last_lines]))
        self.reason = reason


class Harness:
    """Each run has a folder below `root`, which holds batches and weights and so is private."""

    def __init__(self, root: Path) -> None:
        self.deadline: float | None = None
        self._root = root

    def attempt(self, job: Job, folder: Path | None = None, **plan: Any) -> Finished:
        """Whatever its end. `plan` has the fields of a `Plan`."""
        folder = folder or Path(tempfile.mkdtemp(dir=self._root))
        timeout_s = None if self.deadline is None else max(1.0, self.deadline - monotonic())
        outcome = job.run(Plan(str(folder), **plan), timeout_s)
        observed, gaps = Observed(), []
        if (folder / OBSERVED).exists():
            observed = msgspec.json.decode((folder / OBSERVED).read_bytes(), type=Observed)
        if (folder / GAPS).exists():
            gaps = msgspec.json.Decoder(Gap).decode_lines((folder / GAPS).read_bytes())
        return Finished(folder, outcome, observed, gaps)

    def run(self, name: str, job: Job, **plan: Any) -> Finished:
        """It must train. A script may end as it likes once it has been stopped."""
        finished = self.attempt(job, **plan)
        outcome, observed = finished.outcome, finished.observed
        if outcome.bad_input:
            raise InputError(outcome.error)
        if outcome.error and not observed.was_stopped:
            raise TrialFailed(name, outcome.error, finished.last_lines())
        if not observed.steps:
            raise TrialFailed(name, NO_STEP, finished.last_lines(5))
        if not (plan.get('records') or plan.get('diagnoses')):
            shutil.rmtree(finished.folder, ignore_errors=True)  # it may hold checkpoints
        return finished


@contextmanager
def open_harness() -> Iterator[Harness]:
    with tempfile.TemporaryDirectory(prefix='runner_pkg_', ignore_cleanup_errors=True) as root:
        yield Harness(Path(root))
