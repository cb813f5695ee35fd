"""Our registries, each a child of mmengine's, and the rule by which a name finds its class."""

import inspect
import re
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import mmengine.registry as root
import torch
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope, Registry

from runner_pkg.compat.registries import child_in_scope
from runner_pkg.errors import ConfigError

SCOPE = 'runner_pkg'
_ALL: list[Registry] = []
TARGET = '_target_'  # Hydra's name for `type`
_A_DICT = re.compile(r'\b(dict|Dict|Mapping|\w*Config(Dict|Type)|(Opt)?MultiConfig)\b')


class _Registry(Registry):  # type: ignore[misc]
    """A definition that runs again, as in a notebook's cell, replaces its earlier self."""

    def _register_module(self, module: Any, module_name: Any = None, force: bool = False) -> None:
        names = [module_name] if isinstance(module_name, str) else module_name or [module.__name__]
        earlier = [self.module_dict[name] for name in names if name in self.module_dict]
        again = all(_origin(each) == _origin(module) for each in earlier)
        super()._register_module(module, module_name, force or again)


def _origin(definition: Any) -> tuple[object, object]:
    module = getattr(definition, '__module__', None)
    return module, getattr(definition, '__qualname__', id(definition))


def _child(parent: Registry, *locations: str) -> Registry:
    registry = _Registry(parent.name, parent=parent, scope=SCOPE, locations=list(locations))
    _ALL.append(registry)
    return registry


