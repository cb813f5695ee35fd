"""Asking a running job for a profile, through a file in its work_dir."""

import time
from pathlib import Path

from runner_pkg import files


def request_path(work_dir: Path) -> Path:
    return work_dir / files.PRIVATE_DIR / 'profile_request.json'


def reply_path(work_dir: Path) -> Path:
    return work_dir / files.PRIVATE_DIR / 'profile_reply.json'


def ask(work_dir: Path, steps: int, options: dict[str, bool]) -> int:
    identity = time.time_ns()
    files.write_json(request_path(work_dir), {'id': identity, 'steps': steps, 'options': options})
    return identity
