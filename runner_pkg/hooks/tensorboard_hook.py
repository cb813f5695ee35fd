"""Writes a run's curves, histograms and graph for TensorBoard."""

import contextlib
import io
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from runner_pkg.compat.optim import wrappers_of
from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.files import make_folder, path_argument
from runner_pkg.hooks.base import RunnerLike, train_module_of
from runner_pkg.hooks.sink_hook import SinkHook
from runner_pkg.logs.sinks.tensorboard import TensorboardSink
from runner_pkg.loops.side_pass import (
    arguments_for,
    bare_model,
    is_lazy,
    require_whole,
    undisturbed,
)
from runner_pkg.loops.tensor_call import TensorCall
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class TensorboardHook(SinkHook):
    """Writes curves for TensorBoard.

    Args:
        log_dir: Each run gets a folder in it, and goes on there when it is resumed.
        interval: Steps between points. A point is the mean over those steps.
        histogram_interval: Steps between histograms of weights and gradients. With 0 there are
            none.
        graph: Whether to trace the model on the first batch.
    """

    def __init__(
        self,
        *,
        log_dir: str = 'tensorboard',
        interval: int = 10,
        histogram_interval: int = 0,
        graph: bool = True,
    ) -> None:
        self.log_dir = path_argument('log_dir', log_dir)
        self._sink = TensorboardSink(self.log_dir)
        super().__init__(self._sink, interval)
        self._histograms = Trigger(whole_number('histogram_interval', histogram_interval, least=0))
        self.graph = graph
        self._graph_due = False
        self._gradients_due: set[int] = set()
        self._handles: list[RemovableHandle] = []

    def before_train(self, runner: RunnerLike) -> None:
        if comm.rank() == 0:
            make_folder('log_dir', Path(runner.work_dir, self.log_dir).absolute())
        super().before_train(runner)
        if self._sink.files is None:
            return
        self._graph_due = self.graph and not self._sink.files.has_graph
        if self._histograms.interval:
            # By the end of a step the gradients are gone, so they are read as it applies them.
            self._handles = [
                optimizer.register_step_pre_hook(lambda used, *_: self._gradients(runner, used))
                for optimizer in _optimizers(runner)
            ]

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        if self._graph_due and not is_lazy(bare_model(train_module_of(runner))):
            self._graph_due = False
            self._write_graph(runner, data_batch)
        if self._handles and self._histograms.due(runner.iter + 1, runner.max_iters):
            self._gradients_due = set(map(id, _optimizers(runner)))

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        done = runner.iter + 1
        if self._sink.files is not None and self._histograms.due(done, runner.max_iters):
            with self.never_fatal(runner, 'write histograms'):
                for name, weight in bare_model(train_module_of(runner)).named_parameters():
                    self._sink.files.histogram(f'weights/{name}', weight, done)

    def after_run(self, runner: RunnerLike) -> None:
        while self._handles:
            self._handles.pop().remove()
        super().after_run(runner)

    def _gradients(self, runner: RunnerLike, optimizer: Optimizer) -> None:
        if self._sink.files is None or id(optimizer) not in self._gradients_due:
            return
        self._gradients_due.remove(id(optimizer))
        own = {id(weight) for group in optimizer.param_groups for weight in group['params']}
        with self.never_fatal(runner, 'write histograms'):
            for name, weight in bare_model(train_module_of(runner)).named_parameters():
                if id(weight) in own and weight.grad is not None:
                    self._sink.files.histogram(f'gradients/{name}', weight.grad, runner.iter + 1)

    def _write_graph(self, runner: RunnerLike, batch: Any) -> None:
        model = bare_model(train_module_of(runner))
        with self.never_fatal(runner, 'draw the graph (graph=False skips it)'), undisturbed(model):
            require_whole(model)
            call = TensorCall(model, *arguments_for(train_module_of(runner), batch))
            # add_graph prints an error in full before it raises it.
            with contextlib.redirect_stdout(io.StringIO()):
                if self._sink.files is not None:
                    self._sink.files.writer.add_graph(call, call.example(), use_strict_trace=False)


def _optimizers(runner: RunnerLike) -> list[Optimizer]:
    return [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
