"""DDP and FSDP2 around a model, and what an exact resume needs of each."""

import inspect
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, convert_sync_batchnorm, is_model_wrapper
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner_pkg.compat.optim import wrappers_of
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.registry import MODEL_WRAPPERS, lookup

_SMALL = 4096
_orders: weakref.WeakKeyDictionary[nn.Module, dict[int, None]] = weakref.WeakKeyDictionary()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own model, without a DDP wrapper around it."""
    return cast(nn.Module, model.module) if is_model_wrapper(model) else model


def wrap(model: nn.Module, device: torch.device, settings: Mapping[str, Any]) -> nn.Module:
    if settings.get('sync_bn') and device.type == 'cpu':
        MMLogger.get_current_instance().warning(
            'sync_bn has no effect on the CPU: each rank normalises with its own batch.'
        )
    elif settings.get('sync_bn'):
        kind = settings['sync_bn']
        model = convert_sync_batchnorm(model, 'torch' if kind is True else kind)
    if settings.get('fsdp'):
        return _shard(model, device, settings['fsdp'])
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
    return wrapped


def _buffer_option() -> str:
    """Newer versions of torch have renamed it, and warn about the old name."""
    known = inspect.signature(DistributedDataParallel.__init__).parameters
    return 'forward_sync_buffers' if 'forward_sync_buffers' in known else 'broadcast_buffers'


def _shard(model: nn.Module, device: torch.device, cfg: Any) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    options = dict(cfg) if isinstance(cfg, Mapping) else {}
    names = options.pop('layers', None)
    classes = {type(module).__name__ for module in model.modules()}
    for name in set(names or ()) - classes:
        raise ConfigError(f"fsdp.layers: the model has no '{name}' layer.{suggest(name, classes)}")
    if names:
        units = [module for module in model.modules() if type(module).__name__ in names]
    else:  # repeated blocks live in lists
        units = [each for m in model.modules() if isinstance(m, nn.ModuleList) for each in m]
        units = [unit for unit in units if not isinstance(unit, nn.ModuleList | nn.ModuleDict)]
    broadcast_state(model)
    mesh = init_device_mesh(device.type, (comm.world_size(),))
    for unit in [*reversed([unit for unit in units if unit is not model]), model]:
        fully_shard(unit, mesh=mesh, **options)
    return model


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, 'set_requires_gradient_sync')


def is_ddp(model: nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel)


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get('torch.distributed.tensor')  # slow to import, and needed only if used
    return module is not None and isinstance(value, module.DTensor)


def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor that may be sharded, in which case every rank must call this."""
    result: torch.Tensor = tensor.full_tensor() if _is_dtensor(tensor) else tensor
    return result


def mesh_of(model: Any) -> Any:
    return next((p.device_mesh for p in model.state_dict().values() if _is_dtensor(p)), None)


def _sharded_as(like: Any, value: Any) -> Any:
    if not _is_dtensor(like) or _is_dtensor(value) or getattr(value, 'shape', None) != like.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(like.device), like.device_mesh, like.placements)


def shard_like(model: nn.Module, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Whole tensors, cut as an FSDP model's own are."""
    own = model.state_dict() if is_sharded(model) else {}
    return {key: _sharded_as(own.get(key), value) for key, value in weights.items()}


def shard_optimizer_state(optim_wrapper: Any) -> None:
    for wrapper in wrappers_of(optim_wrapper):
        for parameter, state in wrapper.optimizer.state.items():
            if _is_dtensor(parameter):
                state.update({key: _sharded_as(parameter, value) for key, value in state.items()})


@contextmanager
def local_parameters(model: Any) -> Iterator[list[tuple[str, nn.Parameter]]]:
    """The parameters on which this rank's gradients gather: under FSDP, the unsharded ones."""
    units = [module for module in model.modules() if is_sharded(module)]
    for unit in units:
        unit.unshard()
    yield list(model.named_parameters())
    reshard(model)


def reshard(model: Any) -> None:
    for module in model.modules():
        if is_sharded(module):
            module.reshard()


def broadcast_state(model: nn.Module, *, only_buffers: bool = False) -> None:
    """Small tensors of one type travel together, since each broadcast has a fixed cost."""
    if comm.world_size() == 1:
        return
    groups: dict[Any, list[torch.Tensor]] = {}
    for tensor in [*model.buffers(), *(() if only_buffers else model.parameters())]:
        if not _is_dtensor(tensor):
            key = (tensor.dtype, tensor.device.type) if tensor.numel() <= _SMALL else id(tensor)
            groups.setdefault(key, []).append(tensor.data)
    for tensors in groups.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.broadcast(flat, 0)
        for tensor, part in zip(
            tensors, torch.split(flat, [t.numel() for t in tensors]), strict=True
        ):
            tensor.copy_(part.view(tensor.shape))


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
    if ddp.find_unused_parameters or ddp.static_graph or set(order) != wanted:
        return
    ddp.require_forward_param_sync = True
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    # Backward takes the newest node first.
    torch.stack([parameters[index].sum() * 0 for index in reversed(order)]).sum().backward()  # type: ignore[no-untyped-call]
    for parameter in parameters:
        parameter.grad = None
