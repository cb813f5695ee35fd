"""The checkpoints of a work_dir: which there are, which is the newest good one, and tidying up."""

import glob
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from runner_pkg import files
from runner_pkg.errors import CheckpointError
from runner_pkg.logs.redact import redact_text
from runner_pkg.state import reading, store, uploads
from runner_pkg.state.clients import Arguments
from runner_pkg.state.layout import Checkpoint
from runner_pkg.state.remote import Remote, Unreachable
from runner_pkg.state.store import Place

POINTER = 'last_checkpoint'
ROLLING = 'rolling_{}.pth'
TEMPLATES = ('epoch_{}.pth', 'iter_{}.pth', ROLLING)


def point_to(work_dir: Path, checkpoint: str) -> None:
    with files.replacing(work_dir / POINTER) as file:
        file.write(
            os.fsencode(redact_text(checkpoint) if store.is_remote(checkpoint) else checkpoint)
        )


def follow(pointer: Path) -> Path:
    """The file that a `last_checkpoint` names: the one beside it, if its folder has moved."""
    named = Path(pointer.read_text('utf-8-sig', 'replace').strip())
    return pointer.with_name(named.name) if pointer.with_name(named.name).exists() else named


@dataclass(frozen=True)
class Found:
    """`path` is on the disk. With a `url`, it is a copy of what lies there."""

    path: Path
    content: Checkpoint
    url: str | None = None

    @property
    def source(self) -> str:
        return self.url or str(self.path)

    @property
    def progress(self) -> tuple[int, int]:
        return self.content['meta']['iter'], self.content['meta'].get('epoch', 0)


def _halves(template: str) -> tuple[str, str]:
    """What comes before and after the number in a file's name."""
    head, tail = re.split(r'\{[^}]*\}', template, maxsplit=1)
    return head, tail


