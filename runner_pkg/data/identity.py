"""Whether a resumed run has the data that it had, and refusing data that would spoil it."""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Subset, SubsetRandomSampler

from runner_pkg.data.batches import length_of
from runner_pkg.data.fingerprints import (
    Fingerprint,
    has_other_labels,
    row_checksums,
)
from runner_pkg.data.loader_state import DataIdentity, LoaderState
from runner_pkg.data.seeking import has_indices
from runner_pkg.distributed import comm, rng
from runner_pkg.errors import ConfigError, ResumeWarning

if TYPE_CHECKING:
    from runner_pkg.data.loader import ResumableLoader

MOST_ROWS, MOST_BATCHES = 256, 32
_IF_IT_IS_MEANT = "If you meant to change the data, set resume_data='new_pass'."
_ANOTHER_SPLIT = (
    'train_dataloader: the data are not split as they were before the checkpoint, so the run '
    'would train on samples that were held out. Make the split repeat, as in random_split(data, '
    f'sizes, generator=torch.Generator().manual_seed(0)), and start anew. {_IF_IT_IS_MEANT}'
)
_OTHER_LABELS = (
    'train_dataloader: the same samples have other labels than before the checkpoint. Number the '
    f'classes as they were; sorted(set(names)) repeats, and set(names) does not. {_IF_IT_IS_MEANT}'
)


class DataCheck:
    """One loader's. It notes the first samples as they pass, and so reads none of its own."""

    def __init__(self, loader: 'ResumableLoader') -> None:
        self.identity: DataIdentity = {}
        self.is_due = False  # from a resume until the first step
        self.batches_wanted = MOST_BATCHES
        self.refusal = ''
        self.difference: ResumeWarning | None = None
        self.has_other_samples = False  # no field of the batch that was compared is as it was
        self.size_before: int | None = None
        self._loader = loader

    @property
    def wants_first_batch(self) -> bool:
        return self._loader.name == 'train' and self.batches_wanted == MOST_BATCHES

    def note(self, batch: Any) -> None:
        rows = self.identity['rows'] = [*self.identity.get('rows', ()), *row_checksums(batch)]
        del rows[MOST_ROWS:]
        self.batches_wanted = self.batches_wanted - 1 if 0 < len(rows) < MOST_ROWS else 0

    def start_over(self) -> None:
        """Later resumes are then compared with the data as they are now."""
        self.identity.pop('first_batch', None)
        self.identity.pop('rows', None)
        self.batches_wanted = MOST_BATCHES

    def load(self, state: LoaderState, *, is_due: bool) -> None:
        self.identity = state.get('identity', {}).copy()
        self.batches_wanted = 0 if 'rows' in self.identity else MOST_BATCHES
        self.is_due, self.size_before = is_due, state['dataset_size']

    def begin(self) -> None:
        """With the dataset as it is built, before a checkpoint changes any of it."""
        base, before = getattr(self._loader.dataloader, 'dataset', None), self.identity
        while isinstance(base, Subset):
            base = base.dataset
        now: DataIdentity = {}
        choosers = Subset, SubsetRandomSampler  # at any depth, as inside a wrapper that transforms
        chosen = [
            np.asarray(x.indices) for x in self._loader.objects.values() if isinstance(x, choosers)
        ]
        if chosen := [indices.astype('uint64') for indices in chosen if indices.dtype.kind in 'iu']:
            # A sum of squares does not depend on the order.
            now['subset'] = sum(map(len, chosen)), sum(int(x @ x) for x in chosen) % 2**62
        if isinstance(classes := _classes_of(base), Sequence):
            now['classes'] = [zlib.crc32(str(name).encode(errors='replace')) for name in classes]
        if self.is_due and self._loader.name == 'train':
            old, new = before.get('subset'), now.get('subset')
            if old and new and old[0] == new[0] and old[1] != new[1]:
                self.refusal = _ANOTHER_SPLIT
            pairs = zip(before.get('classes', ()), now.get('classes', ()), strict=False)
            moved = [name for name, other in pairs if name != other]
            if moved and {*moved} & {*now['classes']}:  # a class that is only renamed does no harm
                self.refusal = _OTHER_LABELS
        self.identity.update(now)

    def compare(self, before: Fingerprint, now: Fingerprint) -> None:
        """Of a batch that should be the same."""
        if now == before:
            return
        self.has_other_samples = len(now) > 1 and not set(before) & set(now)
        if has_other_labels(before, now):
            self.refusal = _OTHER_LABELS
        self.difference = ResumeWarning(
            'train_dataloader gives other data than before: they have changed, or do not repeat '
            'from the seed'
        )


def _classes_of(dataset: Any) -> Any:
    """Where torchvision and OpenMMLab keep their names."""
    metainfo = getattr(dataset, 'metainfo', None)
    return (
        metainfo.get('classes') if isinstance(metainfo, dict) else getattr(dataset, 'classes', None)
    )


def judge_the_data(
    train: 'ResumableLoader', held_out: Sequence['ResumableLoader']
) -> list[ResumeWarning]:
    """Raise, or return why the run will differ. Every rank calls it, before the first step."""
    check = train.check
    found = comm.all_gather((check.refusal, check.difference))
    check.refusal, check.difference = '', None
    for refusal, _ in found:
        if refusal:
            raise ConfigError(refusal)
    differences = [difference for _, difference in found if difference]
    if differences and any(_has_traded_samples(train, loader) for loader in held_out):
        raise ConfigError(_ANOTHER_SPLIT)
    for loader in (train, *held_out) if differences else ():
        loader.check.start_over()
    return list(dict.fromkeys(differences))


def _has_traded_samples(train: 'ResumableLoader', held_out: 'ResumableLoader') -> bool:
    """Whether a held-out set of the same size has gained samples that were trained on, or has kept
    only a part of its own. It is read once, with no model."""
    dataloader, size = held_out.dataloader, held_out.check.size_before
    is_alike = has_indices(dataloader) and size == length_of(dataloader.dataset)
    if not all(comm.all_gather(is_alike)):
        return False
    with rng.preserved():
        mine = [row for batch in dataloader for row in row_checksums(batch)]
    trained, scored = (loader.check.identity.get('rows', []) for loader in (train, held_out))
    now, trained_on, before = (set(sum(comm.all_gather(x), [])) for x in (mine, trained, scored))
    if before and before <= now:
        return False
    # With no validation yet, random transforms may hide the samples that were trained on.
    has_the_same_size = train.check.size_before == length_of(
        getattr(train.dataloader, 'dataset', None)
    )
    may_have = not before and has_the_same_size and train.check.has_other_samples
    return bool(now & (trained_on | before)) or comm.any_rank([may_have])[0]
