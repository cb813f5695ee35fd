"""Several sets in `val_dataloader` or `test_dataloader`, and the evaluator of each."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from runner_pkg.config.samples import is_loader
from runner_pkg.errors import ConfigError, suggest


class SetConfig(NamedTuple):
    """The paths say where in the config the loader and the evaluator are."""

    prefix: str
    loader: Any
    loader_path: str
    evaluator: Any
    evaluator_path: str


def only_set(settings: Mapping[str, Any], phase: str) -> SetConfig:
    loader, evaluator = f'{phase}_dataloader', f'{phase}_evaluator'
    return SetConfig('', settings.get(loader), loader, settings.get(evaluator), evaluator)


def sets_in(settings: Mapping[str, Any], phase: str) -> list[SetConfig]:
    """A list of anything but loaders is one set: its batches."""
    whole = only_set(settings, phase)
    loaders, evaluators = whole.loader, whole.evaluator
    if isinstance(loaders, Mapping) and not is_loader(loaders):
        places = {name: (f'{name}/', f'.{name}') for name in loaders}
        own = isinstance(evaluators, Mapping) and not evaluators.keys() & {'type', 'metrics'}
    elif isinstance(loaders, list | tuple):
        places = {index: (f'set{index}/', f'[{index}]') for index in range(len(loaders))}
        own = isinstance(evaluators, list | tuple)
    else:
        return [whole]
    is_a_set = _is_a_named_set if isinstance(loaders, Mapping) else is_loader
    if not places or not all(is_a_set(loaders[key]) for key in places):
        return [whole]
    if own:
        evaluators = _one_for_each(evaluators, list(places))
    return [
        SetConfig(
            prefix,
            loaders[key],
            whole.loader_path + place,
            evaluators.get(key) if own else evaluators,
            whole.evaluator_path + (place if own else ''),
        )
        for key, (prefix, place) in places.items()
    ]


def _is_a_named_set(value: object) -> bool:
    return is_loader(value) or (
        isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    )


def _one_for_each(evaluators: Any, keys: list[Any]) -> Mapping[Any, Any]:
    if isinstance(evaluators, Mapping):
        for name in evaluators.keys() - keys:
            raise ConfigError(f"there is no set '{name}'.{suggest(name, keys)}")
        return evaluators
    if len(evaluators) != len(keys):
        raise ConfigError(
            f'a list needs one entry for each of the {len(keys)} sets, and has {len(evaluators)}. '
            'To give every set the same metrics, write dict(metrics=[...]).'
        )
    return dict(enumerate(evaluators))
