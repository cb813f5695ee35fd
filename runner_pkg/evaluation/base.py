"""What our metrics share: their rank arguments, and the file of per-sample results."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from mmengine.evaluator import BaseMetric
from mmengine.logging import MMLogger

from runner_pkg.config.values import whole_number
from runner_pkg.distributed.transfer import Download
from runner_pkg.errors import ConfigError
from runner_pkg.files import jsonable, make_way, replacing


def cutoffs(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """The k of each "top k", in rising order."""
    given = value if isinstance(value, list | tuple) else [value]
    if not given:
        raise ConfigError(f'{name} is empty. Give at least one rank, such as {name}=(1, 5).')
    return tuple(sorted({whole_number(name, each) for each in given}))


class SampleMetric(BaseMetric):  # type: ignore[misc]
    """A metric whose only state is `results`, with one record for each sample.

    That is what lets the ranks' shards be joined in dataset order, and padding be dropped.
    """

    # mmengine warns when the prefix is None, and adds nothing to a name when it is empty.
    default_prefix = ''

    def __init__(self, save_to: str | None, prefix: str | None, collect_device: str) -> None:
        if save_to is not None and not str(save_to).endswith('.jsonl'):
            raise ConfigError(
                f"save_to must name a .jsonl file, such as 'samples.jsonl', not {save_to!r}."
            )
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.save_to = save_to

    @property
    def results(self) -> list[Any]:
        self._take_arrivals(wait=True)
        return self._results

    @results.setter
    def results(self, results: list[Any]) -> None:
        self._results = results
        self._on_the_way: deque[tuple[Download, Callable[[], Iterable[Any]]]] = deque()

    def add_when_on_host(self, records_of: Callable[..., Iterable[Any]], *data: Any) -> None:
        """Add `records_of(*data)` once `data` has come from the device, without waiting for it."""
        download = Download()
        self._on_the_way.append((download, partial(records_of, *map(download.copy_all, data))))
        download.close()
        self._take_arrivals(wait=False)

    def _take_arrivals(self, *, wait: bool) -> None:
        if wait and self._on_the_way:
            self._on_the_way[-1][0].wait()
        while self._on_the_way and self._on_the_way[0][0].is_done:
            self._results.extend(self._on_the_way.popleft()[1]())

    def summarize(self, records: list[Any]) -> dict[str, Any]:
        """The metric's values, from at least one record."""
        raise NotImplementedError

    def compute_metrics(self, results: list[Any]) -> dict[str, Any]:
        if self.save_to is not None:
            _save(Path(self.save_to).expanduser(), results)
        return self.summarize(results) if results else {}


def _save(path: Path, records: Iterable[Any]) -> None:
    logger = MMLogger.get_current_instance()
    # A metric never sees the runner; the log file is what says where this run writes.
    if logger.log_file:
        path = Path(logger.log_file).parent / path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        make_way(path, b'{"index":0,')
        with replacing(path) as file:
            for index, record in enumerate(records):
                fields = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
                line = {'index': index, **fields}
                file.write(orjson.dumps(line, jsonable, orjson.OPT_NON_STR_KEYS) + b'\n')
    except (OSError, TypeError) as error:
        logger.warning(f'Could not save the per-sample results to {path}: {error}')
