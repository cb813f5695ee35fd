"""The text log and the JSON lines."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import mmengine.hooks as stock
from mmengine import fileio

from runner_pkg.compat.hooks import passing_for
from runner_pkg.config.text import redacted_source
from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import length_of
from runner_pkg.distributed import comm
from runner_pkg.hooks.base import Hook, RunnerLike, is_training, progress_of, train_module_of
from runner_pkg.hooks.log_window import LogWindow
from runner_pkg.hooks.sink_hook import listen_to_the_logbook, sink_context
from runner_pkg.logs.history import scalars_of
from runner_pkg.logs.redact import redact_text
from runner_pkg.logs.sinks.base import Kind, Media, Record, Sink
from runner_pkg.logs.sinks.console import LineSink
from runner_pkg.logs.sinks.json_lines import FilePosition, JsonLinesSink
from runner_pkg.logs.sinks.visualizer import VisualizerSink
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS
from runner_pkg.state.store import check_folder, is_remote, put


@HOOKS.register_module()
class LoggerHook(Hook, passing_for(stock.LoggerHook)):  # type: ignore[misc]
    """Writes the text log and `metrics.jsonl`. It is the default hook `logger`.

    Args:
        interval: Steps between lines. There is also a line after each epoch, validation and test.
        ignore_last: False adds a line for the steps that are left at the end of an epoch.
        out_dir, out_suffix, keep_local: A folder or URL that gets a copy of the logs at the end;
            the endings of the files to copy; and whether the local ones stay.
        log_metric_by_epoch: Whether a visualizer gets the metrics at the epoch's number, or at the
            step's.
        backend_args, file_client_args: Options of the file system of `out_dir`.
        interval_exp_name: Has no effect. It is accepted for mmengine's configs.
    """

    priority = 'BELOW_NORMAL'
    replayed = False
    host_only = True

    def __init__(
        self,
        interval: int = 10,
        ignore_last: bool = True,
        interval_exp_name: int = 1000,
        out_dir: str | Path | None = None,
        out_suffix: str | Sequence[str] = ('.json', '.jsonl', '.log', '.py', 'yaml'),
        keep_local: bool = True,
        file_client_args: dict[str, Any] | None = None,
        log_metric_by_epoch: bool = True,
        backend_args: dict[str, Any] | None = None,
    ) -> None:
        self.interval = whole_number('interval', interval)
        self.ignore_last, self.log_metric_by_epoch = ignore_last, log_metric_by_epoch
        self.out_dir, self.keep_local = out_dir, keep_local
        self.out_suffix = (out_suffix,) if isinstance(out_suffix, str) else tuple(out_suffix)
        self.backend_args = backend_args or file_client_args
        self._json_lines = JsonLinesSink()
        self._loaded_mark: FilePosition | None = None
        self._sinks: list[Sink] = []  # on rank 0
        self._began = False
        self._logged_iter, self._epoch_steps = 0, 0.0
        self._epoch_sums: dict[str, float] = {}
        self._epoch_counts: dict[str, float] = {}
        self._epoch_samples = 0.0
        self._curve_owners: dict[str, str] = {}

    def before_run(self, runner: RunnerLike) -> None:
        if self.out_dir:
            check_folder(self.out_dir, self.backend_args, 'LoggerHook out_dir')
        if comm.rank() == 0:
            self._json_lines.open(sink_context(runner, training=is_training(runner)))
            self._sinks = [
                self._json_lines,
                LineSink(runner.logger, runner.log_processor.num_digits),
            ]
            if runner.cfg.get('visualizer') or train_module_of(runner).has_own_step:
                by_epoch = self.log_metric_by_epoch and runner.log_processor.by_epoch
                self._sinks.append(
                    VisualizerSink(runner, self._curve_owners, metrics_by_epoch=by_epoch)
                )
            listen_to_the_logbook(runner, self, partial(self._write, runner))
        processor = runner.cfg.get('log_processor')
        self._window_size = processor.get('window_size') if isinstance(processor, dict) else None

    def before_train(self, runner: RunnerLike) -> None:
        self._began = True
        self._by_epoch = getattr(runner, 'by_epoch', runner.log_processor.by_epoch)
        self._read_length(runner)
        if self._json_lines.resumed_at is None:
            self._logged_iter = runner.iter
        self._window = LogWindow(runner, self._logged_iter, self)
        self._json_lines.rewind(runner.iter)
        hub = runner.message_hub
        if hasattr(hub, 'keep_at_least'):
            whole = any(
                each.get('window_size') == 'epoch' for each in runner.log_processor.custom_cfg
            )
            hub.keep_at_least(max(self.interval, self._length or 0) if whole else self.interval)

    def _read_length(self, runner: RunnerLike) -> None:
        """Our loop knows each epoch's once `before_train_epoch` is over, the same on all ranks."""
        self._length: int | None = runner.max_iters
        if self._by_epoch:
            length = length_of(runner.train_dataloader)
            self._length = getattr(runner.train_loop, 'epoch_length', length)
        # An epoch's last window is logged if asked for, or if it is the only one.
        is_long = self._by_epoch and (self._length or 0) > self.interval
        self._trigger = Trigger(self.interval, at_end=not (self.ignore_last and is_long))
        self._has_length = True

    def before_train_epoch(self, runner: RunnerLike) -> None:
        self._has_length = False

    def after_going_back(self, runner: RunnerLike) -> None:
        self._json_lines.resumed_at = self._loaded_mark
        for sink in self._sinks:
            sink.rewind(runner.iter)
        self._json_lines.resumed_at = None

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self._has_length:
            self._read_length(runner)
        if self._window.must_count:
            self._window.count(data_batch)
        if self._trigger.due(batch_idx + 1, self._length or 0):
            self._log_window(runner, batch_idx + 1)

    def _take_window(self, step: int) -> Record:
        """Its means also go into the epoch's."""
        self._window.start = self._logged_iter  # which a checkpoint may have moved
        record, self._logged_iter = self._window.take(step), step
        steps = self._window.steps_with_values
        self._epoch_steps += steps
        self._epoch_samples += (record.samples_per_s or 0) * record.values.get('time', 0) * steps
        for key, value in record.values.items():
            count = self._window.rare_counts.get(key) or steps
            self._epoch_sums[key] = self._epoch_sums.get(key, 0.0) + value * count
            self._epoch_counts[key] = self._epoch_counts.get(key, 0.0) + count
        return record

    def _log_window(self, runner: RunnerLike, done: int) -> None:
        record = self._take_window(runner.iter + 1)
        values = record.values
        if self._window_size:
            longer, rare = self._window.means(self._window_size), self._window.rare_counts
            values = {k: v if k in rare else longer.get(k, v) for k, v in values.items()}
        if runner.log_processor.custom_cfg:
            values = {**values, **self._custom(runner, done)}
        unit = f'Epoch {record.epoch}/{runner.max_epochs}' if self._by_epoch else 'Step'
        place = f'{done}/{self._length}' if self._length else done
        self._write(runner, replace(record, values=values, title=f'{unit} [{place}]'))

    def _write(self, runner: RunnerLike, record: Record | Media) -> None:
        for sink in self._sinks:
            try:
                sink.take(record)
            except OSError as error:
                runner.logger.warning(f'Records are lost: {runner.log_dir}: {error.strerror}.')

    def _custom(self, runner: RunnerLike, done: int) -> dict[str, float]:
        """The statistics that `log_processor.custom_cfg` asks for."""
        values = {}
        for cfg in runner.log_processor.custom_cfg:
            options = {k: v for k, v in cfg.items() if k not in ('data_src', 'log_name')}
            size = options.get('window_size')
            if size is not None:
                options['window_size'] = {'epoch': done, 'global': runner.iter + 1}.get(size, size)
            history = runner.message_hub.log_scalars.get(f'train/{cfg["data_src"]}')
            if history:
                values[cfg.get('log_name', cfg['data_src'])] = float(history.statistics(**options))
        return values

    def after_train_epoch(self, runner: RunnerLike) -> None:
        if runner.iter > self._logged_iter:
            self._take_window(runner.iter)
        steps, sums = self._epoch_steps, self._epoch_sums
        samples, self._epoch_samples = self._epoch_samples, 0.0
        counts, self._epoch_counts = self._epoch_counts, {}
        self._epoch_steps, self._epoch_sums = 0, {}
        if steps and self._by_epoch:
            values = {key: total / counts[key] for key, total in sums.items() if counts[key]}
            record = self._window.record('epoch', runner.iter, values, samples / steps)
            self._write(runner, replace(record, title=f'Epoch {record.epoch} done'))

    def _before_epoch(self, runner: RunnerLike, mode: str = 'train') -> None:
        self._eval_began = self._eval_logged = perf_counter()

    def after_val_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """A sign of life in a long evaluation."""
        if Trigger(self.interval).due(batch_idx + 1, 0) and perf_counter() - self._eval_logged > 5:
            self._eval_logged = perf_counter()
            runner.logger.info(f'Evaluating [{batch_idx + 1} batches]')

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        self._log_metrics(runner, 'val', metrics or {})

    def after_test_epoch(
        self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self._log_metrics(runner, 'test', metrics or {})

    def _log_metrics(self, runner: RunnerLike, phase: Kind, metrics: Mapping[str, Any]) -> None:
        (epoch, step), seconds = progress_of(runner), perf_counter() - self._eval_began
        title = 'Test' if phase == 'test' else 'Validation'
        if phase == 'val' and step:
            title += f' after step {step}'
        values = {**metrics, **scalars_of(metrics)}
        self._write(runner, Record(phase, step, epoch, values, duration_s=seconds, title=title))

    def after_run(self, runner: RunnerLike) -> None:
        self._json_lines.close()
        if not (self.out_dir and self._sinks):
            return
        target = os.path.join(self.out_dir, os.path.basename(runner.work_dir), runner.timestamp)
        if not is_remote(target) and os.path.realpath(target) == os.path.realpath(runner.log_dir):
            return  # they are there already
        runner.logger.info(f'Copying the logs to {redact_text(target)}.')
        for path in sorted(Path(runner.log_dir).rglob('*')):
            if path.is_file() and path.name.endswith(self.out_suffix):
                name = os.path.join(target, path.relative_to(runner.log_dir))
                # The run's config.py keeps its secrets, for its owner alone.
                is_private = (
                    path == Path(runner.log_dir, 'config.py') and not path.stat().st_mode & 0o044
                )
                data = redacted_source(runner.cfg).encode() if is_private else path.read_bytes()
                if 'backend' in (self.backend_args or ()):  # which may map a plain path too
                    fileio.put(data, name, backend_args=self.backend_args)
                else:
                    put(data, name, self.backend_args)
                if not (self.keep_local or is_private):
                    path.unlink()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._json_lines.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            'mark': self._json_lines.mark(),
            'logged_iter': self._logged_iter,
            'epoch_steps': self._epoch_steps,
            'epoch_sums': self._epoch_sums,
            'epoch_counts': self._epoch_counts,
            'epoch_samples': self._epoch_samples,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_mark = state['mark'] or FilePosition(folder='', size_bytes=0)
        if not self._began:
            self._json_lines.resumed_at = self._loaded_mark
        self._logged_iter, self._epoch_steps = state['logged_iter'], state['epoch_steps']
        self._epoch_sums = dict(state['epoch_sums'])
        by_steps = dict.fromkeys(self._epoch_sums, self._epoch_steps)
        self._epoch_counts = dict(state.get('epoch_counts', by_steps))
        self._epoch_samples = state.get('epoch_samples', 0.0)
