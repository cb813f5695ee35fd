"""Loaders and evaluators."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from mmengine.dataset import DefaultSampler, pseudo_collate, worker_init_fn
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader, IterableDataset, default_collate

from runner_pkg.compat.loaders import first_samples
from runner_pkg.config.signatures import arguments_in, arguments_of, find_class
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import has_accelerator
from runner_pkg.errors import ConfigError
from runner_pkg.evaluation.function_metric import FunctionMetric
from runner_pkg.registry import (
    DATA_SAMPLERS,
    DATASETS,
    EVALUATOR,
    FUNCTIONS,
    METRICS,
    TARGET,
    instantiate,
    lookup,
    resolved,
)


def build_loader(
    cfg: Any,
    seed: int | None,
    *,
    training: bool = True,
    plain: bool = False,
    same_seed: bool = True,
) -> Any:
    """`plain` says that the model takes stacked tensors, and has no data preprocessor."""
    if not isinstance(cfg, Mapping):
        return cfg
    if TARGET in cfg:
        return instantiate(cfg)
    options = {key: value for key, value in cfg.items() if key != '_scope_'}
    if options.get('dataset') is None:
        raise ConfigError("'dataset' is missing.")
    dataset = _build_dataset(options.pop('dataset'), options)
    # These need workers. Dropping them lets `num_workers=0` alone turn workers off.
    for key in () if options.get('num_workers') else ('persistent_workers', 'prefetch_factor'):
        options.pop(key, None)
    if not has_accelerator():
        options.pop('pin_memory', None)
    quiet = options.pop('disable_subprocess_warning', False)
    own_init = options.get('worker_init_fn')
    # mmengine's function would give a stream's workers the same seeds in every pass.
    if own_init or seed is None or isinstance(dataset, IterableDataset):
        options['worker_init_fn'] = _function(own_init)
    else:
        count = options.get('num_workers', 0)
        options['worker_init_fn'] = partial(
            worker_init_fn,
            num_workers=count,
            rank=comm.rank(),
            seed=seed,
            disable_subprocess_warning=quiet,
        )
    # A config that names a sampler is written for mmengine, whose default leaves fields in lists.
    default = default_collate if plain else pseudo_collate if 'sampler' in options else collate
    options['collate_fn'] = _function(options.get('collate_fn')) or default
    if not callable(options['collate_fn']):
        raise ConfigError(
            f'collate_fn should be a dict or callable object, not {cfg["collate_fn"]!r:.40}.'
        )
    if options.get('batch_size', 1) is None and 'collate_fn' not in cfg:
        del options['collate_fn']
    if not isinstance(dataset, IterableDataset):
        _add_samplers(options, dataset, seed if same_seed else None, training)
    elif any(options.pop(key, None) for key in ('sampler', 'batch_sampler', 'shuffle')):
        raise ConfigError('an iterable dataset orders itself, so it takes no sampler or shuffle.')
    with warnings.catch_warnings():  # the diagnosis says so, if there are too many workers
        warnings.filterwarnings('ignore', message='This DataLoader will create')
        return (_loader_class(dataset, options) if training else DataLoader)(dataset, **options)


def build_dataloader(dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False) -> Any:
    """`build_loader` under the name and signature that OpenMMLab's code calls."""
    return build_loader(dataloader, seed, same_seed=not diff_rank_seed)


def list_collate(samples: list[Sequence[Any]]) -> list[list[Any]]:
    """A list for each field and nothing stacked, as torchvision's detectors take them."""
    return [list(field) for field in zip(*samples, strict=True)]


FUNCTIONS.register_module(module=list_collate)


