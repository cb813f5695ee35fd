"""The checkpoint by the clock, which bounds what a kill can cost whatever the hooks save."""

import os
from collections.abc import Callable
from dataclasses import replace

from runner_pkg.distributed import comm
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.state.catalog import ROLLING
from runner_pkg.state.policy import CheckpointPolicy
from runner_pkg.state.saving import SaveRequest

PERIOD_S = 25 * 60  # which leaves five minutes of the promised thirty for a step and the write
_KEY = 'rolling_ckpt'


class Rolling:
    """It is due once no whole checkpoint was made for a period, by rank 0's clock."""

    def __init__(self, hub: RunHub, clock: Callable[[], float]) -> None:
        self.is_agreed = False
        self._hub, self._clock = hub, clock
        self.restart_clock()

    def restart_clock(self) -> None:
        self._saved_at, self.is_agreed = self._clock(), False

    @property
    def is_due(self) -> bool:
        return comm.rank() == 0 and self._clock() - self._saved_at >= PERIOD_S

    def request(self, policy: CheckpointPolicy, step: int) -> SaveRequest:
        path = policy.path(ROLLING.format(step))
        return SaveRequest(path, background=policy.background, backend_args=policy.backend_args)

    def replaced_by(self, request: SaveRequest, policies: list[CheckpointPolicy]) -> SaveRequest:
        """That save of the whole state, which removes the last by the clock once it is safe."""
        folder, name = os.path.split(request.path)
        if not any(folder == os.path.dirname(policy.path(0)) for policy in policies):
            return request
        self._saved_at, earlier = self._clock(), self._hub.get_info(_KEY)
        is_rolling = name.startswith(ROLLING.partition('{')[0])
        if earlier or is_rolling:
            self._hub.update_info(_KEY, name if is_rolling else None)
        needless = [policies[0].path(earlier)] if earlier else []
        return replace(request, remove=[*request.remove, *needless])