@dataclass(frozen=True)
class Catalog:
    """`folders` begins with the work_dir. Files are found by name, so a moved folder resumes."""

    folders: Sequence[Path]
    templates: Sequence[str] = TEMPLATES
    trust: bool = False
    remotes: Sequence[Remote] = ()

    def _matching(self, head: str, tail: str) -> list[list[Place]]:
        """For each folder, what is named `head`, anything, and `tail`. `head` may hold a folder."""
        inner, _, start = head.rpartition('/')
        pattern = f'{glob.escape(start)}*{glob.escape(tail)}'
        found: list[list[Place]] = [
            [*(each / inner).glob(pattern)] for each in dict.fromkeys(self.folders)
        ]
        for remote in self.remotes:
            folder = remote / inner if inner else remote
            waiting = uploads.left_behind(self.folders[0], folder)
            found.append([folder / name for name in folder.names() if fnmatchcase(name, pattern)])
            found.append([path for path in waiting if fnmatchcase(path.name, pattern)])
        return found

    def families(self) -> list[list[Place]]:
        """The checkpoints of each folder and name pattern, highest number first."""
        families: list[list[Place]] = []
        for head, tail in map(_halves, dict.fromkeys(self.templates)):
            pattern = re.compile(rf'{re.escape(head.rpartition("/")[2])}(\d+){re.escape(tail)}')
            for places in self._matching(head, tail):
                numbers = {p: int(m[1]) for p in places if (m := pattern.fullmatch(p.name))}
                families.append(sorted(numbers, key=numbers.__getitem__, reverse=True))
        pointed = self._pointed_name()
        known = {path for family in families for path in family}
        # A name of another pattern, as when a hook of the user's wrote it.
        others = [folder / pointed for folder in self.folders if pointed]
        families += [[path] for path in others if os.path.exists(path) and path not in known]
        return [family for family in families if family]

    def _best_models(self) -> list[Place]:
        endings = dict.fromkeys(['.pth', *(_halves(each)[1] for each in self.templates)])
        found = (self._matching(head, tail) for head in ('best_', 'top_') for tail in endings)
        return [
            place
            for folders in found
            for places in folders
            for place in places
            if re.search(r'\d', place.name)
        ]

    def arguments_for(self, url: str) -> Arguments:
        """The `backend_args` of the checkpoint hook that writes to the same kind of place."""
        alike = [each for each in self.remotes if each.url.split(':')[0] == url.split(':')[0]]
        nearest = max(
            alike, key=lambda each: len(os.path.commonprefix([each.url, url])), default=None
        )
        return nearest.arguments if nearest else None

    def holds(self, found: Found) -> bool:
        if found.url:
            return Remote(found.url).parent in self.remotes
        inner = [_halves(each)[0].rpartition('/')[0] for each in self.templates]
        return found.path.parent.resolve() in [
            (f / i).resolve() for f in self.folders for i in inner
        ]

    def pointer(self) -> str:
        try:
            return (self.folders[0] / POINTER).read_text('utf-8-sig', 'replace').strip()
        except OSError:
            return ''

    def _pointed_name(self) -> str:
        return re.split(r'[/\\]', self.pointer().replace('\0', ''))[-1]

    def _pointed_elsewhere(self) -> list[list[Place]]:
        """The file that `last_checkpoint` names, for when no listing finds one: the back end cannot
        list, or the work_dir was renamed and so has another folder under `out_dir`."""
        pointer = self.pointer()
        if store.is_remote(pointer):
            return [[Remote(pointer, self.arguments_for(pointer))]]
        return [[Path(pointer)]] if Path(pointer).name and os.path.exists(pointer) else []

    def newest(self, warn: Callable[[str], None], *, peek: bool = False) -> Found | None:
        """The good checkpoint that is furthest on; None if there are no checkpoints at all."""
        problems: list[str] = []

        def opened(place: Place, peek: bool) -> Found | None:
            try:
                found = self.open(place, peek=peek)
                self._check_owner(found)
            except (reading.UnsafeCheckpoint, Unreachable):
                raise
            except _Unfinished:
                return None
            except CheckpointError as error:
                problems.append(str(error))
                return None
            return found

        def head_of(family: list[Place]) -> Found | None:
            while family and not (found := opened(family[0], True)):
                del family[0]
            return found if family else None

        families, best = self.families() or self._pointed_elsewhere(), None
        # Files are compared by a peek, so that only one is ever in memory.
        while not best and (heads := [(h, each) for each in families if (h := head_of(each))]):
            head, family = max(heads, key=lambda pair: self._recency(pair[0]))
            best = head if peek else opened(family.pop(0), False)
        if best is None and problems:
            raise CheckpointError(
                f'No checkpoint in {self.home} opens. {" ".join(problems[:3])} '
                'To start afresh, leave out --resume.'
            )
        for problem in problems:
            warn(f'{problem} Passing over it.')
        return best

    @property
    def home(self) -> str:
        return ' or '.join(map(str, [self.folders[0], *self.remotes]))

    def _recency(self, found: Found) -> tuple[int, int, bool]:
        """Of two files of one step, the one that the pointer names was written later."""
        return *found.progress, found.path.name == self._pointed_name()

    @property
    def downloads(self) -> Path:
        return self.folders[0] / files.PRIVATE_DIR / 'downloads'

    def open(self, place: Place, *, peek: bool = False) -> Found:
        path = place.fetch(self.downloads) if isinstance(place, Remote) else place
        if path != place and path.is_dir() and not (path / reading.SHARDED_INDEX).exists():
            raise _Unfinished(f'{place} is no checkpoint, or its upload was cut short.')
        try:
            content = reading.read(path, trust=self.trust, peek=peek)
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(path), str(place))) from None
        if not reading.is_resumable(content):
            raise CheckpointError(f'{place} holds no training state; use load_from for weights.')
        return Found(path, content, place.url if isinstance(place, Remote) else None)

    def _check_owner(self, found: Found) -> None:
        """Refuse another run's file. Two work_dirs of one name share a folder under `out_dir`."""
        work_dir = self.folders[0]
        runs = found.content.get('runner_pkg', {}).get('shared', {}).get('folders', [])
        outside = runs and (found.url or work_dir not in found.path.parents) and self.pointer()
        if outside and not any((work_dir / name).is_dir() for name in runs):
            raise reading.UnsafeCheckpoint(
                f'{redact_text(found.source)} is from another run that shares this out_dir. Look '
                "for this run's files in a before_* folder beside it, and name one with --resume."
            )

    def send_what_was_left(self) -> None:
        for remote in self.remotes:
            uploads.send_what_was_left(self.folders[0], remote)

    def clear_temporary(self) -> None:
        shutil.rmtree(self.downloads, ignore_errors=True)
        for folder in self.folders:
            for each in (folder, folder / files.PRIVATE_DIR):
                for path in each.glob(f'.*{files.TEMP_SUFFIX}'):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def set_aside(self, name: str, *, after: tuple[int, int] | None = None) -> list[Place]:
        """Move every checkpoint and best model, or those further on than the step and epoch
        `after`, into a folder `name` beside them."""
        places: list[Place] = []
        for family in (*self.families(), *([each] for each in self._best_models())):
            later = takewhile(lambda place: after is None or self._is_later(place, after), family)
            places += reversed(list(later))
        if after is None:
            places += self.folders[0].glob(POINTER)
        moved = [store.move(each, name) for each in dict.fromkeys(places)]
        return [each for each in moved if each.name != POINTER]

    def _is_later(self, place: Place, than: tuple[int, int]) -> bool:
        """Whether it is further on than `than`, whichever run wrote it: a later resume would take
        it. A file that does not open counts as later, since this run might overwrite it."""
        try:
            return self.open(place, peek=True).progress > than
        except Unreachable:
            raise
        except CheckpointError:
            return True

    def last_set_aside(self) -> Place | None:
        """The checkpoint with the highest number in the newest `before_*` folder that has one."""
        folders = [each for places in self._matching('before_', '') for each in places]
        for folder in sorted(folders, key=lambda each: each.name, reverse=True):
            local, remote = (
                ([folder], []) if isinstance(folder, Path) else ([Path(os.devnull)], [folder])
            )
            if families := replace(self, folders=local, remotes=remote).families():
                return families[0][0]
        return None


class _Unfinished(CheckpointError):
    """A sharded checkpoint in a bucket that has no index yet."""
