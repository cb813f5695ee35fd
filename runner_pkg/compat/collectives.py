"""What torch knows, but does not offer, about work between ranks."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from runner_pkg.compat import private


def collectives_begun(group: Any) -> int:
    """How many this rank has begun in a process group; 0 if its backend does not count them."""
    with suppress(RuntimeError, AttributeError):
        return int(group._get_sequence_number_for_group())
    return 0


def rendezvous_store() -> Any:
    """The key-value store in which the ranks met. Using it takes no collective."""
    if not private.STORE:
        raise RuntimeError(private.STORE.without)
    return dist.distributed_c10d._get_default_store()


def before_ddp_waits(loss: torch.Tensor, callback: Callable[[], Any]) -> None:
    """Have `loss.backward()` call `callback` between its last local gradient and DDP's wait.

    DDP waits in an end-of-backward callback. This one is queued earlier, so it runs first.
    """
    if private.BACKWARD_END:
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(callback))  # type: ignore[no-untyped-call]
