"""Where a hook writes its files."""

import tempfile
from pathlib import Path

from runner_pkg.errors import ConfigError


def path_argument(name: str, value: object) -> Path:
    """`value` as a path, or an error that names the argument."""
    if not isinstance(value, str | Path) or not str(value):
        raise ConfigError(f'{name} must be a path, not {value!r}.')
    return Path(value).expanduser()


def make_folder(name: str, folder: Path) -> Path:
    """Create the folder that the argument `name` asks for, and prove that it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f'{name}: cannot write in {folder} ({error.strerror}). Choose another {name}.'
        ) from error
    return folder
