"""The small parts that move with each step: generators, places in the data, and the log."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm, kernels, rng
from runner_pkg.distributed.device import Device
from runner_pkg.errors import ResumeWarning
from runner_pkg.logs.message_hub import SKIPPED, RunHub
from runner_pkg.logs.names import is_rate
from runner_pkg.logs.redact import redact
from runner_pkg.logs.run_folder import RunFolder
from runner_pkg.state.layout import Checkpoint, RankState, SharedState, State
from runner_pkg.state.parts.base import Part, Saved
from runner_pkg.state.saving import SaveRequest


class Generators(Part):
    """They are set only by `apply`, after `before_train`, since hooks may draw in that stage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._restored: dict[str, State] | None = None

    def shared_entries(self) -> SharedState:
        return {'world_size': comm.world_size()}

    def rank_entries(self) -> RankState:
        return {'rng': self._restored or rng.capture(self._device)}

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        self._restored = saved.mine['rng'] if comm.rank() < len(saved.ranks) else None
        if not saved.ranks:
            return [ResumeWarning('the file holds no random state', certain=False, if_random=True)]
        if saved.shared['world_size'] != comm.world_size():
            text = f'the world size was {saved.shared["world_size"]} and is {comm.world_size()}'
            return [ResumeWarning(text)]
        if not saved.same_ranks:
            return [
                ResumeWarning(
                    "a hook saved it directly, so it has only rank 0's random state",
                    certain=False,
                    if_random=True,
                )
            ]
        return []

    def hold(self) -> None:
        self._restored = rng.capture(self._device)

    def apply(self) -> None:
        restored, self._restored = self._restored, None
        if restored:
            rng.restore(restored, self._device)


@dataclass(frozen=True)
class Loaders(Part):
    loaders: Callable[[], dict[str, ResumableLoader]]  # those of the loops that are built by now

    def rank_entries(self) -> RankState:
        return {'streams': {name: each.state_dict() for name, each in self.loaders().items()}}

    def reset(self) -> None:
        for loader in self.loaders().values():
            loader.reset()

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        states = saved.mine.get('streams', {})
        reasons = {
            name: loader.load_state_dict(states[name])
            for name, loader in self.loaders().items()
            if name in states
        }
        return reasons.get('train', [])

    def begin(self) -> list[ResumeWarning]:
        reasons = {name: loader.begin() for name, loader in self.loaders().items()}
        return reasons.get('train', [])


@dataclass(frozen=True)
class Machine(Part):
    """What decides the order of sums, and with it the last bits."""

    device: torch.device

    def _facts(self) -> dict[str, State]:
        device = Device(self.device)
        facts: dict[str, State] = {
            "torch's version": str(torch.__version__),
            'the device': device.model_name(),
        }
        if device.is_host:
            facts['the number of threads'] = torch.get_num_threads()
        elif device.has_tf32:
            facts['TF32'] = kernels.uses_tf32()
        return facts

    def shared_entries(self) -> SharedState:
        return {'machine': self._facts()}

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        then = saved.shared.get('machine', {})
        return [
            ResumeWarning(f'{name} was {then[name]} and is {now}', certain=False)
            for name, now in self._facts().items()
            if then.get(name, now) != now
        ]


@dataclass(frozen=True)
class Log(Part):
    """The message hub, and the run folders that hold the records so far."""

    hub: RunHub
    folder: RunFolder

    def _info(self) -> dict[str, State]:
        return {
            key: redact(each, key) if isinstance(each, str) else each
            for key, each in self.hub.saved_info().items()
        }

    def file_entries(self, request: SaveRequest) -> Checkpoint:
        """This much lets mmengine's own Runner resume from the file."""
        info = self._info()
        return {'message_hub': {'log_scalars': {}, 'runtime_info': info, 'resumed_keys': {}}}

    def shared_entries(self) -> SharedState:
        return {
            'folders': [*self.folder.continues, self.folder.timestamp],
            'scalars': self.hub.saved_scalars(),
            'info': self._info(),
        }

    def rank_entries(self) -> RankState:
        """A logged mean may reach back before a resume, and is over each rank's own values."""
        if comm.rank() == 0:
            return {}
        scalars = self.hub.saved_scalars()
        own = [
            key
            for key in scalars
            if key.startswith(('train/', 'batch/')) and not is_rate(key.removeprefix('train/'))
        ]
        return {
            'scalars': {key: scalars[key] for key in own if not key.endswith('time')},
            'info': {SKIPPED: self.hub.get_info(SKIPPED, [])},
        }

    def reset(self) -> None:
        self.hub.forget()

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        if saved.shared:
            own = self.folder.timestamp
            self.folder.continues[:] = [each for each in saved.shared['folders'] if each != own]
            scalars = {**saved.shared['scalars'], **saved.mine.get('scalars', {})}
            self.hub.restore(scalars, {**saved.shared['info'], **saved.mine.get('info', {})})
        else:
            info = saved.content.get('message_hub', {}).get('runtime_info', {})
            self.hub.restore({}, {key: value for key, value in info.items() if key != 'cfg'})
        return []
