"""Every operator of the device: the CPU's kernel, and what a GPU would do besides."""

import warnings
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from tests.device.nondeterministic import NONDETERMINISTIC
from tests.device.sim.api import api
from tests.device.sim.memory import (
    CPU_KERNEL,
    adopt,
    is_pinned,
    is_sim,
    note_copy,
    on_host,
    pin,
    point,
)
from tests.device.sim.queue import context, index_of, stream_of

aten = torch.ops.aten
# The host must wait for these, to learn a value or the shape of the result.
_WAITING = {'_local_scalar_dense', 'equal', 'nonzero', 'masked_select', '_unique2', 'bincount'}
_INDEXING = {'index', 'index_put', 'index_put_', '_index_put_impl_'}
_OF_LAYOUT_ALONE = (
    *('as_strided', 'view', '_reshape_alias', 'unfold', 'view_as_real', 'view_as_complex'),
    *('set_.source_Storage', 'set_.source_Tensor', 'set_.source_Storage_storage_offset'),
)
# torch would turn these into calls that only a compiled back end can answer.
_TAKEN_WHOLE = ('convolution', '_convolution', 'convolution_backward')
_COLLECTIVES = ('allreduce_', 'broadcast_', 'allgather_', '_allgather_base_', 'barrier')
_libraries = []
_written = weakref.WeakKeyDictionary()  # for each storage: the stream, and when it will be done


@contextmanager
def _drawing():
    host = torch.get_rng_state()
    torch.set_rng_state(api.generator.get_state())
    try:
        yield
    finally:
        api.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _check(name, tensors):
    if name in NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f'{name} does not have a deterministic implementation on sim.')
    if name not in _INDEXING and any(each.ndim and not is_sim(each) for each in tensors):
        raise RuntimeError(f'{name}: Expected all tensors to be on the same device, sim and cpu.')
    if len({each.device for each in tensors if is_sim(each)}) > 1:
        raise RuntimeError(
            f'{name}: Expected all tensors to be on the same device, sim:0 and sim:1.'
        )


def _read(tensors, stream):
    """On a GPU this would give old values, in silence."""
    for tensor in filter(is_sim, tensors):
        writer, done_at = _written.get(tensor.untyped_storage(), (stream, 0.0))
        if writer is not stream and writer.device == stream.device and done_at > stream.add(0.0):
            raise RuntimeError('sim error: a stream reads what another has yet to write')


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    _check(name, tensors)
    index = index_of(kwargs.get('device') or next((t.device for t in tensors if is_sim(t)), None))
    queue = stream_of(index)
    _read(tensors, queue)
    done_at = queue.add(context.op_s)
    if name in _WAITING or (name == 'index' and any(t.dtype == torch.bool for t in tensors[1:])):
        queue.wait(name)
    given = {}

    def lowered(value):
        if isinstance(value, torch.device) and value.type == 'sim':
            return torch.device('cpu')
        if not is_sim(value):
            return value
        # An empty one may be an `out` that the kernel will resize.
        host = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        given[id(host)] = host, value
        return host

    def lifted(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            new = adopt(value if value.untyped_storage().resizable() else value.clone(), index)
            _written[new.untyped_storage()] = queue, done_at
            return new
        original = given[id(value)][1]
        if value.shape != original.shape:
            point(original, adopt(value, index).untyped_storage(), value)
        return original

    args, kwargs = tree_map(lowered, (args, kwargs))
    with _drawing() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        return tree_map(lifted, op(*args, **kwargs))


def _resize(tensor, size, memory_format=None):
    shape = torch.empty(size, dtype=tensor.dtype, memory_format=memory_format)
    if (
        shape.nbytes + tensor.storage_offset() * tensor.itemsize
        <= tensor.untyped_storage().nbytes()
    ):
        return aten.resize_.default.redispatch(
            CPU_KERNEL, tensor, size, memory_format=memory_format
        )
    return point(tensor, adopt(shape, tensor.device.index).untyped_storage(), shape)


def _copy(source, target, non_blocking=False):
    """Only a copy from or to pinned memory can leave the host free. One to the host then holds
    rubbish until the host has seen the queue pass it."""
    values = on_host(source) if is_sim(source) else source
    crosses = is_sim(source) != is_sim(target)
    host, queue = (
        target if is_sim(source) else source,
        stream_of((source if is_sim(source) else target).device),
    )
    _read([source], queue)
    queue.add(context.op_s)
    if crosses and non_blocking and is_pinned(host):
        note_copy(host)
    if crosses and not (non_blocking and is_pinned(host)):
        queue.wait(f'a copy to {target.device.type}')
    elif not is_sim(target):
        queue.deliver_later(_delivery(values.clone(), target))
        target.data.fill_(float('nan') if target.is_floating_point() else 1)
        return target
    (on_host(target) if is_sim(target) else target).copy_(values)
    return target


def _delivery(values, target):
    """It does not keep the target's memory from being freed."""
    memory, dtype = weakref.ref(target.untyped_storage()), target.dtype
    view = target.storage_offset(), target.shape, target.stride()

    def deliver():
        if (storage := memory()) is not None:
            torch.empty(0, dtype=dtype).set_(storage, *view).copy_(values)

    return deliver


def _collective(op, *args):
    """gloo does the work, and the host never seems to wait for it."""
    hosts = tree_map(lambda value: on_host(value) if is_sim(value) else value, args)
    result = op(*hosts)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    future = torch.futures.Future()
    future.set_result(args[0])
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], done) if isinstance(result, tuple) else done