def collate(samples: list[Any]) -> Any:
    """Stack what can be stacked. Anything else is left in lists, for a data preprocessor."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if type(first) in (tuple, list):
        return [collate(list(field)) for field in zip(*samples, strict=True)]
    ragged = len({getattr(sample, 'shape', None) for sample in samples}) > 1
    try:
        return samples if ragged or isinstance(first, BaseDataElement) else default_collate(samples)
    except TypeError:
        return samples


def _build_dataset(dataset: Any, options: dict[str, Any]) -> Any:
    if isinstance(dataset, Mapping):
        dataset = DATASETS.build(resolved(DATASETS, dataset))
        if hasattr(dataset, 'full_init'):
            dataset.full_init()
    batches = options.pop('num_batch_per_epoch', None)
    if batches is None:
        return dataset
    size = options.get('batch_size') or (options.get('batch_sampler') or {}).get('batch_size', 1)
    return first_samples(dataset, min(len(dataset), batches * size * comm.world_size()))


def _add_samplers(options: dict[str, Any], dataset: Any, seed: int | None, training: bool) -> None:
    if not len(dataset):
        raise ConfigError('the dataset is empty.')
    sampler, batch_sampler = options.pop('sampler', None), options.pop('batch_sampler', None)
    shuffle = options.pop('shuffle', None)
    if sampler is not None and shuffle is not None:
        raise ConfigError("give either 'sampler' or 'shuffle', not both.")
    if sampler is None:
        sampler = {'type': DefaultSampler, 'shuffle': training if shuffle is None else shuffle}
    if isinstance(sampler, Mapping):
        cfg = resolved(DATA_SAMPLERS, sampler)
        if cfg['type'] is DefaultSampler and not training:
            cfg['round_up'] = False  # padding would count some samples twice
        offered, taken = {'dataset': dataset, 'seed': seed}, arguments_of(cfg['type'])[0]
        offered['data_source'] = dataset  # the name that torch's samplers use
        names = ('dataset', 'seed') if taken is None else offered.keys() & taken.keys()
        sampler = DATA_SAMPLERS.build(cfg, default_args={name: offered[name] for name in names})
    if isinstance(batch_sampler, Mapping):
        offered = {'sampler': sampler, 'batch_size': options.pop('batch_size', 1)}
        cfg = resolved(DATA_SAMPLERS, batch_sampler)
        taken = arguments_of(cfg['type'])[0]
        if taken is not None:
            offered.update(dataset=dataset, data_source=dataset, seed=seed)
        defaults = {key: value for key, value in offered.items() if taken is None or key in taken}
        batch_sampler = DATA_SAMPLERS.build(cfg, default_args=defaults)
    options.update(
        {'sampler': sampler} if batch_sampler is None else {'batch_sampler': batch_sampler}
    )


def _function(cfg: Any) -> Any:
    if not isinstance(cfg, Mapping):
        return cfg
    kind, arguments = find_class(FUNCTIONS, cfg), arguments_in(resolved(FUNCTIONS, cfg))
    # A class that has `__call__`, such as a collator, makes the function.
    makes_one = isinstance(kind, type) and any('__call__' in vars(each) for each in kind.__mro__)
    return kind(**arguments) if makes_one else partial(kind, **arguments)


def _loader_class(dataset: Any, options: dict[str, Any]) -> Any:
    """Only torchdata's loader can collect the state of an iterable dataset from workers."""
    stateful = isinstance(dataset, IterableDataset) and hasattr(dataset, 'state_dict')
    if stateful and options.get('num_workers') and find_spec('torchdata'):
        return resolve_name('torchdata.stateful_dataloader.StatefulDataLoader')
    return DataLoader


def build_evaluator(cfg: Any) -> Any:
    if isinstance(cfg, Evaluator):
        return cfg
    if isinstance(cfg, Mapping) and 'metrics' in cfg and not _is_torchmetric(cfg):
        kind = lookup(EVALUATOR, cfg.get('type', 'Evaluator'), cfg.get('_scope_'))
        if isinstance(kind, type) and issubclass(kind, Evaluator):
            metrics = _metrics(cfg['metrics']) if kind is Evaluator else cfg['metrics']
            return EVALUATOR.build({**cfg, 'type': kind, 'metrics': metrics})
    return Evaluator(_metrics(cfg))


def _is_torchmetric(metric: Any) -> bool:
    return any(kind.__module__.startswith('torchmetrics.') for kind in type(metric).__mro__)


def given_to_a_metric(kind: Any) -> list[str]:
    """The names of the two lists, if it is a function of the predictions and the targets."""
    return arguments_of(kind)[1][:2] if inspect.isfunction(kind) else []


def _metrics(cfg: Any) -> list[Any]:
    metrics = []
    for metric in cfg if isinstance(cfg, list | tuple) else [] if cfg is None else [cfg]:
        if isinstance(metric, dict):
            metric = resolved(METRICS, metric)
            lists = given_to_a_metric(metric['type'])
            if len(lists) == 2 and metric.keys().isdisjoint(lists):
                metric = partial(metric['type'], **arguments_in(metric))
            else:
                metric = METRICS.build(metric)
        if _is_torchmetric(metric):
            metric = METRICS.build({'type': 'runner_pkg.TorchMetric', 'metric': metric})
        elif inspect.isroutine(metric) or isinstance(metric, partial):
            metric = FunctionMetric(metric)
        if isinstance(metric, type):
            raise ConfigError(f'{metric.__name__} is a class. Write {metric.__name__}(...).')
        if not (hasattr(metric, 'process') and hasattr(metric, 'evaluate')):
            raise ConfigError(
                f'{type(metric).__name__} is no metric. Give one of torchmetrics, a subclass of '
                "mmengine's BaseMetric, or a function (preds, targets) that returns a dict."
            )
        metrics.append(metric)
    return metrics
