"""Which sample made a batch fail to load. It runs where the error is: in a worker, or here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from runner_pkg.data.batches import digest_of
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.samples import lineage, number_of, numbers_of
from runner_pkg.distributed import rng
from runner_pkg.logs.failure import in_one_line
from runner_pkg.profiling.places import Place, arguments_of, frames_of, place_in

_OTHERS_TRIED = 4
_ATTRIBUTE = '_runner_pkg_fault'


@dataclass(frozen=True)
class LoadFault:
    """`samples` is empty if none stands out. `others_fail` says that it is not their fault."""

    error: str
    place: Place
    samples: tuple[int, ...] = ()
    in_collate: bool = False
    others_fail: bool = False
    reproduced: bool | None = None
    file: str | None = None
    forms: tuple[str, str] | None = None  # of a sample that does not collate, and of a usual one
    changed_state: bool = False  # the failed try has moved generators or the dataset's state

    def attach_to(self, error: BaseException) -> None:
        vars(error)[_ATTRIBUTE] = self


def fault_of(error: BaseException) -> LoadFault | None:
    fault: LoadFault | None = vars(error).get(_ATTRIBUTE)
    return fault


def examine(loader: ResumableLoader, error: Exception) -> LoadFault | None:
    """What is known of an error of this loader. A worker has examined its own."""
    if not loader.workers and not fault_of(error):
        dataloader = loader.dataloader
        collate = (
            dataloader.collate_fn
            if getattr(dataloader, 'batch_sampler', None) is not None
            else None
        )
        dataset, indices = getattr(dataloader, 'dataset', None), loader.indices_of(loader.batch)
        with rng.preserved():
            before = _loading_state(loader)
            fault = find_fault(error, dataset, indices, collate)
            replace(fault, changed_state=_loading_state(loader) != before).attach_to(error)
    return fault_of(error)


def _loading_state(loader: ResumableLoader) -> str:
    """A digest of what loading in this process can change: generators and the dataset."""
    changes = loader.objects.content.changes(quickly=True)
    counters = [edit.get('attributes', {}) for edit in changes['edits'].values()]
    return digest_of([rng.capture(), counters, changes['generators'], changes['states']])


def find_fault(
    error: BaseException,
    dataset: Any,
    indices: Sequence[Any] | None,
    collate: Callable[[list[Any]], Any] | None,
) -> LoadFault:
    """It loads the batch again, so the caller must guard the generators."""
    name = getattr(error, 'filename', None)
    fault = LoadFault(
        in_one_line(error),
        place_in(frames_of(error), {}),
        file=name if isinstance(name, str) else None,
    )
    if not (indices and (numbers := numbers_of(indices))):
        return fault
    wanted = dict(zip(numbers, indices, strict=True))
    if hasattr(dataset, '__len__') and all(type(each) is int for each in indices):
        # A small batch cannot show by itself what a usual sample is like.
        size = len(dataset)
        for part in range(_OTHERS_TRIED if size else 0):
            wanted.setdefault(other := part * size // _OTHERS_TRIED, other)
    loaded = {}
    for number, index in wanted.items():
        with suppress(Exception):
            loaded[number] = dataset[index]
    failing = tuple(each for each in dict.fromkeys(numbers) if each not in loaded)
    guilty = _in_traceback(error, dataset, numbers)
    if guilty is not None and guilty not in failing:
        return replace(fault, samples=(guilty,), reproduced=False)
    if failing:
        others_fail = not loaded and len(wanted) > 1
        return replace(fault, samples=failing, others_fail=others_fail, reproduced=True)
    if collate is None or _collates(collate, [loaded[each] for each in numbers]):
        return replace(fault, reproduced=False)
    odd = _odd_ones(loaded, collate)
    samples = tuple(each for each in dict.fromkeys(numbers) if each in odd)
    usual = next((sample for number, sample in loaded.items() if number not in odd), None)
    forms = (_form(loaded[samples[0]]), _form(usual)) if samples else None
    return replace(fault, samples=samples, in_collate=True, reproduced=True, forms=forms)


def _form(sample: Any) -> str:
    if hasattr(sample, 'shape'):
        return f'{sample.dtype} {tuple(sample.shape)}'.removeprefix('torch.')
    if isinstance(sample, Mapping):
        return f'{{{", ".join(f"{key}: {_form(each)}" for key, each in sample.items()):.200}}}'
    if isinstance(sample, list | tuple):
        return f'[{", ".join(map(_form, sample)) if len(sample) < 6 else f"{len(sample)} items"}]'
    return type(sample).__name__


def _in_traceback(error: BaseException, dataset: Any, numbers: list[int]) -> int | None:
    for frame, _ in reversed(frames_of(error)):
        if frame.f_code.co_name == '__getitem__':
            owner, index, *_ = *arguments_of(frame), None, None
            for number in numbers:
                with suppress(IndexError):
                    chain = lineage(dataset, number)
                    if any(each is owner and at == number_of(index) for each, at in chain):
                        return number
    return None


def _collates(collate: Callable[[list[Any]], Any], samples: list[Any]) -> bool:
    try:
        collate(samples)
    except Exception:
        return False
    return True


def _odd_ones(samples: dict[int, Any], collate: Callable[[list[Any]], Any]) -> set[int]:
    """Those that do not go with most of the others."""
    groups: list[list[int]] = []
    for number, sample in samples.items():
        for group in groups:
            first = samples[group[0]]
            if _collates(collate, [first, sample]) and _collates(collate, [sample, first]):
                group.append(number)
                break
        else:
            groups.append([number])
    usual = max(groups, key=len)
    return samples.keys() - set(usual) if 2 * len(usual) > len(samples) else set()
