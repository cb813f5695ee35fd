"""Feeds log records to a sink."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from runner_pkg.analysis.timeline import Totals
from runner_pkg.config.signatures import arguments_in, find_class
from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError
from runner_pkg.hooks.base import Hook, RunnerLike, progress_of, timeline_of
from runner_pkg.hooks.log_window import LogWindow
from runner_pkg.logs.history import scalars_of
from runner_pkg.logs.logbook import Listener
from runner_pkg.logs.sinks.base import Kind, Media, Record, Sink, SinkContext
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS, SINKS
from runner_pkg.state.parts.base import Stateful


def sink_context(runner: RunnerLike, *, training: bool) -> SinkContext:
    work_dir, log_dir = Path(runner.work_dir).absolute(), Path(runner.log_dir).absolute()
    return SinkContext(work_dir, log_dir, training, runner.logger.warning, runner.logger.info)


def listen_to_the_logbook(runner: RunnerLike, hook: Hook, listener: Listener) -> None:
    """mmengine's Runner has none."""
    if logbook := getattr(runner, 'logbook', None):
        logbook.listeners[hook] = listener


@HOOKS.register_module()
class SinkHook(Hook):
    """Gives the log's records to a sink of your own.

    A sink that fails while it writes costs one warning, and training goes on.

    Args:
        sink: A `Sink`, or its `dict(type=...)`.
        interval: Steps between records. The last step, each validation and each test have one too.
    """

    priority = 'BELOW_NORMAL'
    replayed = False
    takes_a_sink = True  # so the config's check looks into that argument

    def __init__(self, sink: Sink | Mapping[str, Any], interval: int = 10) -> None:
        built = find_class(SINKS, sink)(**arguments_in(sink)) if isinstance(sink, Mapping) else sink
        if not isinstance(built, Sink):
            raise ConfigError(
                f'sink must be a runner_pkg.logs.sinks.Sink, not a {type(built).__name__}.'
            )
        self.sink = built
        self.interval = whole_number('interval', interval)
        self._trigger = Trigger(self.interval, at_end=True)
        self._is_open = False
        self._steps = self._epoch = 0  # of the window, since this process began it
        self._totals_s: Totals = {}

    def state_dict(self) -> Any:
        return self.sink.state_dict() if isinstance(self.sink, Stateful) else None

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self.sink, Stateful):
            self.sink.load_state_dict(state)

    def before_train(self, runner: RunnerLike) -> None:
        self._steps, self._totals_s = 0, _totals_s(runner)
        # After a resume, the first means reach back before it.
        self._window = LogWindow(runner, runner.iter - runner.iter % self.interval, self)
        if self._open(runner, training=True):
            with self.never_fatal(runner, 'rewind its sink'):
                self.sink.rewind(runner.iter)

    def after_going_back(self, runner: RunnerLike) -> None:
        SinkHook.before_train(self, runner)

    def _open(self, runner: RunnerLike, *, training: bool) -> bool:
        """A failure here comes before the work, so it ends the run."""
        if comm.rank() == 0 and not self._is_open:
            self.sink.open(sink_context(runner, training=training))
            self._is_open = True
            listen_to_the_logbook(runner, self, partial(self._write, runner))
        return self._is_open

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._steps += 1
        if self._window.must_count:
            self._window.count(data_batch)
        self._epoch = runner.epoch + 1
        if self._trigger.due(runner.iter + 1, runner.max_iters):
            self._write(runner, self._take_window(runner, runner.iter + 1))

    def after_train(self, runner: RunnerLike) -> None:
        """A run that a hook has stopped may end inside a window."""
        if self._steps:
            self._write(runner, replace(self._take_window(runner, runner.iter), epoch=self._epoch))

    def _take_window(self, runner: RunnerLike, done: int) -> Record:
        record, steps, self._steps = self._window.take(done), self._steps, 0
        before_s, self._totals_s = self._totals_s, _totals_s(runner)  # the device has caught up
        phases_s = {name: (s - before_s.get(name, 0)) / steps for name, s in self._totals_s.items()}
        return replace(record, phases_s=phases_s)

    def before_val(self, runner: RunnerLike) -> None:
        self._open(runner, training=False)
        self._evaluation_began = perf_counter()

    before_test = before_val

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        self._write_metrics(runner, 'val', metrics)

    def after_test_epoch(
        self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self._write_metrics(runner, 'test', metrics)

    def _write_metrics(
        self, runner: RunnerLike, kind: Kind, metrics: Mapping[str, Any] | None
    ) -> None:
        (epoch, step), seconds = progress_of(runner), perf_counter() - self._evaluation_began
        self._write(runner, Record(kind, step, epoch, scalars_of(metrics), duration_s=seconds))

    def _write(self, runner: RunnerLike, record: Record | Media) -> None:
        if self._is_open:
            with self.never_fatal(runner, 'write a record'):
                self.sink.take(record)

    def before_save_checkpoint(self, runner: RunnerLike, checkpoint: dict[str, Any]) -> None:
        if self._is_open:
            with self.never_fatal(runner, 'write a record'):
                self.sink.flush()

    def after_run(self, runner: RunnerLike) -> None:
        if self._is_open:
            self._is_open = False
            with self.never_fatal(runner, 'close its sink'):
                self.sink.close()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self.after_run(runner)


def _totals_s(runner: RunnerLike) -> Totals:
    timeline = timeline_of(runner)
    return {} if timeline is None else timeline.cost_totals()
