"""Walking what autograd keeps for a backward."""

import math
from collections.abc import Iterable

from torch.autograd.graph import Node


def nodes_behind(roots: Iterable[Node | None], limit: float = math.inf) -> set[Node]:
    """These and all that they depend on, or the first `limit` of them."""
    seen, waiting = set[Node](), list(roots)
    while waiting and len(seen) < limit:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return seen
