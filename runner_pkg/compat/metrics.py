"""How mmengine's metrics collect their results from all ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain, zip_longest
from typing import Any

import mmengine.evaluator.metric as metric_module

from runner_pkg.compat.patching import replaced


def collecting_with(gather: Callable[[list[Any]], list[list[Any]]]) -> AbstractContextManager[None]:
    """Have metrics collect through `gather`, and not through a folder on a shared disk."""
    missing = object()

    def collect(results: list[Any], size: int, *args: Any, **kwargs: Any) -> list[Any]:
        parts = gather(metric_module._to_cpu(results))
        dealt = chain.from_iterable(zip_longest(*parts, fillvalue=missing))
        return [result for result in dealt if result is not missing][:size]

    return replaced(metric_module, collect_results=collect)
