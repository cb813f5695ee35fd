"""Saves the trained model in a form that runs without its source."""

import copy
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runner_pkg.compat.hooks import averaged_weights
from runner_pkg.compat.modules import pytree, uncompiled
from runner_pkg.data.batches import count_samples
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.files import make_folder, path_argument
from runner_pkg.hooks.base import Hook, RunnerLike, train_module_of
from runner_pkg.loops.side_pass import arguments_for, bare_model, require_whole, undisturbed
from runner_pkg.loops.tensor_call import TensorCall, only_tensors
from runner_pkg.registry import HOOKS
from runner_pkg.state.sources import HUB_FILES

_DEFAULT_PATHS = {
    'export': 'model.pt2',
    'trace': 'model.pt',
    'script': 'model.pt',
    'pretrained': 'pretrained',
}
Tensors = tuple[torch.Tensor, ...]


def _is_free_or_a_model(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = {each.name for each in folder.iterdir()}
    return not names or bool(names & {*HUB_FILES, 'diffusion_pytorch_model.safetensors'})


@HOOKS.register_module()
class ExportHook(Hook):
    """Exports the model when training ends, and checks the file against the model.

    Args:
        format: 'export' for `torch.export`, 'trace' or 'script' for TorchScript, or 'pretrained'
            for `from_pretrained`.
        path: The file or folder: by default 'model.pt2', 'model.pt' or 'pretrained'.
        dynamic_batch: Whether the file must take any batch size.
        omit: Keys of a dict batch not to pass to the model, such as `['labels']`.
        tolerance: The relative and absolute difference that the check allows.
        module: The path of a part to export alone, such as 'unet'. Its inputs are those of its
            first call in training.
    """

    # After the hooks that load the best weights when training ends.
    priority = 'LOWEST'
    replayed = False

    def __init__(
        self,
        *,
        format: str = 'export',
        path: str | None = None,
        dynamic_batch: bool = True,
        omit: Sequence[str] = (),
        tolerance: float = 1e-4,
        module: str | None = None,
    ) -> None:
        if format not in tuple(_DEFAULT_PATHS):
            raise ConfigError(f'format cannot be {format!r}.{suggest(format, _DEFAULT_PATHS)}')
        if format in ('trace', 'script') and not hasattr(torch.jit, format):
            raise ConfigError(f"torch {torch.__version__} has no TorchScript. Set format='export'.")
        self.format = format
        self.path = path_argument('path', _DEFAULT_PATHS[format] if path is None else path)
        if format == 'export' and self.path.suffix != '.pt2':
            raise ConfigError(f"path must end in .pt2 with format='export', not {path!r}.")
        if not isinstance(omit, list | tuple):
            raise ConfigError(f"omit must be a list of keys, such as ['labels'], not {omit!r}.")
        if not isinstance(tolerance, int | float) or not tolerance >= 0:
            raise ConfigError(f'tolerance must be a number from 0 up, not {tolerance!r}.')
        self.dynamic_batch = dynamic_batch
        self.omit = tuple(omit)
        self.tolerance = tolerance
        self.module = module
        self._batch: Any = None
        self._inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # of `module`
        self._listening: RemovableHandle | None = None

    def _part(self, runner: RunnerLike) -> nn.Module:
        model = bare_model(train_module_of(runner))
        parts = dict(model.named_modules(remove_duplicate=False))
        if (path := self.module or '') not in parts:
            hint = suggest(path, filter(None, parts))
            raise ConfigError(f"ExportHook: the model has no part '{path}'.{hint}")
        return uncompiled(parts[path])

    def _note_inputs(self, part: nn.Module, *inputs: Any) -> None:
        def copied(tensor: torch.Tensor) -> torch.Tensor:
            kind, own = tensor.device.type, next(part.parameters(), torch.empty(0)).dtype
            is_cast = torch.is_autocast_enabled(kind) and tensor.is_floating_point()
            return tensor.detach().to(own if is_cast else tensor.dtype, copy=True)

        if self._inputs is None:
            self._inputs = pytree.tree_map_only(torch.Tensor, copied, inputs)

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening.remove()
            self._listening = None

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._stop_listening()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self._stop_listening()

    def before_train(self, runner: RunnerLike) -> None:
        self._timestamp = runner.timestamp
        path = Path(runner.work_dir, self.path).absolute()
        make_folder('path', path.parent)
        peers = (hook for hook in getattr(runner, 'hooks', ()) if isinstance(hook, ExportHook))
        if sum(hook.path == self.path for hook in peers) > 1:
            raise ConfigError(f'ExportHook: two of them would write {self.path}. Give each a path.')
        model = self._part(runner)
        if self.format == 'pretrained':
            if not hasattr(model, 'save_pretrained'):
                raise ConfigError(
                    "ExportHook: format='pretrained' needs a model with save_pretrained, and "
                    f'{type(model).__name__} has none.'
                )
            holds_the_run = Path(runner.work_dir).resolve().is_relative_to(path.resolve())
            if holds_the_run or (path.exists() and not _is_free_or_a_model(path)):
                raise ConfigError(f'ExportHook: {path} holds other things. Give a new folder.')
        elif path.is_dir():
            raise ConfigError(f'ExportHook: path must name a file, and {path} is a folder.')

    def before_train_iter(self, runner: RunnerLike, batch_idx: int, data_batch: Any = None) -> None:
        if comm.rank() or self.format == 'pretrained':
            return
        if self.module and self._inputs is None and not self._listening:
            part = self._part(runner)
            self._listening = part.register_forward_pre_hook(self._note_inputs, with_kwargs=True)
        if self._batch is None:
            self._batch = data_batch
            with self.never_fatal(runner, 'copy the first batch'):
                self._batch = copy.deepcopy(data_batch)

    def after_train(self, runner: RunnerLike) -> None:
        if comm.rank() != 0:
            return
        model, path = self._part(runner), Path(runner.work_dir, self.path).absolute()
        averaged = averaged_weights(getattr(runner, 'hooks', ()))
        with self.never_fatal(runner, f'export the model to {path}'), averaged:
            require_whole(model)
            if self.format == 'pretrained':
                self._save_pretrained(model, runner.train_dataloader, path)
                runner.logger.info(f'Saved the model to {path}, for from_pretrained.')
            else:
                with undisturbed(model):
                    inputs = self._trace(runner, model, path)
                runner.logger.info(f'Exported the model to {path} and checked it. Inputs: {inputs}')

    def _trace(self, runner: RunnerLike, model: nn.Module, path: Path) -> str:
        """Returns a description of the inputs."""
        # A run that is resumed at its end sees no batch.
        batch = next(iter(runner.train_dataloader)) if self._batch is None else self._batch
        args, kwargs = self._inputs or arguments_for(train_module_of(runner), batch)
        if self.module and self._inputs is None:
            whole = bare_model(train_module_of(runner))
            with (
                undisturbed(whole),
                model.register_forward_pre_hook(self._note_inputs, with_kwargs=True),
            ):
                whole(*args, **kwargs)
            if self._inputs is None:
                raise RuntimeError(f"'{self.module}' was never called.")
            args, kwargs = self._inputs
        call = TensorCall(model, args, {k: v for k, v in kwargs.items() if k not in self.omit})
        samples = count_samples(call.example() if self.module else batch) or 1
        self._export(call, samples, path)
        return ', '.join(self._describe(tensor, samples) for tensor in call.example())

    def _export(self, call: TensorCall, samples: int, path: Path) -> None:
        example = call.example()
        batched = [self._is_batched(tensor, samples) for tensor in example]

        def with_size(size: int) -> Tensors:
            rows = torch.arange(size) % samples
            return tuple(
                tensor[rows] if resize else tensor.clone()
                for tensor, resize in zip(example, batched, strict=True)
            )

        if self.dynamic_batch and not any(batched):
            raise RuntimeError(
                "no input has a batch axis. Set collate_fn=dict(type='default_collate') in the "
                'loader, or dynamic_batch=False.'
            )
        size = max(samples, 2)  # torch.export takes a size of 1 for a constant
        aside = path.with_name(f'part-{path.name}')
        try:
            loaded = self._save_and_load(call, with_size(size), batched, str(aside))
            for each in (size, size + 1) if self.dynamic_batch else (size,):
                self._check(loaded(*with_size(each)), call(*with_size(each)), each)
            self._put_in_place(aside, path)
        finally:
            aside.unlink(missing_ok=True)

    def _save_pretrained(self, model: Any, loader: object, path: Path) -> None:
        """With the tokenizer of the loader's collator, so that the folder is all one needs."""
        aside = path.with_name(f'part-{path.name}')
        tokenizer: Any = getattr(getattr(loader, 'collate_fn', None), 'tokenizer', None)
        try:
            for part in (model, tokenizer) if hasattr(tokenizer, 'save_pretrained') else (model,):
                part.save_pretrained(aside)
            self._put_in_place(aside, path)
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def _put_in_place(self, aside: Path, path: Path) -> None:
        if path.exists():  # an earlier run's, as precious as its checkpoints
            earlier = path.parent / f'before_{self._timestamp}'
            earlier.mkdir(exist_ok=True)
            os.replace(path, earlier / path.name)
        os.replace(aside, path)

    def _save_and_load(
        self, call: TensorCall, example: Tensors, batched: list[bool], file: str
    ) -> Callable[..., Any]:
        if self.format == 'export':
            axes = tuple({0: torch.export.Dim.DYNAMIC} if each else None for each in batched)
            program = torch.export.export(call, example, dynamic_shapes=(axes,), strict=False)
            torch.export.save(program, file)
            return torch.export.load(file).module()
        jit: Any = torch.jit
        if self.format == 'trace':
            jit.trace(call, example, strict=False, check_trace=False).save(file)
            traced: Callable[..., Any] = jit.load(file)
            return traced
        jit.script(call.model).save(file)
        scripted = jit.load(file)

        def run(*tensors: torch.Tensor) -> Any:
            args, kwargs = call.arguments(tensors)
            return only_tensors(scripted(*args, **kwargs))

        return run

    def _check(self, actual: Any, expected: Any, size: int) -> None:
        try:
            torch.testing.assert_close(actual, expected, rtol=self.tolerance, atol=self.tolerance)
        except AssertionError as error:
            detail = ' '.join(str(error).split())
            raise RuntimeError(
                f"the saved model's output differs on a batch of {size}. {detail}"
            ) from error

    def _is_batched(self, tensor: torch.Tensor, samples: int) -> bool:
        return self.dynamic_batch and tensor.shape[:1] == (samples,)

    def _describe(self, tensor: torch.Tensor, samples: int) -> str:
        sizes = [str(size) for size in tensor.shape]
        if self._is_batched(tensor, samples):
            sizes[0] = 'batch'
        return f'{str(tensor.dtype).removeprefix("torch.")}[{", ".join(sizes)}]'
