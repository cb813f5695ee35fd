"""The private parts of torch that we rely on, and what becomes of a run that lacks one."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import torch

_ITERATOR = 'torch.utils.data.dataloader:_MultiProcessingDataLoaderIter'


def _names_in(function: Any) -> tuple[str, ...]:
    """`diagnose` may have wrapped it before a script imports us."""
    inner = _names_in(function.__wrapped__) if hasattr(function, '__wrapped__') else ()
    return (*function.__code__.co_names, *inner)


@dataclass(frozen=True)
class Private:
    """Each name is `module:attribute`. After a space come the attributes that its code must use."""

    names: tuple[str, ...]
    without: str = ''

    @cached_property
    def lacking(self) -> str | None:
        for each in self.names:
            name, *attributes = each.split()
            try:
                found = resolve_name(name)
                used = _names_in(found) if attributes else ()
            except (ImportError, AttributeError):
                return name
            for attribute in set(attributes) - set(used):
                return f'{attribute} in {name}'
        return None

    def __bool__(self) -> bool:
        return self.lacking is None


ESSENTIAL = Private(
    (
        'torch.utils._pytree:tree_flatten',
        'torch.utils._python_dispatch:TorchDispatchMode',
        'torch.nn.modules.batchnorm:_NormBase',
        'torch.nn.modules.batchnorm:_BatchNorm',
        'torch.nn:Module.register_buffer _buffers',
        'torch.utils.data:DataLoader.__iter__ _iterator',
        'torch.utils.data.dataloader:_BaseDataLoaderIter._reset _index_sampler',
        'torch.utils.data.dataloader:_BaseDataLoaderIter._next_index',
    )
)
WORKERS = Private(
    (
        f'{_ITERATOR}._shutdown_workers _workers _worker_pids_set _workers_done_event',
        f'{_ITERATOR}._shutdown_workers _pin_memory_thread _pin_memory_thread_done_event',
        f'{_ITERATOR}._shutdown_workers _worker_result_queue',
        'torch.utils.data._utils.signal_handling:_remove_worker_pids',
    ),
    'a stop waits for the batches that loader workers are making',
)
WORKER_TURNS = Private(
    (f'{_ITERATOR}._try_put_index _worker_queue_idx_cycle',),
    'a resume may differ if the dataset has state in its workers',
)
TASKS = Private(
    (
        f'{_ITERATOR}._try_put_index _index_queues _send_idx _task_info _prefetch_factor',
        'torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch',
        'torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch',
    ),
    "a profile has no tracks for the loader's workers",
)
VERSIONS = Private(('torch:Tensor._version',), 'a resume may repeat one validation')
BACKWARD_END = Private(
    ('torch.autograd:Variable._execution_engine.queue_callback',),
    'waiting for other ranks is counted as backward',
)
STORE = Private(
    ('torch.distributed.distributed_c10d:_get_default_store',),
    'the watchdog cannot say which rank is behind',
)
BUCKETS = Private(
    (
        'torch.distributed:Reducer.prepare_for_forward',
        'torch.distributed:Reducer.prepare_for_backward',
    ),
    'a resume on three ranks or more may differ in its last bits',
)
PROFILERS = Private(
    (
        'torch.autograd:_profiler_enabled',
        'torch.autograd.profiler:KinetoStepTracker._step_dict',
        'torch.autograd.profiler:profile._prepare_trace',
    ),
    'a profiler of your own is not noticed, and must not overlap with ProfilerHook',
)
STAND_INS = Private(
    ('torch:Tensor._make_wrapper_subclass', 'torch._C:_disabled_torch_function_impl'),
    'under fsdp each rank builds the whole model on the host',
)
MODES = Private(
    tuple(
        f'torch.overrides:_{name}'
        for name in ('pop_mode', 'push_mode', 'get_current_function_mode_stack')
    ),
    '--smoke does not look for silent mistakes',
)
CALLS = Private(
    (
        'torch.nn:Module._call_impl',
        'torch.autograd.graph:_engine_run_backward',
        'torch.autograd:_get_sequence_nr',
        'torch._C:_are_functorch_transforms_active',
        'torch._C:DisableTorchFunction',
    ),
    'the diagnosis does not look into layers and the calls of a step',
)
USES = Private(
    ('torch._C:_storage_Use_Count',),
    'a fault of the device may abort the process before it is reported',
)


def require_essentials() -> None:
    if not ESSENTIAL:
        raise ImportError(
            f'runner_pkg needs {ESSENTIAL.lacking}, which torch {torch.__version__} does not have. '
            'Upgrade runner_pkg, or install a version of torch that its README lists as tested.'
        )


def fallback_warnings() -> list[str]:
    """A warning for each fallback that is in force."""
    parts = (
        WORKERS,
        WORKER_TURNS,
        TASKS,
        VERSIONS,
        BACKWARD_END,
        STORE,
        BUCKETS,
        PROFILERS,
        STAND_INS,
        MODES,
        CALLS,
        USES,
    )
    return [
        f'torch {torch.__version__} has no {part.lacking}, so {part.without}.'
        for part in parts
        if not part
    ]