def _to_copy(source, *, non_blocking=False, device=None, **options):
    """As with CUDA, a copy to the host that must not block gets pinned memory."""
    options.pop('pin_memory', None)
    target = torch.empty_like(source, device=device, **options)
    return _copy(source, pin(target) if non_blocking and target.is_cpu else target, non_blocking)


def _cast_and_call(op, *args):
    """Mixed precision, for the layers that the tests have."""
    dtype = torch.get_autocast_dtype('sim') if op in _LOW_PRECISION else torch.float32
    with torch.autocast('sim', enabled=False):
        return op(*(t.to(dtype) if is_sim(t) and t.is_floating_point() else t for t in args))


_LOW_PRECISION = (aten.linear.default, aten.conv2d.default, aten.matmul.default)
_FULL_PRECISION = (aten.cross_entropy_loss.default, aten.mse_loss.default)


def _overload(name):
    packet, _, variant = name.partition('.')
    return getattr(getattr(aten, packet), variant or 'default')


def register():
    every, some = torch.library.Library('_', 'IMPL'), torch.library.Library('aten', 'IMPL')
    exchanges = torch.library.Library('c10d', 'IMPL')
    _libraries.extend([every, some, exchanges])
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # that they override torch's
        for name in _COLLECTIVES:
            exchanges.impl(
                name, partial(_collective, getattr(torch.ops.c10d, name).default), 'PrivateUse1'
            )
    every.fallback(_run, 'PrivateUse1')
    every.fallback(torch.library.fallthrough_kernel, 'AutocastPrivateUse1')
    for name in _OF_LAYOUT_ALONE:
        some.impl(name, partial(_overload(name).redispatch, CPU_KERNEL), 'PrivateUse1')
    for name in _TAKEN_WHOLE:
        some.impl(name, partial(_run, _overload(name)), 'PrivateUse1')
    for name, kernel in (('resize_', _resize), ('_copy_from', _copy), ('_to_copy', _to_copy)):
        some.impl(name, kernel, 'PrivateUse1')
    # So that `module.to` keeps its parameters, and with them their ties.
    some.impl('_has_compatible_shallow_copy_type', lambda *_: True, 'PrivateUse1')
    for op in (*_LOW_PRECISION, *_FULL_PRECISION):
        some.impl(op, partial(_cast_and_call, op), 'AutocastPrivateUse1')
