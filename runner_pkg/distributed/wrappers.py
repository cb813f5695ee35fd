"""DDP around a model, and what an exact resume needs of it. FSDP2 is in fsdp.py."""

import inspect
import itertools
import weakref
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel, is_model_wrapper
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner_pkg.compat import private
from runner_pkg.distributed import comm, fsdp
from runner_pkg.distributed.batch_norm import synchronised
from runner_pkg.registry import MODEL_WRAPPERS, lookup

if TYPE_CHECKING:
    from runner_pkg.config.sections import FsdpConfig

_orders: weakref.WeakKeyDictionary[nn.Module, dict[int, None]] = weakref.WeakKeyDictionary()
_exchanged: weakref.WeakKeyDictionary[nn.Module, set[nn.Parameter]] = weakref.WeakKeyDictionary()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own model, without a DDP wrapper around it."""
    return cast(nn.Module, model.module) if is_model_wrapper(model) else model


def wrap(
    model: nn.Module,
    device: torch.device,
    settings: Mapping[str, Any],
    sharding: 'FsdpConfig | None' = None,
) -> nn.Module:
    if settings.get('sync_bn') and device.type != 'cpu':
        kind = settings['sync_bn']
        model = synchronised(model, 'torch' if kind is True else kind)
    if sharding:
        return fsdp.shard(model, device, sharding)
    options = dict(settings.get('model_wrapper_cfg') or {_buffer_option(): False})
    wrapper = lookup(MODEL_WRAPPERS, options.pop('type', MMDistributedDataParallel))
    if wrapper is MMDistributedDataParallel and not hasattr(model, 'data_preprocessor'):
        wrapper = DistributedDataParallel
    if issubclass(wrapper, DistributedDataParallel):
        options.setdefault('device_ids', None if device.type == 'cpu' else [device.index])
        options.setdefault('find_unused_parameters', bool(settings.get('find_unused_parameters')))
    wrapped: nn.Module = wrapper(module=model, **options)
    if type(wrapped) in (DistributedDataParallel, MMDistributedDataParallel):
        _watch_bucket_order(wrapped)
        _exchanged[wrapped] = {weight for weight in model.parameters() if weight.requires_grad}
    return wrapped


def _buffer_option() -> str:
    """Newer versions of torch have renamed it, and warn about the old name."""
    known = inspect.signature(DistributedDataParallel.__init__).parameters
    return 'forward_sync_buffers' if 'forward_sync_buffers' in known else 'broadcast_buffers'


def is_ddp(model: nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel)


def exchanged_by(model: nn.Module) -> set[nn.Parameter] | None:
    """DDP knows only of the parameters that trained when it was made. None for any other model."""
    return _exchanged.get(model)


def broadcast_state(model: nn.Module, *, only_buffers: bool = False) -> None:
    if comm.world_size() > 1:
        tensors = [*model.buffers(), *(() if only_buffers else model.parameters())]
        comm.broadcast_in_place([each for each in tensors if not fsdp.is_dtensor(each)])


def average_gradients(parameters: list[nn.Parameter]) -> None:
    """For parameters outside DDP's model. A rank that has not used one adds zeros."""
    used = comm.any_rank([parameter.grad is not None for parameter in parameters])
    for parameter in itertools.compress(parameters, used):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
        parameter.grad /= comm.world_size()


def _watch_bucket_order(ddp: Any) -> None:
    """Note the order of gradients in the first synced backward, by which DDP lays out buckets."""
    order: dict[int, None] = _orders.setdefault(ddp, {})
    handles: dict[int, Any] = {}
    owner = weakref.proxy(ddp)

    def ready(index: int, parameter: torch.Tensor) -> None:
        if owner.require_forward_param_sync:
            order[index] = None
            handles.pop(index).remove()

    for index, parameter in enumerate(ddp.parameters()):
        if parameter.requires_grad and comm.world_size() > 2:
            handles[index] = parameter.register_post_accumulate_grad_hook(partial(ready, index))


def bucket_order(model: nn.Module) -> list[int]:
    return list(_orders.get(model, ()))


def restore_bucket_order(ddp: Any, order: list[int]) -> None:
    """Show DDP the saved order with a backward pass of zeros.

    It uses another layout for its first step, and with three ranks or more the layout decides
    the order of each sum, and so its last bits.
    """
    if not order or ddp not in _orders or _orders[ddp] or comm.world_size() <= 2:
        return
    parameters = list(ddp.parameters())
    wanted = {index for index, parameter in enumerate(parameters) if parameter.requires_grad}
    if (
        ddp.find_unused_parameters
        or ddp.static_graph
        or set(order) != wanted
        or not private.BUCKETS
    ):
        return
    ddp.require_forward_param_sync = True
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    # Backward takes the newest node first.
    torch.stack([parameters[index].sum() * 0 for index in reversed(order)]).sum().backward()  # type: ignore[no-untyped-call]
    for parameter in parameters:
        parameter.grad = None
