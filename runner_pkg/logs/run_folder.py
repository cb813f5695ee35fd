"""The timestamped folder of one run, and the record of how it was started."""

import os
import platform
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from runner_pkg import __version__, files
from runner_pkg.distributed import comm
from runner_pkg.logs.redact import redact_command
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.logs.stored import encodable

_DUMPED = b'# The config of the latest run here. The next run writes over this file.\n'


@dataclass(frozen=True)
class RunFolder:
    """`continues` names the folders of the earlier runs that this one has resumed from."""

    work_dir: Path
    timestamp: str
    experiment_name: str
    continues: list[str] = field(default_factory=list)

    @classmethod
    def create(cls, work_dir: Path, name: str) -> 'RunFolder':
        """A new folder in `work_dir`, with the same timestamp on every rank."""
        files.check_writable(work_dir, 'work_dir')
        work_dir.mkdir(parents=True, exist_ok=True)
        stamp = comm.broadcast(claim_timestamp(work_dir) if comm.rank() == 0 else '')
        (work_dir / stamp).mkdir(exist_ok=True)
        return cls(work_dir, stamp, f'{name}_{stamp}' if name else stamp)

    @property
    def path(self) -> Path:
        return self.work_dir / self.timestamp

    def describe(
        self,
        config: str,
        masked_config: str,
        *,
        has_secrets: bool,
        phase: str | None,
        seed: int,
        device: str,
        resumes: bool,
        of_objects: dict[str, str],
        hparams: dict[str, Any],
    ) -> None:
        """Write config.py and run.json. The environment's variables are in neither."""
        if comm.rank() != 0:
            return
        with files.replacing(self.path / 'config.py') as file:
            # It must load back equal, so its secrets stay in it, for its owner alone.
            if has_secrets:
                os.fchmod(file.fileno(), 0o600)
            file.write(config.encode())
        versions = {name: _version(name) for name in ('torch', 'mmengine', 'numpy')}
        info = RunInfo(
            name=self.experiment_name,
            phase=phase,
            command=[encodable(word) for word in redact_command(sys.orig_argv)],
            seed=seed,
            device=device,
            world_size=comm.world_size(),
            versions={'python': platform.python_version(), 'runner_pkg': __version__, **versions},
            platform=platform.platform(),
            continues=self.continues,
            resumes=resumes,
            of_objects=of_objects,
            hparams=hparams,
            config=encodable(masked_config),
        )
        files.write_json(self.path / 'run.json', info, indent=True)

    def dump(self, config: str, source: str) -> None:
        """Copy the config into work_dir, named as `source`, but never over a user's file."""
        if comm.rank() != 0:
            return
        path = self.work_dir / f'{Path(source).stem or self.timestamp}.py'
        with suppress(OSError):
            if path.exists():
                is_ours = path.read_bytes().startswith(_DUMPED)
                if not is_ours or (source and path.samefile(source)):
                    return
            with files.replacing(path) as file:
                file.write(_DUMPED + encodable(config).encode())


def claim_timestamp(work_dir: Path) -> str:
    """Runs that start within one second get a number each."""
    name = stamp = time.strftime('%Y%m%d_%H%M%S')
    for attempt in count(2):
        try:
            (work_dir / name).mkdir()
            break
        except FileExistsError:
            name = f'{stamp}_{attempt:02}'
    return name


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name), '__version__', None) or metadata.version(name))
