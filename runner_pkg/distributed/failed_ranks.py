"""Telling the other ranks that one has failed. Under NCCL they would wait for it, as in a hang."""

import time
from contextlib import suppress

from runner_pkg.compat.collectives import rendezvous_store
from runner_pkg.distributed import comm

_PATIENCE_S = 5.0


class FailedRanks:
    """It goes through the store in which the ranks met, and takes no collective."""

    def __init__(self, run: str) -> None:
        self._key, self._heard = f'failed/{run}', f'heard_of_failure/{run}'
        self._rank, self._ranks = comm.rank(), comm.world_size()

    def announce(self) -> None:
        """The store may live in rank 0, which therefore stays until the others have heard."""
        deadline = time.monotonic() + _PATIENCE_S
        with suppress(RuntimeError):
            store = rendezvous_store()
            store.compare_set(self._key, '', str(self._rank))
            heard = store.add(self._heard, 1)
            while self._rank == 0 and heard < self._ranks and time.monotonic() < deadline:
                time.sleep(0.05)
                heard = store.add(self._heard, 0)

    def first(self) -> str:
        """The number of the first rank that has failed, or ''."""
        with suppress(RuntimeError):
            store = rendezvous_store()
            if store.check([self._key]):
                rank = store.get(self._key).decode()
                store.add(self._heard, 1)
                return str(rank)
        return ''
