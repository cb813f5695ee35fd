"""How mmengine's metrics collect their results from all ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import mmengine.evaluator.metric as metric_module

from runner_pkg.compat.patching import replaced

_Exchange = Callable[[list[Any]], list[Any]]


def collecting_with(join: _Exchange, broadcast: _Exchange) -> AbstractContextManager[None]:
    """Have metrics get all ranks' results from `join`, and rank 0's metrics from `broadcast`.

    mmengine collects them through a shared disk, and cuts them to the length of the dataset.
    """

    def collect(results: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return join(metric_module._to_cpu(results))

    def share(metrics: list[Any]) -> None:
        metrics[:] = broadcast(metrics)

    return replaced(metric_module, collect_results=collect, broadcast_object_list=share)