# mmengine warns when the default scope lacks one of its registries, so all of them are here.
RUNNERS = _child(root.RUNNERS, 'runner_pkg.runner')
RUNNER_CONSTRUCTORS = _child(root.RUNNER_CONSTRUCTORS)
LOOPS = _child(root.LOOPS, 'runner_pkg.loops')
HOOKS = _child(root.HOOKS, 'runner_pkg.hooks')
STRATEGIES = _child(root.STRATEGIES)
DATASETS = _child(root.DATASETS)
DATA_SAMPLERS = _child(root.DATA_SAMPLERS)
TRANSFORMS = _child(root.TRANSFORMS)
MODELS = _child(root.MODELS)
MODEL_WRAPPERS = _child(root.MODEL_WRAPPERS)
WEIGHT_INITIALIZERS = _child(root.WEIGHT_INITIALIZERS)
OPTIMIZERS = _child(root.OPTIMIZERS)
OPTIM_WRAPPERS = _child(root.OPTIM_WRAPPERS, 'runner_pkg.builders.amp')
OPTIM_WRAPPER_CONSTRUCTORS = _child(root.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = _child(root.PARAM_SCHEDULERS)
METRICS = _child(root.METRICS, 'runner_pkg.evaluation')
EVALUATOR = _child(root.EVALUATOR)
TASK_UTILS = _child(root.TASK_UTILS)
VISUALIZERS = _child(root.VISUALIZERS)
VISBACKENDS = _child(root.VISBACKENDS)
LOG_PROCESSORS = _child(root.LOG_PROCESSORS)
INFERENCERS = _child(root.INFERENCERS)
FUNCTIONS = _child(root.FUNCTIONS, 'runner_pkg.builders.data')
# mmengine has no registry of these two kinds.
STEPS = _Registry('step', scope=SCOPE, locations=['runner_pkg.loops'])
SINKS = _Registry('sink', scope=SCOPE, locations=['runner_pkg.logs.sinks'])


def is_our_config(settings: Mapping[str, Any]) -> bool:
    """And not one of an OpenMMLab package, which inherits many settings that it does not use."""
    return settings.get('default_scope', SCOPE) in (SCOPE, 'mmengine')


def has_scope(scope: str) -> bool:
    return any(child_in_scope(ours.parent, scope) is not None for ours in _ALL)


def _in_scope(ours: Registry, scope: str | None) -> Registry:
    """The registry of the same kind in `scope`, or in the default scope."""
    if ours.parent is None:
        return ours
    if scope is None:
        current = DefaultScope.get_current_instance()
        scope = current.scope_name if current else SCOPE
    if scope == SCOPE:
        return ours.parent
    if scope != 'mmengine' and child_in_scope(ours.parent, scope) is None:
        try:
            import_module(f'{scope}.registry')
        except ImportError:
            if not has_scope(scope):
                raise
    theirs = child_in_scope(ours.parent, scope)
    return ours.parent if theirs is None else theirs


def lookup(ours: Registry, name: Any, scope: str | None = None) -> Any:
    """The class that `type=name` means, or None.

    A prefixed name means what it says. A bare name that the user or their scope defines wins;
    next comes ours, and last mmengine's.
    """
    if not isinstance(name, str):
        return name if callable(name) else None
    found = _in_scope(ours, scope).get(name)
    if not callable(found):  # mmengine also resolves the names of modules
        found = None
    if '.' in name or (found and not getattr(found, '__module__', '').startswith('mmengine.')):
        return found
    ours.import_from_location()
    return ours.module_dict.get(name, found)


def known_names(ours: Registry, scope: str | None = None) -> set[str]:
    """Every bare name that `lookup` can find."""
    names: set[str] = set()
    for registry in (ours, _in_scope(ours, scope), _in_scope(ours, SCOPE)):
        registry.import_from_location()
        names.update(registry.module_dict)
    return names


def qualify(value: Any) -> Any:
    """Prefix the nested type names that only our registries hold.

    Look-up goes up and never sideways, so another scope would not find them by a bare name.
    """
    if type(value) in (list, tuple):
        return type(value)(qualify(item) for item in value)
    if not isinstance(value, dict):
        return value
    if TARGET in value:
        return instantiate(value)
    # OpenMMLab's models read their nested settings as attributes, as in `test_cfg.mode`.
    result = ConfigDict() if type(value) is dict else value.copy()
    for key, item in value.items():
        result[key] = qualify(item)
    name = value.get('type')
    if isinstance(name, str):
        holders = [ours for ours in _ALL if name in ours.module_dict]
        if holders and all(_in_scope(ours, None).get(name) is None for ours in holders):
            result['type'] = f'{SCOPE}.{name}'
    return result


def resolved(ours: Registry, cfg: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `cfg` whose type is the class that `lookup` finds, for any registry to build.

    A class that knows nothing of registries gets its nested `dict(type=...)` arguments built,
    except those that it annotates as dicts, or names as mmcv names a config, such as `norm_cfg`.
    """
    found = lookup(ours, cfg['type'], cfg.get('_scope_'))
    takes_objects = found and not _builds_its_own_parts(found)
    as_dicts = _annotated_as_dicts(found) if takes_objects else ()
    arguments = {
        key: _built(value)
        if takes_objects and not (key.endswith('cfg') or key in as_dicts)
        else qualify(value)
        for key, value in cfg.items()
        if key != 'type'
    }
    return {**arguments, 'type': found or cfg['type']}


def _registries() -> list[Registry]:
    return list(dict.fromkeys(each for ours in _ALL for each in _family(_in_scope(ours, SCOPE))))


def _family(registry: Registry) -> list[Registry]:
    return [registry, *(each for child in registry.children.values() for each in _family(child))]


def _builds_its_own_parts(target: Any) -> bool:
    """A registered class does, and a subclass of one or of a class of mmengine's."""
    lineage = [each for each in getattr(target, '__mro__', [target]) if not _is_torchs(each)]
    registered = {id(each) for registry in _registries() for each in registry.module_dict.values()}
    return any(id(each) in registered or _package_of(each) == 'mmengine' for each in lineage)


def _annotated_as_dicts(target: Any) -> set[str]:
    """The arguments that are declared to be a dict, and cannot be an object."""
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return set()
    texts = {parameter.name: str(parameter.annotation) for parameter in parameters}
    return {name for name, text in texts.items() if _A_DICT.search(text) and 'torch.' not in text}


def instantiate(cfg: Mapping[str, Any]) -> Any:
    """What `hydra.utils.instantiate` makes of a dict with `_target_`."""
    try:
        target = resolve_name(cfg[TARGET]) if isinstance(cfg[TARGET], str) else cfg[TARGET]
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import '{cfg[TARGET]}': {error}.") from None
    inner = _with_targets_made if cfg.get('_recursive_', True) else _as_it_is
    given = {key: inner(value) for key, value in cfg.items() if not re.fullmatch('_.+_', key)}
    function = partial(target, *inner(list(cfg.get('_args_', ()))), **given)
    return function if cfg.get('_partial_') else function()


def _as_it_is(value: Any) -> Any:
    return ConfigDict(value) if isinstance(value, dict) else value


def _with_targets_made(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_targets_made, value))
    if not isinstance(value, dict):
        return value
    if TARGET in value:
        return instantiate(value)
    return ConfigDict({key: _with_targets_made(item) for key, item in value.items()})


def _is_torchs(target: Any) -> bool:
    """mmengine registers some of torch's classes, which take objects all the same."""
    return _package_of(target) == 'torch'


def _package_of(target: object) -> str:
    return str(getattr(target, '__module__', '')).partition('.')[0]


def _built(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_built, value))
    if not isinstance(value, dict):
        return value
    if TARGET in value:
        return instantiate(value)
    name = value.get('type')
    kinds = (
        lookup(ours, name) for ours in (TRANSFORMS, MODELS, DATASETS, DATA_SAMPLERS, FUNCTIONS)
    )
    kind = next(filter(None, kinds), None) or getattr(torch.nn, str(name), None)
    if callable(kind):
        arguments = resolved(FUNCTIONS, {**value, 'type': kind})
        return arguments.pop('type')(**arguments)
    if isinstance(name, str) and '.' in name:
        raise ConfigError(f"cannot import '{name}'. Install its package, or fix the name.")
    # Settings, though one of them may be called 'type'.
    result = ConfigDict() if type(value) is dict else value.copy()
    for key, item in value.items():
        result[key] = _built(item)
    return result
