"""Walking what autograd keeps for a backward."""

import math
from collections.abc import Iterable

from torch.autograd.graph import Node


def nodes_behind(roots: Iterable[Node | None], limit: float = math.inf) -> list[Node]:
    """These and all that they depend on, or the first `limit` of them, in an order that repeats."""
    seen, waiting = dict[Node, None](), list(roots)
    while waiting and len(seen) < limit:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [each for each, _ in node.next_functions]
    return list(seen)
