"""Sharding a model one unit at a time, and getting weights into its shards."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner_pkg.compat import heap
from runner_pkg.compat.deferred import Deferred
from runner_pkg.compat.optim import wrappers_of
from runner_pkg.distributed import comm, fsdp_plan
from runner_pkg.errors import ConfigError

if TYPE_CHECKING:
    from runner_pkg.config.sections import FsdpConfig


def shard(model: nn.Module, device: torch.device, cfg: 'FsdpConfig') -> nn.Module:
    """The model is on the host. Only the unit that is being sharded is ever whole on the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device.type == 'cpu' and not hasattr(torch.cpu.Stream, 'record_event'):
        raise ConfigError(f'fsdp: torch {torch.__version__} cannot shard on the CPU. Upgrade it.')
    if any(each.is_meta for each in model.parameters()):
        raise ConfigError(
            'fsdp: the model is on the meta device, so it has no weights. Give it as '
            'dict(type=...), which is built without memory and keeps its initialisation.'
        )
    options: dict[str, Any] = {}
    if cfg.reshard_after_forward is not None:
        options['reshard_after_forward'] = cfg.reshard_after_forward
    casting = {'mp_policy': fsdp_plan.policy(cfg.mp_policy)} if cfg.mp_policy else {}
    units = fsdp_plan.units_of(model, cfg.layers, cast=bool(casting))
    buffers: dict[torch.Tensor, torch.Tensor] = {}
    tapes = {each.tape for each in _held_by(model) if isinstance(each, Deferred)}
    mesh, done = init_device_mesh(device.type, (comm.world_size(),)), set[nn.Module]()
    for unit in [*reversed(units), model]:
        _bring([each for each in unit.modules() if each not in done], device, buffers)
        done.update(unit.modules())
        fully_shard(
            unit, mesh=mesh, **options, **({} if fsdp_plan.keeps_its_dtype(unit) else casting)
        )
        heap.give_back_what_is_freed()
    for tape in tapes:
        tape.close()
    return model.to(device)  # which tells a data preprocessor


def point_at_shards(
    optimizer: Optimizer, names: Mapping[nn.Parameter, str], model: nn.Module
) -> None:
    """Sharding replaces each parameter. `names` are those of the parameters from before it."""
    sharded = dict(model.named_parameters(remove_duplicate=False))
    for group in optimizer.param_groups:
        for index, whole_parameter in enumerate(group['params']):
            if whole_parameter not in names:
                continue
            group['params'][index] = shard = sharded[names[whole_parameter]]
            if state := optimizer.state.pop(whole_parameter, None):  # Adagrad has some at once
                optimizer.state[shard] = {key: sharded_as(shard, state[key]) for key in state}


def _own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(recurse=False, remove_duplicate=False))}


def _held_by(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        yield from (*_own_state(module).values(), *vars(module).values())


def _bring(
    modules: list[nn.Module], device: torch.device, buffers: dict[torch.Tensor, torch.Tensor]
) -> None:
    """Give their tensors rank 0's values, on the device. `buffers` has those that are there
    already, since units may share them."""
    brought: dict[torch.Tensor, torch.Tensor] = {}
    for module in modules:
        for name, tensor in _own_state(module).items():
            if tensor not in brought and tensor not in buffers:
                brought[tensor] = real = tensor.made() if isinstance(tensor, Deferred) else tensor
                if not is_dtensor(real):  # a copy, since it may be mapped from a file
                    real.data = real.data.to(device, copy=real is tensor)
                if not isinstance(real, nn.Parameter):
                    buffers[tensor] = real
            setattr(module, name, brought[tensor] if tensor in brought else buffers[tensor])
        vars(module).update(
            {k: v.made() for k, v in vars(module).items() if isinstance(v, Deferred)}
        )
    comm.broadcast_in_place([each for each in brought.values() if not is_dtensor(each)])


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, 'set_requires_gradient_sync')


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get('torch.distributed.tensor')  # slow to import, and needed only if used
    return module is not None and isinstance(value, module.DTensor)


def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor that may be sharded, in which case every rank must call this."""
    result: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return result


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard, or the tensor itself if it is not sharded."""
    return tensor.to_local() if hasattr(tensor, 'to_local') else tensor


def mesh_of(model: Any) -> Any:
    return next((p.device_mesh for p in model.state_dict().values() if is_dtensor(p)), None)


def _needs_cutting(like: Any, value: Any) -> bool:
    return is_dtensor(like) and not is_dtensor(value) and getattr(value, 'shape', 0) == like.shape


def sharded_as(like: Any, value: Any) -> Any:
    if not _needs_cutting(like, value):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(like.device), like.device_mesh, like.placements)


@torch.no_grad()
def put_into_shards(model: nn.Module, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each rank reads its own rows alone. Returns what `load_state_dict` can finish with."""
    own, result = model.state_dict() if is_sharded(model) else {}, dict(weights)
    for key, value in weights.items():
        if _needs_cutting(like := own.get(key), value) and like is not None:
            if len(like.placements) > 1 or not like.placements[0].is_shard(0):  # the user's own
                result[key] = sharded_as(like, value)
                continue
            local = like.to_local()
            rows_per_rank = -(-len(value) // like.device_mesh.size())
            first = like.device_mesh.get_local_rank() * rows_per_rank
            local.copy_(value[first : first + len(local)])
            heap.let_go_of(value)  # the system maps pages beside those that were read
            result[key] = like
    return result


def shard_optimizer_state(optim_wrapper: Any) -> None:
    for wrapper in wrappers_of(optim_wrapper):
        for parameter, state in wrapper.optimizer.state.items():
            if is_dtensor(parameter):
                state.update({key: sharded_as(parameter, value) for key, value in state.items()})


def local_parameters(model: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """The parameters on which this rank's gradients gather: under FSDP the unsharded ones, of one
    unit at a time."""
    if not is_sharded(model):
        yield from model.named_parameters()
        return
    for unit in filter(is_sharded, model.modules()):
        unit.unshard()
        yield from [(name, each) for name, each in model.named_parameters() if not is_dtensor(each)]
        unit.reshard()


def reshard(model: Any) -> None:
    for module in filter(is_sharded, model.modules()):
        module.reshard()
