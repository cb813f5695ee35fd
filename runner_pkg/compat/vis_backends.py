"""mmengine's back ends. Those for W&B and MLflow take `close()` to be the end of the process."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO

from mmengine.config import Config
from mmengine.fileio.handlers.json_handler import set_default
from mmengine.visualization import (
    BaseVisBackend,
    LocalVisBackend,
    MLflowVisBackend,
    Visualizer,
    WandbVisBackend,
)

from runner_pkg.compat.patching import replaced, wrapping

_ENCODER = json.JSONEncoder(default=set_default)


class QuickLocalBackend(LocalVisBackend):  # type: ignore[misc]
    """It writes the same files. mmengine's encodes in Python, and opens a file for each line."""

    def __init__(self, save_dir: str) -> None:
        super().__init__(save_dir)
        self._files: dict[str, BinaryIO] = {}

    def _dump(self, value_dict: dict[str, Any], file_path: str, file_format: str) -> None:
        if file_path not in self._files:
            self._files[file_path] = open(file_path, 'ab', buffering=0)  # noqa: SIM115
        self._files[file_path].write(f'{_ENCODER.encode(value_dict)}\n'.encode())

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class _ImageListener(BaseVisBackend):  # type: ignore[misc]
    experiment = None

    def __init__(self, listener: Callable[[str, Any], None]) -> None:
        super().__init__('')
        self._listener = listener

    def _init_env(self) -> None:
        pass

    def add_image(self, name: str, image: Any, step: int = 0, **kwargs: Any) -> None:
        self._listener(name, image)


def hand_images_to(listener: Callable[[str, Any], None], visualizer: Visualizer) -> None:
    visualizer._vis_backends['runner_pkg'] = _ImageListener(listener)


def _backends(visualizer: Visualizer, kind: type) -> list[Any]:
    return [each for each in visualizer._vis_backends.values() if isinstance(each, kind)]


def reopen(visualizer: Visualizer) -> None:
    """So that `test()` after `train()` goes on in the same run."""
    for backend in _backends(visualizer, MLflowVisBackend):
        if run_id := vars(backend).pop('_closed_run', None):
            backend._mlflow.start_run(run_id)


def add_config(visualizer: Visualizer, config: Config) -> None:
    """W&B's back end also uploads every Python file under the working directory."""
    with ExitStack() as stack:
        for backend in _backends(visualizer, WandbVisBackend):
            run = backend.experiment.run
            stack.enter_context(replaced(run, log_code=partial(run.log_code, exclude_fn=_unsent)))
        visualizer.add_config(config)


def _unsent(path: str, root: str) -> bool:
    """A run's config.py with secrets, which only its owner can read; and W&B's own files, which
    may still be growing."""
    is_private = os.path.basename(path) == 'config.py' and not os.stat(path).st_mode & 0o044
    return is_private or bool({'wandb', '.wandb'} & set(os.path.relpath(path, root).split(os.sep)))


def close(visualizer: Visualizer, work_dir: str) -> None:
    with ExitStack() as stack:
        for backend in _backends(visualizer, WandbVisBackend):
            if hasattr(backend, '_wandb'):
                stack.enter_context(_closing_wandb(backend))
        for backend in _backends(visualizer, MLflowVisBackend):
            if hasattr(backend, '_mlflow'):
                stack.enter_context(_closing_mlflow(backend, work_dir))
        visualizer.close()


@contextmanager
def _closing_wandb(backend: Any) -> Iterator[None]:
    """Its next use calls `wandb.init` again."""
    wandb = backend._wandb
    if wandb.run:
        backend._init_kwargs.update(id=wandb.run.id, resume='allow')
    yield
    del backend._wandb
    backend._env_initialized = False


@contextmanager
def _closing_mlflow(backend: Any, work_dir: str) -> Iterator[None]:
    """It uploads the files of its config's `work_dir`, and has no config in a lone test."""
    run = backend._mlflow.active_run()
    backend._closed_run = run and run.info.run_id
    with (
        replaced(backend, cfg=Config({'work_dir': work_dir})),
        wrapping(backend._mlflow, 'log_artifact', partial(_only_what_may_go, work_dir)),
    ):
        yield


def _only_what_may_go(work_dir: str, upload: Callable[..., None]) -> Callable[..., None]:
    def checked(path: str, *more: Any) -> None:
        if not _unsent(path, work_dir):
            upload(path, *more)

    return checked
