"""The text log and the JSON lines."""

import os
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from mmengine import fileio
from mmengine.dataset import InfiniteSampler

from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import count_samples, length_of
from runner_pkg.data.seeking import batch_size_of, sampler_of
from runner_pkg.distributed import comm
from runner_pkg.filesystem import files
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.logs.records import Records
from runner_pkg.logs.redact import redact_text
from runner_pkg.logs.values import peak_memory_mb, scalars_of, train_values
from runner_pkg.registry import HOOKS
from runner_pkg.state.store import is_remote

_QUIET_S = 0.05


def _batch_sizes(loader: Any) -> tuple[float, int]:
    """The size of a batch, or 0 if the loader does not say, and how much the last one lacks."""
    size, batches, sampler = batch_size_of(loader) or 0, length_of(loader), sampler_of(loader)
    samples = None if isinstance(sampler, InfiniteSampler) else length_of(sampler)
    return size, max(0, size * batches - samples) if batches and samples else 0


def _clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    return f'{minutes // 60}:{minutes % 60:02}:{second:02}'


@HOOKS.register_module()
class LoggerHook(Hook):
    """Logs every `interval` steps, and after each epoch, validation and test.

    `interval_exp_name` is accepted for mmengine's configs; the run's name is logged once.
    """

    priority = 'BELOW_NORMAL'
    light = True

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
        self._records: Records | None = None
        self._resumed_mark: dict[str, Any] | None = None
        self._began = False
        self._logged_iter = self._epoch_steps = 0
        self._backlog: list[tuple[int, int, int, dict[str, float], float, float | None]] = []
        self._quiet_until = 0.0
        self._epoch_sums: dict[str, float] = {}

    def before_run(self, runner: RunnerLike) -> None:
        if self.out_dir and not is_remote(self.out_dir):
            files.check_writable(self.out_dir, 'LoggerHook out_dir')
        self._records = Records(runner.log_dir) if comm.rank() == 0 else None
        self._runner = runner
        self._forwards = bool(runner.cfg.get('visualizer'))
        processor = runner.cfg.get('log_processor')
        self._window = processor.get('window_size') if isinstance(processor, dict) else None
        self._digits = runner.log_processor.num_digits

    def before_train(self, runner: RunnerLike) -> None:
        self._began = True
        self._by_epoch = getattr(runner, 'by_epoch', runner.log_processor.by_epoch)
        self._length = length_of(runner.train_dataloader) if self._by_epoch else runner.max_iters
        self._samples, self._short_by = _batch_sizes(runner.train_dataloader)
        if self._short_by and not self._by_epoch:
            self._samples -= self._short_by / len(runner.train_dataloader)
        if self._resumed_mark is None:
            self._logged_iter = runner.iter
        elif self._records:
            self._records.rewind(self._resumed_mark)
        self._resumed_mark = None
        hub = runner.message_hub
        if hasattr(hub, 'keep_at_least'):
            whole = any(
                each.get('window_size') == 'epoch' for each in runner.log_processor.custom_cfg
            )
            hub.keep_at_least(max(self.interval, (self._length or 0) * whole))

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        done = batch_idx + 1
        if done % self.interval == 0 or (
            done == self._length
            and (not self.ignore_last or done <= self.interval or not self._by_epoch)
        ):
            self._log_window(runner, done, data_batch)

    def _take_window(self, runner: RunnerLike, step: int) -> dict[str, float]:
        steps, self._logged_iter = step - self._logged_iter, step
        values = train_values(runner, steps)
        self._epoch_steps += steps
        sums = self._epoch_sums
        for key, value in values.items():
            sums[key] = sums.get(key, 0.0) + value * steps
        return values

    def _log_window(self, runner: RunnerLike, done: int, batch: Any) -> None:
        step, epoch = runner.iter + 1, runner.epoch + 1
        self._samples = self._samples or count_samples(batch) or 0
        samples = self._mean_samples(step - self._logged_iter, done == self._length)
        values = self._take_window(runner, step)
        if self._window:
            values = train_values(runner, self._window)
        if runner.log_processor.custom_cfg:
            values.update(self._custom(runner, done))
        if self._records is None:
            return
        if self._forwards:
            self._forward(runner, 'train', {**values, 'epoch': epoch, 'iter': step}, step)
        eta_s = runner.message_hub.get_info('eta')
        self._backlog.append((step, epoch, done, values, samples, eta_s))
        # Windows that come faster than anyone reads are written together, at a third of the cost.
        if perf_counter() < self._quiet_until:
            runner.logger.deferred = self._write_backlog
        else:
            self._write_backlog()

    def _mean_samples(self, steps: int, ends_epoch: bool) -> float:
        """Samples in a step, on one rank. An epoch's last batch may be short."""
        return self._samples - self._short_by * (ends_epoch and self._by_epoch) / steps

    def _write_backlog(self) -> None:
        runner, backlog, self._backlog = self._runner, self._backlog, []
        if not backlog or self._records is None:
            return
        lines, records, memory_mb, epochs = [], [], peak_memory_mb(), runner.max_epochs
        for step, epoch, done, values, samples, eta_s in backlog:
            records.append(self._record('train', step, epoch, values, samples, memory_mb, eta_s))
            title = f'Epoch {epoch}/{epochs}' if self._by_epoch else 'Step'
            lines.append(f'{title} [{done}/{self._length}]  {self._text(values, records[-1])}')
        self._records.write(*records)
        runner.logger.info('\n'.join(lines), extra={'stamp_each_line': True})
        if hasattr(runner.logger, 'deferred'):
            self._quiet_until = perf_counter() + _QUIET_S

    def _record(
        self,
        kind: str,
        step: int,
        epoch: int,
        values: dict[str, float],
        samples: float,
        memory_mb: float,
        eta_s: float | None,
    ) -> dict[str, Any]:
        step_s, ranks = values.get('time'), self._runner.world_size
        return {
            'format': 1,
            'kind': kind,
            'iter': step,
            'epoch': epoch,
            **values,
            'samples_per_s': samples * ranks / step_s if samples and step_s else None,
            'memory_mb': memory_mb,
            'eta_s': eta_s,
        }

    def _text(self, values: dict[str, float], record: dict[str, Any]) -> str:
        digits = self._digits
        parts = [
            f'{key}: {value:.3e}' if key.endswith('lr') else f'{key}: {value:.{digits}f}'
            for key, value in values.items()
        ]
        if record['samples_per_s']:
            parts.append(f'samples/s: {record["samples_per_s"]:.0f}')
        parts.append(f'memory: {record["memory_mb"]:.0f} MB')
        if record['eta_s'] is not None:
            parts.append(f'eta: {_clock(record["eta_s"])}')
        return '  '.join(parts)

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

    def _forward(self, runner: RunnerLike, phase: str, values: dict[str, Any], step: int) -> None:
        if runner.log_processor.log_with_hierarchy:
            values = {k if k in ('epoch', 'iter') else f'{phase}/{k}': v for k, v in values.items()}
        runner.visualizer.add_scalars(values, step=step, file_path=f'{runner.timestamp}.json')

    def after_train_epoch(self, runner: RunnerLike) -> None:
        self._write_backlog()
        if runner.iter > self._logged_iter:
            self._take_window(runner, runner.iter)
        steps, sums = self._epoch_steps, self._epoch_sums
        self._epoch_steps, self._epoch_sums = 0, {}
        if steps and self._by_epoch and self._records:
            values = {key: total / steps for key, total in sums.items()}
            samples, eta_s = self._mean_samples(steps, True), runner.message_hub.get_info('eta')
            place = ('epoch', runner.iter, runner.epoch + 1)
            record = self._record(*place, values, samples, peak_memory_mb(), eta_s)
            runner.logger.info(f'Epoch {runner.epoch + 1} done  {self._text(values, record)}')
            self._records.write(record)

    def _before_epoch(self, runner: RunnerLike, mode: str = 'train') -> None:
        self._eval_began = self._eval_logged = perf_counter()

    def after_val_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """A sign of life in a long evaluation."""
        if (batch_idx + 1) % self.interval == 0 and perf_counter() - self._eval_logged > 5:
            self._eval_logged = perf_counter()
            runner.logger.info(f'Evaluating [{batch_idx + 1} batches]')

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: RunnerLike, metrics: Any = None) -> None:
        self._log_metrics(runner, 'val', metrics or {})

    def after_test_epoch(self, runner: RunnerLike, metrics: Any = None) -> None:
        self._log_metrics(runner, 'test', metrics or {})

    def _log_metrics(self, runner: RunnerLike, phase: str, metrics: dict[str, Any]) -> None:
        if self._records is None:
            return
        self._write_backlog()
        trains = runner._train_loop is not None and not isinstance(runner._train_loop, dict)
        epoch, step = (runner.epoch, runner.iter) if trains else (0, 0)
        scalars, seconds = scalars_of(metrics), perf_counter() - self._eval_began
        shown = {**metrics, **{key: f'{value:.{self._digits}f}' for key, value in scalars.items()}}
        text = '  '.join(f'{key}: {value}' for key, value in shown.items())
        title = (
            'Test' if phase == 'test' else f'Validation at step {step}' if step else 'Validation'
        )
        runner.logger.info(f'{title}  {text}  ({seconds:.1f} s)')
        place = {'format': 1, 'kind': phase, 'iter': step, 'epoch': epoch, 'duration_s': seconds}
        self._records.write({**place, **metrics, **scalars, **place})
        if self._forwards:
            by_epoch = self.log_metric_by_epoch and runner.log_processor.by_epoch
            self._forward(runner, phase, scalars, epoch if by_epoch else step)

    def after_run(self, runner: RunnerLike) -> None:
        if self._records is None:
            return
        self._write_backlog()
        self._records.close()
        if not self.out_dir:
            return
        target = os.path.join(self.out_dir, os.path.basename(runner.work_dir), runner.timestamp)
        runner.logger.info(f'Copying the logs to {redact_text(target)}.')
        for path in sorted(Path(runner.log_dir).rglob('*')):
            if path.is_file() and path.name.endswith(self.out_suffix):
                name = os.path.join(target, path.relative_to(runner.log_dir))
                fileio.put(path.read_bytes(), name, backend_args=self.backend_args)
                if not self.keep_local:
                    path.unlink()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        if self._records:
            self._write_backlog()
            self._records.close()

    def state_dict(self) -> dict[str, Any]:
        if self._backlog:
            self._write_backlog()
        return {
            'mark': self._resumed_mark or (self._records.mark() if self._records else None),
            'logged_iter': self._logged_iter,
            'epoch_steps': self._epoch_steps,
            'epoch_sums': self._epoch_sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._began:
            self._resumed_mark = state['mark'] or {'folder': '', 'size_bytes': 0}
        self._logged_iter, self._epoch_steps = state['logged_iter'], state['epoch_steps']
        self._epoch_sums = dict(state['epoch_sums'])
