"""Writes a run's curves, histograms and graph for TensorBoard."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner_pkg.compat import wrappers_of
from runner_pkg.config.values import whole_number
from runner_pkg.data.batches import count_samples
from runner_pkg.distributed import comm
from runner_pkg.filesystem.outputs import make_folder, path_argument, under_work_dir
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.logs.values import peak_memory_mb, scalars_of, train_values
from runner_pkg.loops.triggers import Trigger
from runner_pkg.models.side_pass import (
    arguments_for,
    bare_model,
    is_lazy,
    require_whole,
    undisturbed,
)
from runner_pkg.models.tensor_call import TensorCall
from runner_pkg.profiling.ranges import timeline_of
from runner_pkg.registry import HOOKS

if TYPE_CHECKING:
    from runner_pkg.logs.event_files import EventFiles


@HOOKS.register_module()
class TensorboardHook(Hook):
    """Curves every `interval` steps, and histograms every `histogram_interval` (0 for none).

    Each run writes to a folder of its own in `log_dir`, and goes on there when it is resumed.
    """

    priority = 'BELOW_NORMAL'

    def __init__(
        self,
        *,
        log_dir: str = 'tensorboard',
        interval: int = 10,
        histogram_interval: int = 0,
        graph: bool = True,
    ) -> None:
        self.log_dir = path_argument('log_dir', log_dir)
        self._curves = Trigger(whole_number('interval', interval), at_end=True)
        self._histograms = Trigger(whole_number('histogram_interval', histogram_interval, least=0))
        self.graph = graph
        self._run_name: str | None = None
        self._files: EventFiles | None = None
        self._graph_due = False
        self._gradients_due: set[int] = set()
        self._handles: list[Any] = []
        self._steps = self._samples = 0
        self._totals_s: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {'run_name': self._run_name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_name = state['run_name']

    def before_train(self, runner: RunnerLike) -> None:
        self._steps = self._samples = 0
        self._totals_s = _timeline(runner)
        self._open(runner, resume_at=runner.iter)
        if self._files is None:
            return
        self._graph_due = self.graph and not self._files.has_graph
        if self._histograms.interval:
            # By the end of a step the gradients are gone, so they are read as it applies them.
            self._handles = [
                optimizer.register_step_pre_hook(lambda used, *_: self._gradients(runner, used))
                for optimizer in _optimizers(runner)
            ]

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        if self._graph_due and not is_lazy(bare_model(runner)):
            self._graph_due = False
            self._write_graph(runner, data_batch)
        if self._handles and self._histograms.due(runner.iter + 1, runner.max_iters):
            self._gradients_due = set(map(id, _optimizers(runner)))

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        done = runner.iter + 1
        self._steps += 1
        self._samples += count_samples(data_batch) or 0
        if self._curves.due(done, runner.max_iters):
            self._write(runner, self._window(runner), done)
        if self._files is not None and self._histograms.due(done, runner.max_iters):
            with self.never_fatal(runner, 'write histograms'):
                for name, weight in bare_model(runner).named_parameters():
                    self._files.histogram(f'weights/{name}', weight, done)

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        self._write_metrics(runner, 'val', metrics)

    def after_test_epoch(
        self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self._write_metrics(runner, 'test', metrics)

    def before_save_checkpoint(self, runner: RunnerLike, checkpoint: dict[str, Any]) -> None:
        # A resume never returns to these steps, so a kill must not lose them.
        if self._files is not None:
            with self.never_fatal(runner, 'write events'):
                self._files.writer.flush()

    def after_run(self, runner: RunnerLike) -> None:
        while self._handles:
            self._handles.pop().remove()
        files, self._files = self._files, None
        if files is not None:
            with self.never_fatal(runner, 'write events'):
                files.writer.close()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self.after_run(runner)

    def _open(self, runner: RunnerLike, resume_at: int | None) -> None:
        if comm.rank() != 0:
            return
        root = under_work_dir(runner, self.log_dir)
        if resume_at is not None:
            make_folder('log_dir', root)
        with self.never_fatal(runner, 'write events'):
            from runner_pkg.logs.event_files import EventFiles

            self._run_name = self._run_name or _run_name(root, runner.timestamp, bool(resume_at))
            self._files = EventFiles(root / self._run_name, resume_at)

    def _window(self, runner: RunnerLike) -> dict[str, float]:
        """The values of the steps since the last call. Every rank takes part in their means."""
        steps, samples, self._steps, self._samples = self._steps, self._samples, 0, 0
        values = {f'train/{key}': value for key, value in train_values(runner, steps).items()}
        if step_s := values.get('train/time'):
            values['speed/steps_per_s'] = 1 / step_s
            if samples:
                values['speed/samples_per_s'] = samples * runner.world_size / (steps * step_s)
        values['memory/peak_mb'] = peak_memory_mb()
        before_s, self._totals_s = self._totals_s, _timeline(runner)
        for phase, total_s in self._totals_s.items():
            values[f'timeline/{phase}'] = (total_s - before_s.get(phase, 0)) / steps
        return values

    def _write(self, runner: RunnerLike, values: Mapping[str, float], step: int) -> None:
        if self._files is not None:
            with self.never_fatal(runner, 'write events'):
                self._files.scalars(values, step)

    def _write_metrics(
        self, runner: RunnerLike, phase: str, metrics: Mapping[str, Any] | None
    ) -> None:
        if self._files is None:
            self._open(runner, resume_at=None)
        values = {f'{phase}/{key}': value for key, value in scalars_of(metrics).items()}
        self._write(runner, values, runner.iter)

    def _gradients(self, runner: RunnerLike, optimizer: Any) -> None:
        if self._files is None or id(optimizer) not in self._gradients_due:
            return
        self._gradients_due.remove(id(optimizer))
        own = {id(weight) for group in optimizer.param_groups for weight in group['params']}
        with self.never_fatal(runner, 'write histograms'):
            for name, weight in bare_model(runner).named_parameters():
                if id(weight) in own and weight.grad is not None:
                    self._files.histogram(f'gradients/{name}', weight.grad, runner.iter + 1)

    def _write_graph(self, runner: RunnerLike, batch: Any) -> None:
        model = bare_model(runner)
        with self.never_fatal(runner, 'draw the graph (graph=False skips it)'), undisturbed(model):
            require_whole(model)
            call = TensorCall(model, *arguments_for(runner, batch))
            # add_graph prints an error in full before it raises it.
            with contextlib.redirect_stdout(io.StringIO()):
                if self._files is not None:
                    self._files.writer.add_graph(call, call.example(), use_strict_trace=False)


def _run_name(root: Path, timestamp: str, resumed: bool) -> str:
    """mmengine's Runner keeps no hook state, so a run that it resumes takes the newest folder."""
    earlier = sorted(path.parent.name for path in root.glob('*/events.out.tfevents.*'))
    if resumed and earlier:
        return earlier[-1]
    return timestamp if timestamp not in earlier else f'{timestamp}_{len(earlier)}'


def _timeline(runner: RunnerLike) -> dict[str, float]:
    timeline = timeline_of(runner)
    return {} if timeline is None else timeline.totals()


def _optimizers(runner: RunnerLike) -> list[Any]:
    return [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
