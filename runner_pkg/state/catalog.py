"""The checkpoints of a work_dir: which there are, which is the newest good one, and tidying up."""

import glob
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner_pkg.errors import CheckpointError
from runner_pkg.filesystem import files
from runner_pkg.state import reading
from runner_pkg.state.layout import Checkpoint
from runner_pkg.state.store import notes_path

POINTER = 'last_checkpoint'
TEMPLATES = ('epoch_{}.pth', 'iter_{}.pth')


def point_to(work_dir: Path, checkpoint: str) -> None:
    with files.replacing(work_dir / POINTER) as file:
        file.write(os.fsencode(checkpoint))


def follow(pointer: Path) -> Path:
    """The file that a `last_checkpoint` names: the one beside it, if its folder has moved."""
    named = Path(pointer.read_text('utf-8-sig', 'replace').strip())
    return pointer.with_name(named.name) if pointer.with_name(named.name).exists() else named


@dataclass(frozen=True)
class Found:
    path: Path
    content: Checkpoint

    @property
    def progress(self) -> tuple[int, int]:
        return self.content['meta']['iter'], self.content['meta'].get('epoch', 0)


@dataclass(frozen=True)
class Catalog:
    """`folders` begins with the work_dir. Files are found by name, so a moved folder resumes."""

    folders: Sequence[Path]
    templates: Sequence[str] = TEMPLATES
    trust: bool = False

    def families(self) -> list[list[Path]]:
        """The checkpoints of each folder and name pattern, highest number first."""
        families = []
        for folder in dict.fromkeys(self.folders):
            for template in dict.fromkeys(self.templates):
                head, tail = re.split(r'\{[^}]*\}', template, maxsplit=1)
                pattern = re.compile(
                    rf'{re.escape(Path(head + "x").name[:-1])}(\d+){re.escape(tail)}'
                )
                paths = folder.glob(f'{glob.escape(head)}*{glob.escape(tail)}')
                numbered = [(int(m[1]), p) for p in paths if (m := pattern.fullmatch(p.name))]
                families.append([path for _, path in sorted(numbered, reverse=True)])
        pointed = self._pointed_name()
        known = {path for family in families for path in family}
        # A name of another pattern, as when a hook of the user's wrote it.
        others = [folder / pointed for folder in self.folders if pointed]
        families += [[path] for path in others if path.exists() and path not in known]
        return [family for family in families if family]

    def holds(self, path: Path) -> bool:
        return path.parent.resolve() in [folder.resolve() for folder in self.folders]

    def pointer(self) -> str:
        try:
            return (self.folders[0] / POINTER).read_text('utf-8-sig', 'replace').strip()
        except OSError:
            return ''

    def _pointed_name(self) -> str:
        return re.split(r'[/\\]', self.pointer().replace('\0', ''))[-1]

    def newest(self, warn: Callable[[str], None], *, peek: bool = False) -> Found | None:
        """The good checkpoint that is furthest on; None if there are no checkpoints at all."""
        problems: list[str] = []

        def opened(path: Path, peek: bool) -> Found | None:
            try:
                found = self.open(path, peek=peek)
                self._check_owner(found)
            except reading.UnsafeCheckpoint:
                raise
            except CheckpointError as error:
                problems.append(str(error))
                return None
            return found

        def head_of(family: list[Path]) -> Found | None:
            while family and not (found := opened(family[0], True)):
                del family[0]
            return found if family else None

        # A work_dir that was renamed has another folder under `out_dir`, but still knows the old.
        elsewhere = [
            [path] for path in [Path(self.pointer())] if path.name and os.path.exists(path)
        ]
        families, best = self.families() or elsewhere, None
        # Files are compared by a peek, so that only one is ever in memory.
        while not best and (heads := [(h, each) for each in families if (h := head_of(each))]):
            head, family = max(heads, key=lambda pair: self._rank(pair[0]))
            best = head if peek else opened(family.pop(0), False)
        if best is None and problems:
            raise CheckpointError(
                f'No checkpoint in {self.folders[0]} opens. {" ".join(problems[:3])} '
                'To start afresh, leave out --resume.'
            )
        for problem in problems:
            warn(f'{problem} Passing over it.')
        return best

    def _rank(self, found: Found) -> tuple[int, int, bool]:
        """Of two files of one step, the one that the pointer names was written later."""
        return *found.progress, found.path.name == self._pointed_name()

    def open(self, path: Path, *, peek: bool = False) -> Found:
        content = reading.read(path, trust=self.trust, peek=peek)
        if not reading.is_resumable(content):
            raise CheckpointError(f'{path} holds no training state; use load_from for weights.')
        return Found(path, content)

    def _check_owner(self, found: Found) -> None:
        """Two work_dirs of one name share a folder under `out_dir`."""
        work_dir = self.folders[0]
        runs = found.content.get('runner_pkg', {}).get('shared', {}).get('folders', [])
        outside = runs and work_dir not in found.path.parents and self.pointer()
        if outside and not any((work_dir / name).is_dir() for name in runs):
            raise reading.UnsafeCheckpoint(
                f'{found.path} is from another run that shares this out_dir. Look for this '
                "run's files in a before_* folder beside it, and name one with --resume."
            )

    def clear_temporary(self) -> None:
        for folder in self.folders:
            for each in (folder, folder / files.PRIVATE_DIR):
                for path in each.glob(f'.*{files.TEMP_SUFFIX}'):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def set_aside(self, name: str, *, after: Found | None = None) -> list[Path]:
        """Move every checkpoint, or those further on than `after`, into a folder `name`."""
        paths = [path for family in self.families() for path in reversed(family)]
        if after is None:
            for folder in self.folders:
                paths += [*folder.glob('best_*.pth'), *folder.glob('top_*.pth')]
            paths += self.folders[0].glob(POINTER)
        else:
            paths = [path for path in paths if self._is_later(path, after)]
        moved = []
        for path in dict.fromkeys(paths):
            target = path.parent / name / path.name
            notes_path(target).parent.mkdir(parents=True, exist_ok=True)
            if notes_path(path).exists():
                os.replace(notes_path(path), notes_path(target))
            moved.append(path.replace(target))
        return [path for path in moved if path.name != POINTER]

    def _is_later(self, path: Path, than: Found) -> bool:
        """Checkpoints of some other run count too: a later resume could mistake them for ours."""
        try:
            found = self.open(path, peek=True)
        except CheckpointError:
            return False
        return found.progress > than.progress
