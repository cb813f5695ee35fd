"""How a model is stepped: by its own `train_step`, or as a plain module that gives a loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.structures import BaseDataElement

from runner_pkg.data.batches import as_arguments, count_samples, to_device
from runner_pkg.distributed.wrappers import is_ddp, is_sharded, unwrap
from runner_pkg.errors import ConfigError
from runner_pkg.logs.history import is_scalar

Step = Callable[[Any], Any]
# The samples for the evaluator, what hooks see, and losses with the weight of each.
Evaluated = tuple[list[Any], Any, dict[str, list[tuple[Any, int]]]]


def train_step(runner: Any, compile_cfg: Any) -> Step:
    """The function from a batch to its logged values. It follows a hook that swaps the model."""
    options = dict(compile_cfg) if isinstance(compile_cfg, Mapping) else {}
    wrapper, model = runner.optim_wrapper, runner.model
    if hasattr(unwrap(model), 'train_step'):
        if not hasattr(model, 'train_step'):
            raise ConfigError(
                f"model_wrapper_cfg: {type(model).__name__} cannot call the model's train_step. "
                "Use type='MMDistributedDataParallel' with an mmengine BaseModel."
            )
        if compile_cfg:
            model.train_step = torch.compile(model.train_step, **options)

        def own_step(batch: Any) -> Any:
            return runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper)

        step: Step = own_step
    else:
        step = _plain_step(runner, torch.compile(model, **options) if compile_cfg else None)
    if not is_sharded(model):
        return step

    def sharded_step(batch: Any) -> Any:
        model.set_requires_gradient_sync(wrapper.should_sync())
        return step(batch)

    return sharded_step


def _plain_step(runner: Any, compiled: Any) -> Step:
    wrapper, criterion, device = runner.optim_wrapper, runner.loss, runner.device
    if isinstance(wrapper, OptimWrapperDict):
        raise ConfigError('optim_wrapper: several optimizers need a model with its own train_step.')
    moves = device.type != 'cpu'
    # A plain wrapper's context only stops DDP's sync inside an accumulation.
    needs_context = type(wrapper) is not OptimWrapper or is_ddp(runner.model)

    def forward(batch: Any) -> dict[str, Any]:
        model = runner.model if compiled is None else compiled
        if moves:
            batch = to_device(batch, device)
        if criterion is None:
            return _losses(_call(model, batch), runner.model)
        inputs, target = _pair(batch)
        return _losses(criterion(_call(model, inputs), target), criterion)

    def step(batch: Any) -> dict[str, Any]:
        if needs_context:
            with wrapper.optim_context(runner.model):
                values = forward(batch)
        else:
            values = forward(batch)
        wrapper.update_params(values['loss'])
        return values

    return step


def _call(model: Any, data: Any) -> Any:
    if type(data) is torch.Tensor:
        return model(data)
    if type(data) in (tuple, list):
        return model(*data)
    args, kwargs = as_arguments(data)
    return model(*args, **kwargs)


def _pair(batch: Any) -> Any:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch
    size = f' of {len(batch)}' if isinstance(batch, list | tuple) else ''
    raise ConfigError(
        f'loss: with a loss in the config a batch must be (inputs, target), but the loader gave '
        f'a {type(batch).__name__}{size}.'
    )


def _losses(output: Any, source: Any) -> dict[str, Any]:
    """The loss, and any other single numbers that came with it."""
    if type(output) is torch.Tensor and not output.ndim:
        return {'loss': output}
    loss = _loss_in(output)
    if loss is None:
        shape = f' of shape {tuple(output.shape)}' if isinstance(output, torch.Tensor) else ''
        raise ConfigError(
            f'model: {type(unwrap(source)).__name__} returned a {type(output).__name__}{shape}, '
            "not a loss, a dict with 'loss' or an object with .loss. If it returns predictions, "
            "add loss=dict(type='CrossEntropyLoss') or another loss to the config."
        )
    extras = output.items() if isinstance(output, Mapping) else ()
    # A prediction for a batch of one has one element too, but it has a dimension.
    values = {k: v for k, v in extras if is_scalar(v) and not getattr(v, 'ndim', 0)}
    return {'loss': loss, **{key: value for key, value in values.items() if key != 'loss'}}


def _loss_in(output: Any) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        return output.reshape(()) if output.numel() == 1 else None
    loss = output.get('loss') if isinstance(output, Mapping) else getattr(output, 'loss', None)
    return loss.mean() if isinstance(loss, torch.Tensor) else None


def evaluate(runner: Any, phase: str, batch: Any, *, samples_wanted: bool) -> Evaluated:
    model = unwrap(runner.model)
    if hasattr(model, f'{phase}_step'):
        owner = runner.model if hasattr(runner.model, f'{phase}_step') else model
        return _split_losses(getattr(owner, f'{phase}_step')(batch))
    batch = to_device(batch, runner.device) if runner.device.type != 'cpu' else batch
    if runner.loss is None:
        output = _call(model, batch)
        loss = _loss_in(output)
        prediction = _field(output, ('pred', 'logits')) if loss is not None else output
        target = batch[-1] if isinstance(batch, list | tuple) else _field(batch, _TARGETS)
    else:
        inputs, target = _pair(batch)
        prediction = output = _call(model, inputs)
        loss = _loss_in(runner.loss(output, target))
    count = count_samples(batch) or 1
    samples = []
    if samples_wanted:
        columns = {'pred': _rows(prediction, count), 'target': _rows(target, count)}
        columns.update(_other_fields(output, count))
        samples = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    return samples, output, {} if loss is None else {'loss': [(loss, count)]}


_TARGETS = ('labels', 'label', 'target', 'targets', 'y')


def _field(holder: Any, names: tuple[str, ...]) -> Any:
    get: Any = (
        holder.get if isinstance(holder, Mapping) else lambda name: getattr(holder, name, None)
    )
    return next((get(name) for name in names if get(name) is not None), None)


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and len(value) == count
    return isinstance(value, list) and len(value) == count


def _rows(value: Any, count: int) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        value = value.float()  # metrics call .numpy(), which refuses bf16
    if _has_rows(value, count):
        return list(value)
    if isinstance(value, tuple) and all(_has_rows(part, count) for part in value):
        return list(zip(*value, strict=True))
    return [None] * count


def _other_fields(output: Any, count: int) -> dict[str, list[Any]]:
    fields = output.items() if isinstance(output, Mapping) else ()
    return {key: _rows(value, count) for key, value in fields if _has_rows(value, count)}


def _split_losses(outputs: Any) -> Evaluated:
    """mmengine lets a model append its validation losses as one more data element."""
    last = outputs[-1] if isinstance(outputs, list | tuple) and outputs else None
    if not (isinstance(last, BaseDataElement) and last.keys() == ['loss']):
        return outputs, outputs, {}
    losses = {
        name: [(each, 1) for each in (value if isinstance(value, list) else [value])]
        for name, value in last.loss.items()
    }
    return outputs[:-1], outputs[:-1], losses
