"""`run.json`: how a run was started. Reading it needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from runner_pkg.files import read_json


@dataclass(frozen=True)
class RunInfo:
    """`config` has its secrets masked. `continues` names the run folders that it resumed from."""

    format: int = 1
    name: str = ''
    phase: str | None = None
    command: list[str] = field(default_factory=list)
    seed: int | None = None
    device: str = ''
    world_size: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    platform: str = ''
    continues: list[str] = field(default_factory=list)
    config: str | None = None
    resumes: bool = False  # it was asked to resume, whether or not it found a checkpoint
    of_objects: dict[str, str] = field(default_factory=dict)  # settings that `config` cannot show
    hparams: dict[str, Any] = field(default_factory=dict)  # the user's own, with secrets masked

    def lineage(self, folder: Path) -> list[Path]:
        """The folders that hold the records of the run in `folder`, from the first start on."""
        return [*(folder.parent / name for name in self.continues), folder]

    @classmethod
    def read(cls, folder: Path) -> 'RunInfo | None':
        """None if the file is damaged or missing, as in a run of mmengine's own Runner."""
        try:
            return msgspec.convert(read_json(folder / 'run.json'), cls)
        except msgspec.ValidationError:
            return None
