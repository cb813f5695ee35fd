"""What one run has recorded, for another to compare itself with as it goes."""

import math
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from runner_pkg.cli.harness.plan import GAPS, Gap, Plan

MOST_DEPTH = 6


class Tape:
    def __init__(self, plan: Plan) -> None:
        self.size_bytes = 0
        self._plan = plan

    def exchange(self, name: str, content: dict[str, Any]) -> dict[str, Any] | None:
        """Record `content` under that name; or give what was recorded there, if anything was."""
        if self._plan.follows is None:
            torch.save(content, path := self._plan.path(f'{name}.pt'))
            self.size_bytes += path.stat().st_size
            return None
        path = Path(self._plan.follows, f'{name}.pt')
        return torch.load(path, map_location='cpu') if path.exists() else None

    def note(self, gaps: list[Gap]) -> None:
        """At once, since the process may be killed."""
        if gaps:
            with self._plan.path(GAPS).open('ab') as file:
                file.write(msgspec.json.Encoder().encode_lines(gaps))

    def compare(
        self, step: int, what: str, recorded: Mapping[str, Any], mine: Mapping[str, Any]
    ) -> None:
        names = {**recorded, **mine}
        gaps = (gap_between(step, what, n, recorded.get(n), mine.get(n)) for n in names)
        self.note([gap for gap in gaps if gap])


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().to('cpu', copy=True)
    return copy if type(copy) is torch.Tensor else copy.as_subclass(torch.Tensor)


def fields_of(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each tensor and plain value, under its path. An array is given as a tensor."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in 'biufc':
        yield path, torch.from_numpy(np.array(value, value.dtype.newbyteorder('='), order='C'))
    elif isinstance(value, torch.Tensor):
        yield from [] if value.is_nested else [(path, value)]
    elif isinstance(value, Number | str | bytes):
        yield path, repr(value)
    elif depth < MOST_DEPTH:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, '__dict__', {})
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from fields_of(item, f'{path}.{key}', depth + 1)


def norm_of(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0, 0, 0)))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A NaN equals a NaN."""
    one, other = one.to_dense(), other.to_dense()
    if one.shape != other.shape:
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def gap_between(step: int, what: str, name: str, recorded: Any, mine: Any) -> Gap | None:
    if recorded is None or mine is None:
        return Gap(step, what, name, None, note=f'only {"A" if mine is None else "B"} has it')
    if not (torch.is_tensor(recorded) and torch.is_tensor(mine)):
        is_same = type(recorded) is type(mine) and recorded == mine
        return None if is_same else Gap(step, what, name, None, note='it has another value')
    if recorded.shape != mine.shape:
        note = f'its shape is {tuple(recorded.shape)} in A and {tuple(mine.shape)} in B'
        return Gap(step, what, name, None, note=note)
    if is_equal(recorded, mine):
        return None
    recorded, mine = _wide(recorded), _wide(mine)
    is_same = (recorded == mine) | (recorded.isnan() & mine.isnan())
    error = float(torch.linalg.vector_norm(torch.where(is_same, 0, recorded - mine)))
    if not math.isfinite(error):
        return Gap(step, what, name, None, note='it is not finite in one of them')
    return Gap(step, what, name, error, norm_of(recorded))
