"""The timestamped folder of one run, and the record of how it was started."""

import os
import platform
import sys
import time
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from runner_pkg import __version__
from runner_pkg.distributed import comm
from runner_pkg.filesystem import files
from runner_pkg.logs.redact import redact_command

FORMAT = 1


def create(work_dir: Path) -> str:
    """Make a new run folder, and return its name, which is the same on every rank."""
    files.check_writable(work_dir, 'work_dir')
    work_dir.mkdir(parents=True, exist_ok=True)
    name = stamp = time.strftime('%Y%m%d_%H%M%S')
    for attempt in count(2) if comm.rank() == 0 else ():
        try:
            (work_dir / name).mkdir()
            break
        except FileExistsError:
            name = f'{stamp}_{attempt:02}'
    name = comm.broadcast(name)
    (work_dir / name).mkdir(exist_ok=True)
    return name


def describe(runner: Any) -> None:
    """Write config.py and run.json. The environment's variables are in neither."""
    if comm.rank() != 0:
        return
    folder = Path(runner.log_dir)
    text, redacted = runner.cfg.pretty_text, runner.cfg.redacted_text
    with files.replacing(folder / 'config.py') as file:
        if text != redacted:  # it must load back equal, so its secrets stay, for its owner alone
            os.fchmod(file.fileno(), 0o600)
        file.write(text.encode())
    versions = {name: _version(name) for name in ('torch', 'mmengine', 'numpy')}
    info = {
        'format': FORMAT,
        'name': runner.experiment_name,
        'phase': runner.phase,
        'command': [_printable(word) for word in redact_command(sys.orig_argv)],
        'seed': int(runner.seed),
        'device': str(runner.device),
        'world_size': runner.world_size,
        'versions': {'python': platform.python_version(), 'runner_pkg': __version__, **versions},
        'platform': platform.platform(),
        'continues': runner.earlier_folders,
        'config': _printable(redacted),
    }
    files.write_json(folder / 'run.json', info, indent=True)


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name), '__version__', None) or metadata.version(name))


def _printable(text: str) -> str:
    return text.encode(errors='backslashreplace').decode()
