"""The base class of hooks, and the part of a runner that they may rely on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from mmengine.config import Config
from mmengine.hooks import Hook as StockHook
from mmengine.logging import MessageHub, MMLogger
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, LogProcessor
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import DataLoader

from runner_pkg.compat.optim import Schedulers
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import Device
from runner_pkg.errors import StepError
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state.saving import SaveRequest, point_and_prune
from runner_pkg.timer import Timeline

if TYPE_CHECKING:
    from runner_pkg.runner import Runner

Method = TypeVar('Method', bound=Callable[..., None])


class RunnerLike(Protocol):
    """What both our Runner and mmengine's offer.

    A hook that must also run on mmengine's reaches all else with `getattr`.
    """

    message_hub: MessageHub
    logger: MMLogger
    log_processor: LogProcessor
    cfg: Config
    model: nn.Module
    param_schedulers: Schedulers
    optim_wrapper: OptimWrapper
    train_dataloader: DataLoader[Any]
    val_dataloader: DataLoader[Any]
    test_dataloader: DataLoader[Any]
    train_loop: BaseLoop
    val_loop: BaseLoop
    test_loop: BaseLoop
    work_dir: str
    timestamp: str
    log_dir: str
    experiment_name: str
    seed: int
    world_size: int
    _train_loop: BaseLoop
    _resume: bool
    _log_dir: str

    @property
    def visualizer(self) -> Visualizer: ...

    @property
    def iter(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def max_iters(self) -> int: ...

    @property
    def max_epochs(self) -> int: ...

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None: ...

    def register_hook(self, hook: Any, priority: str | int | None = None) -> Any: ...


def _empty(method: Method) -> Method:
    """Marks a stage that does nothing, so that a hook which leaves it so is never called there."""
    vars(method)['is_empty_stage'] = True
    return method


class Hook(StockHook):  # type: ignore[misc]
    """The base class of hooks. It has mmengine's stages, and more that only our Runner calls.

    A hook that defines `state_dict` and `load_state_dict` keeps its state across a resume.

    Example:
        >>> class StopEarly(Hook):
        ...     def after_val_epoch(self, runner, metrics=None):
        ...         if metrics['loss'] < 0.1:
        ...             runner.halt('the loss is low enough', save=True)
    """

    # The phase of the timeline that its time goes to, in place of `hook:<class>`.
    timeline_phase: str | None = None
    # Whether it gives the device no work. It holds only for the class that sets it.
    host_only = False
    # Whether the replay of a failure calls it. None: only if the failure does not come without it.
    replayed: bool | None = None

    @_empty
    def before_build(self, runner: 'Runner') -> None:
        """The runner is about to build parts: in its constructor, and first thing in `train()`."""

    @_empty
    def after_build(self, runner: 'Runner') -> None:
        """They are built, or that has failed."""

    @_empty
    def before_steps(self, runner: 'Runner') -> None:
        """After `before_train`, and again after going back. All state is restored by now."""

    @_empty
    def before_update(self, runner: 'Runner') -> None:
        """Before each real update. The gradients are whole and unscaled, and not yet clipped."""

    @_empty
    def after_update(self, runner: 'Runner') -> None:
        """After each real update, while the gradients are still there."""

    @_empty
    def between_steps(self, runner: 'Runner') -> None:
        """After each step and each epoch, once the counters have moved on. The state is whole."""

    @_empty
    def on_tick(self, runner: 'Runner') -> None:
        """Between steps, a few times a second. Ranks do not tick together."""

    @_empty
    def on_sync(self, runner: 'Runner') -> None:
        """On all ranks at once, soon after one has called `runner.stopper.request_sync()`."""

    @_empty
    def on_load_error(self, runner: 'Runner', loader: ResumableLoader, error: Exception) -> None:
        """A batch did not load. The error goes on unless a hook calls `loader.retry_batch()`."""

    @_empty
    def on_bad_step(self, runner: 'Runner', error: StepError) -> None:
        """On all ranks, after a NaN. The error goes on unless a hook rewinds the run."""

    @_empty
    def after_going_back(self, runner: 'Runner') -> None:
        """The run is back at `runner.iter`, and the later steps will come again."""

    @_empty
    def on_exception(self, runner: 'Runner', exception: BaseException) -> None:
        """Called in place of `after_run` when an error or a signal ends the run."""

    @_empty
    def after_failure(self, runner: 'Runner', exception: BaseException) -> None:
        """Called after `on_exception`, once the diagnosis and `failure.json` are written."""

    @contextmanager
    def never_fatal(self, runner: RunnerLike, what: str) -> Iterator[None]:
        """Turn a failure of side work into a warning, given once for each `what`."""
        try:
            yield
        except Exception as error:
            warned: set[str] = getattr(self, '_warned', set())
            if what not in warned:
                self._warned = warned | {what}
                reason = str(error).strip().split('\n')[0]
                runner.logger.warning(
                    f'{type(self).__name__} could not {what}: {type(error).__name__}: {reason}'
                )


# What our hooks need from a runner of either kind


def is_training(runner: RunnerLike) -> bool:
    """mmengine's Runner has no `phase`; its train loop stays a dict until it trains."""
    phase = getattr(runner, 'phase', None)
    if isinstance(phase, str):
        return phase == 'train'
    return not isinstance(runner._train_loop, dict | None)


def progress_of(runner: RunnerLike) -> tuple[int, int]:
    """The epochs and the steps done. Asking mmengine's Runner for them would build its loop."""
    return (0, 0) if isinstance(runner._train_loop, dict | None) else (runner.epoch, runner.iter)


def loader_of(loop: BaseLoop) -> Any:
    """A loop over several loaders, such as mmagic's, has none until it runs."""
    return getattr(loop, 'dataloader', None)


def timeline_of(runner: RunnerLike) -> Timeline | None:
    """mmengine's Runner has none, unless DiagnosisHook has given it one."""
    timeline = getattr(runner, 'timeline', None)
    return timeline if isinstance(timeline, Timeline) else None


def mark_profiled(runner: RunnerLike, on: bool) -> None:
    """Keep the steps between `on` and off out of the diagnosis and the ETA."""
    if timeline := timeline_of(runner):
        timeline.set_profiled(on)


def train_module_of(runner: RunnerLike) -> TrainModule:
    """The runner's model and loss, and with no optimizer."""
    return TrainModule(runner.model, Device.of(runner.model).place, getattr(runner, 'loss', None))


def ask_for_save(runner: RunnerLike, request: SaveRequest, *, by_epoch: bool) -> None:
    """Our Runner saves in the background, after this stage. mmengine's saves here and now."""
    if hasattr(runner, 'request_save'):
        runner.request_save(request)
        return
    runner.save_checkpoint(
        *os.path.split(request.path),
        save_optimizer=request.optimizer,
        save_param_scheduler=request.schedulers and runner.param_schedulers is not None,
        meta=dict(request.meta),
        by_epoch=by_epoch,
        backend_args=request.backend_args,
    )
    if comm.rank() == 0:
        point_and_prune(request, Path(runner.work_dir))
