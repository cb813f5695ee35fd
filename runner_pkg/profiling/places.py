"""From a stack or a traceback to the layer and the line that a user should look at."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import nn

from runner_pkg.profiling import source
from runner_pkg.profiling.stacks import is_model_code, is_own, is_runners

Line = tuple[str, int]
Frames = Iterable[tuple[FrameType, int]]  # each with its line, and the innermost first


@dataclass(frozen=True)
class Place:
    """`line` is the deepest outside torch and numpy, and `own_line` the deepest of the user's."""

    layer: str | None = None
    layer_type: str = ''
    line: Line | None = None
    own_line: Line | None = None

    @property
    def where(self) -> str | None:
        line = self.own_line or self.line
        return f'{line[0]}:{line[1]}' if line else None

    @property
    def in_layer(self) -> str:
        """Such as ' in head.0 (Linear)', to follow other words; '' if the layer is not known."""
        if self.layer is None:
            return ''
        return f' in {self.layer} ({self.layer_type})' if self.layer else f' in {self.layer_type}'

    def code(self) -> list[str]:
        lines = dict.fromkeys(filter(None, (self.own_line, self.line)))
        return [f'{path}:{number}: {source.text_of(path, number)}' for path, number in lines]


def paths_of(model: nn.Module, loss: object) -> dict[int, str]:
    """Of each layer, by its id."""
    of_loss = loss.named_modules(prefix='loss') if isinstance(loss, nn.Module) else ()
    return {id(layer): path for path, layer in (*of_loss, *model.named_modules())}


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def frames_up_to(frame: FrameType | None, stops: tuple[CodeType, ...]) -> Frames:
    while frame is not None and frame.f_code not in stops:
        yield frame, frame.f_lineno
        frame = frame.f_back


def arguments_of(frame: FrameType) -> Iterator[Any]:
    """The positional ones, as they are now."""
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    return (frame.f_locals.get(name) for name in names)


def place_in(frames: Frames, paths: Mapping[int, str]) -> Place:
    layer: object = None
    line = own_line = in_torch = None
    for frame, number in frames:
        here = frame.f_code.co_filename, number
        if layer is None and paths and id(owner := next(arguments_of(frame), None)) in paths:
            layer, in_torch = owner, None if is_runners(frame) else here
        if is_model_code(frame):
            line = line or here
            if own_line is None and is_own(here[0], str(frame.f_globals.get('__name__'))):
                own_line = here
        if own_line and (layer is not None or not paths):
            break
    return Place(paths.get(id(layer)), type(layer).__name__, line or in_torch, own_line)
