"""Cutting a model's output for a batch into one prediction for each sample."""

from collections.abc import Mapping
from typing import Any

from mmengine.logging import MMLogger

from runner_pkg.data.batches import is_stacked
from runner_pkg.errors import RunError


class Splitter:
    """Lengths can match a batch's size by chance, so it remembers what each field has been."""

    def __init__(self) -> None:
        self._left_out: set[str] = set()
        self._written: set[str] = set()
        self._lists_samples: dict[str, bool] = {}

    def predictions(self, output: Any, batch: Any, count: int) -> list[dict[str, Any]]:
        """`sample` has the batch's fields that are one number or text each, such as a name."""
        if count == 1 and getattr(output, 'shape', (1,))[:1] != (1,):  # after a squeeze()
            output = output[None]
        rows = self._rows(output, count, 'the output')
        if rows is None:
            raise RunError(
                f'predict(): the model gave a {type(output).__name__} with no row for each of the '
                f"batch's {count} samples. Give an eval_step whose 'pred' is a list with an item "
                'for each sample.'
            )
        names = _names(batch, count)
        return [
            {'pred': row, **({'sample': names[index]} if names else {})}
            for index, row in enumerate(rows)
        ]

    def _rows(self, value: Any, count: int, path: str) -> list[Any] | None:
        if hasattr(value, 'shape'):
            return list(value) if is_stacked(value, count) else None
        if not isinstance(value, Mapping | list | tuple):
            return None
        if not isinstance(value, Mapping) and self._has_an_item_for_each(value, count, path):
            return list(value)
        fields = value.items() if isinstance(value, Mapping) else enumerate(value)
        columns = {key: self._field(field, count, f'{path}[{key!r}]') for key, field in fields}
        return _by_sample(value, {key: rows for key, rows in columns.items() if rows})

    def _field(self, value: Any, count: int, path: str) -> list[Any] | None:
        rows = None if path in self._left_out else self._rows(value, count, path)
        if rows:
            self._written.add(path)
        elif path in self._written:
            self._written.remove(path)
            MMLogger.get_current_instance().warning(
                f'predict(): {path} has no row for each sample. In the lines so far it only '
                'seemed to, so do not use it from them.'
            )
        if not rows and value is not None:
            self._left_out.add(path)
        return rows

    def _has_an_item_for_each(self, items: Any, count: int, path: str) -> bool:
        """And not several outputs, each with a row for each sample."""
        as_samples = len(items) == count
        as_outputs = all(is_stacked(each, count) for each in items)
        if isinstance(items, tuple):
            return as_samples and all(isinstance(each, str | Mapping) for each in items)
        if as_samples != as_outputs:
            self._lists_samples[path] = as_samples
        elif as_samples and count > 1 and path not in self._lists_samples:
            raise RunError(
                f'predict(): {path} is a list of {count} tensors of {count} rows, and either '
                'could be the samples. Use another batch size, or return a tuple of outputs.'
            )
        return as_samples and self._lists_samples.get(path, True)


def _by_sample(holder: Any, columns: dict[Any, list[Any]]) -> list[Any] | None:
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    if isinstance(holder, Mapping):
        return [dict(zip(columns, row, strict=True)) for row in rows] or None
    return rows or None


def _is_label(field: Any, count: int) -> bool:
    if isinstance(field, list | tuple):
        return len(field) == count and isinstance(field[0], str | int)
    return tuple(getattr(field, 'shape', ())) == (count,)


def _names(batch: Any, count: int) -> list[Any] | None:
    if not isinstance(batch, Mapping | list | tuple):
        return None
    fields = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return _by_sample(batch, {key: list(each) for key, each in fields if _is_label(each, count)})
