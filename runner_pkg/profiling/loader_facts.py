"""What the diagnosis needs to know of a loader."""

import os
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def loader_facts(loader: object) -> dict[str, Any]:
    """Fields of `RunSetup`."""
    dataset, workers = getattr(loader, 'dataset', loader), getattr(loader, 'num_workers', 0)
    size = getattr(loader, 'batch_size', None)
    size = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', size)
    return {
        'workers': int(workers) if isinstance(workers, Integral) else 0,
        'takes_workers': isinstance(loader, DataLoader),
        'persistent': bool(getattr(loader, 'persistent_workers', False)),
        'pinned': bool(getattr(loader, 'pin_memory', False)),
        'batch_size': int(size) if isinstance(size, Integral) else None,
        'iterable': isinstance(dataset, IterableDataset),
        'dataset': _place_of(dataset),
    }


def _place_of(dataset: object) -> str:
    kind = type(dataset)
    for name in ('__getitem__', '__iter__'):
        code = getattr(getattr(kind, name, None), '__code__', None)
        if code and not code.co_filename.endswith(os.path.join('data', 'dataset.py')):
            file = os.path.basename(code.co_filename)
            return f'{kind.__name__}.{name} ({file}:{code.co_firstlineno})'
    return kind.__name__
