"""What WandbHook and MLflowHook share: which run to write to, and what to say of it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

import orjson

from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.report.page import render
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.without_source import failure_without_code, without_code
from runner_pkg.config.diff import flatten, value_of
from runner_pkg.config.text import redacted_source
from runner_pkg.config.values import seconds
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, InputError
from runner_pkg.files import write_json
from runner_pkg.hooks.base import RunnerLike
from runner_pkg.hooks.sink_hook import SinkHook
from runner_pkg.logs.failure import Failure
from runner_pkg.logs.redact import redact, redact_text
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.sinks.base import Media, Record
from runner_pkg.logs.sinks.tracker import TrackerSink
from runner_pkg.logs.trackers.outbox import Entry, Outbox

_RUN_ID = re.compile(r'[\w-]{1,64}')
_SHOWN = ('tags', 'config', 'notes')  # options that the tracker displays, unlike a login


def text_argument(name: str, value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise ConfigError(f'{name} must be text, not {redact_text(repr(value)):.40}.')
    return value


class TrackerHook(SinkHook):
    """`tracker` is the name of the library, and `options` are for its client.

    A checkpoint's `meta['trackers']` names the tracker's run, so that a test of it finds that too.
    """

    def __init__(
        self,
        title: str,
        tracker: str,
        options: Mapping[str, Any],
        *,
        interval: int,
        report: bool,
        best_checkpoint: bool,
        wait: float | str,
    ) -> None:
        spec = find_spec(tracker)
        if spec is None or spec.origin is None:  # a folder of old runs may have its name
            raise ConfigError(f"{title} is not installed. Run: pip install 'runner_pkg[{tracker}]'")
        given = {name: value for name, value in options.items() if value is not None}
        given.update(redact({name: given[name] for name in _SHOWN if name in given}))
        try:
            orjson.dumps(given)
        except TypeError as error:
            raise ConfigError(f'the arguments must be plain values ({error}).') from None
        self._sink = TrackerSink(title, tracker, given, seconds('wait', wait) if wait else 0.0)
        super().__init__(self._sink, interval)
        self.report, self.best_checkpoint = report, best_checkpoint
        self._tracker = tracker
        self._own_id: str | None = None  # of the run that this hook has started or trained
        self._loaded: Mapping[str, Any] | None = None  # the meta of the weights' file
        # Both are settled by `_open`, on rank 0 alone.
        self._trains = self._scores_its_checkpoint = False

    # Which of the tracker's runs to write to

    def _slot(self, runner: RunnerLike) -> str:
        """This hook's name among its kind: `wandb`, then `wandb1` if a config has a second."""
        hooks = getattr(runner, 'hooks', [self])
        peers = [h for h in hooks if isinstance(h, TrackerHook) and h._tracker == self._tracker]
        return f'{self._tracker}{peers.index(self) or ""}'

    def before_save_checkpoint(self, runner: RunnerLike, checkpoint: dict[str, Any]) -> None:
        super().before_save_checkpoint(runner, checkpoint)
        if self._own_id:
            mark = {'id': self._own_id, 'work_dir': os.path.abspath(runner.work_dir)}
            checkpoint['meta'].setdefault('trackers', {})[self._slot(runner)] = mark

    def after_load_checkpoint(self, runner: RunnerLike, checkpoint: dict[str, Any]) -> None:
        if not self._is_open:
            meta = checkpoint.get('meta')
            self._loaded = meta if isinstance(meta, Mapping) else {}

    def _run_of_checkpoint(self, runner: RunnerLike, *, training: bool) -> str | None:
        slot = self._slot(runner)
        mark = (self._loaded or {}).get('trackers', {}).get(slot)
        if not mark or not _RUN_ID.fullmatch(mark['id']) or (training and not runner.iter):
            return None
        here, there = (
            Outbox.of(Path(folder), slot, mark['id']).path
            for folder in (runner.work_dir, mark['work_dir'])
        )
        if training:
            # In another work_dir, a copy too, it is a branch: unless the first one is gone.
            goes_on = not there.exists() or (here.exists() and here.parent.samefile(there.parent))
        else:
            goes_on = here.exists() or getattr(runner, 'phase', 'test') == 'test'
        return mark['id'] if goes_on else None

    def _run_that_never_saved(self, runner: RunnerLike) -> str | None:
        """A job that died before its first checkpoint starts afresh, in the same run."""
        if runner.iter or not (RunInfo.read(Path(runner.log_dir)) or RunInfo()).resumes:
            return None
        earlier = Outbox.all_in(Path(runner.work_dir), self._slot(runner))[-1:]
        is_unfinished = earlier and earlier[0].state() not in ('', 'finished')
        return earlier[0].folder.name if is_unfinished else None

    def _new_run(self) -> str:
        """A sweep's agent, or `mlflow run`, has made the run already."""
        variable = f'{self._tracker.upper()}_RUN_ID'
        run_id = os.environ.get(variable) or uuid4().hex[:16]
        if not _RUN_ID.fullmatch(run_id):
            raise InputError(f'{variable} must be letters, digits, _ and -, not {run_id!r:.70}.')
        return run_id

    def _open(self, runner: RunnerLike, *, training: bool) -> bool:
        if self._is_open or comm.rank():
            return self._is_open
        earlier = self._run_of_checkpoint(runner, training=training)
        self._scores_its_checkpoint = bool(earlier) and not training
        if training:
            earlier = earlier or self._own_id or self._run_that_never_saved(runner)
            self._own_id = earlier or self._new_run()
        elif not earlier:
            earlier, self._own_id = self._own_id, self._own_id or self._new_run()
        work_dir = Path(runner.work_dir).absolute()
        self._sink.outbox = Outbox.of(work_dir, self._slot(runner), str(earlier or self._own_id))
        super()._open(runner, training=training)
        self._trains = training
        if training:
            self._loaded = None
        if training or not earlier:
            self._send_config(runner)
        return True

    def _write(self, runner: RunnerLike, record: Record | Media) -> None:
        """A checkpoint of the run is scored at the step where it was saved."""
        step = (self._loaded or {}).get('iter')
        is_of_file = isinstance(step, int) and self._scores_its_checkpoint
        super()._write(runner, replace(record, iter=step or 0) if is_of_file else record)

    # The run's settings, and how it ended

    def _send_config(self, runner: RunnerLike) -> None:
        outbox, config = self._sink.outbox, redacted_source(runner.cfg)
        path = outbox.folder / 'config.py'
        path.write_bytes(config.encode(errors='backslashreplace'))
        of_objects = (RunInfo.read(Path(runner.log_dir)) or RunInfo()).of_objects
        settings = {name: value_of(text) for name, text in (flatten(config) | of_objects).items()}
        entry = Entry(
            settings={**settings, 'randomness.seed': runner.seed},
            files={path.name: os.path.relpath(path, outbox.work_dir)},
            state='running' if self._trains else '',
        )
        outbox.append(entry)

    def _send_outcome(self, runner: RunnerLike, state: str) -> None:
        """The tracker gets copies with no source text, which are kept beside its outbox."""
        folder, work_dir, copies = (
            Path(runner.log_dir),
            Path(runner.work_dir),
            self._sink.outbox.folder,
        )
        notes, files = {'failure': ''}, dict[str, Path]()  # and not an earlier start's failure
        if failure := Failure.read(folder):
            failure = failure_without_code(failure)
            notes['failure'], files['failure.json'] = (
                '\n'.join(failure.lines()),
                copies / 'failure.json',
            )
            write_json(files['failure.json'], failure, indent=True)
        # mmengine's Runner leaves no timeline.
        with self.never_fatal(runner, 'send the diagnosis'), suppress(InputError):
            run = Run.at(folder)
            found = without_code(diagnose(run))
            state = found.state if found.state != 'running' else state
            notes['diagnosis'] = redact_text('\n'.join(found.lines()))
            found.save(copies)
            files['diagnosis.json'] = copies / 'diagnosis.json'
            if self.report:
                files['report.html'] = copies / 'report.html'
                files['report.html'].write_text(render(run, found, failure), encoding='utf-8')
        for name, path in self._best_checkpoints(runner).items():
            notes[f'{name}_checkpoint'] = redact_text(path)
            files[f'checkpoints/{name}.pth'] = Path(path)
        places = {name: os.path.relpath(p, work_dir) for name, p in files.items() if p.exists()}
        self._sink.flush()
        self._sink.outbox.append(Entry(notes=notes, files=places, state=state))

    def _best_checkpoints(self, runner: RunnerLike) -> dict[str, str]:
        if not self.best_checkpoint:
            return {}
        found = {
            re.sub(r'[^\w-]', '_', key.replace('_ckpt', '', 1), flags=re.ASCII): str(path)
            for key, path in runner.message_hub.runtime_info.items()
            if key.startswith('best_ckpt')
        }
        gone = [path for path in found.values() if '://' not in path and not os.path.exists(path)]
        if gone or not found:
            cause = f'{gone[0]} is gone' if gone else "no checkpoint hook's save_best has kept one"
            runner.logger.warning(
                f'{type(self).__name__} cannot send the best checkpoint: {cause}. One that it has '
                'from an earlier start stays there.'
            )
        return found

    def _end(self, runner: RunnerLike, state: str) -> None:
        if self._is_open and self._trains:
            with self.never_fatal(runner, 'say how the run ended'):
                self._send_outcome(runner, state)
        super().after_run(runner)

    def after_run(self, runner: RunnerLike) -> None:
        self._end(runner, 'finished')

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        """The sink stays open, so that `after_failure` can send failure.json."""

    def after_failure(self, runner: RunnerLike, exception: BaseException) -> None:
        self._end(runner, 'failed')
