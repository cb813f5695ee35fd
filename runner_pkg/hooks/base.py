"""The base class of hooks, and the part of a runner that they may rely on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from mmengine.hooks import Hook as StockHook


class RunnerLike(Protocol):
    """What both our Runner and mmengine's offer.

    Our Runner adds `timeline`, `loss`, `phase`, `halt` and `request_save`. A hook that must also
    run on mmengine's reaches those with `getattr`.
    """

    message_hub: Any
    logger: Any
    visualizer: Any
    log_processor: Any
    cfg: Any
    iter: int
    epoch: int
    max_iters: int
    max_epochs: int
    model: Any
    param_schedulers: Any
    optim_wrapper: Any
    train_dataloader: Any
    val_dataloader: Any
    test_dataloader: Any
    train_loop: Any
    val_loop: Any
    test_loop: Any
    work_dir: str
    timestamp: str
    log_dir: str
    experiment_name: str
    seed: int
    world_size: int
    _train_loop: Any
    _resume: bool
    _log_dir: str

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None: ...

    def register_hook(self, hook: Any, priority: str | int | None = None) -> None: ...


class Hook(StockHook):  # type: ignore[misc]
    """mmengine's hook points, and `on_exception`.

    A hook that defines `state_dict` and `load_state_dict` keeps its state across a resume.
    """

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        """Called in place of `after_run` when an error or a signal ends the run."""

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
