"""Our registries, each a child of mmengine's, and the rule by which a name finds its class."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import mmengine.registry as root
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope, Registry

from runner_pkg.compat.registries import child_in_scope

SCOPE = 'runner_pkg'
_ALL: list[Registry] = []


def _child(parent: Registry, *locations: str) -> Registry:
    registry = Registry(parent.name, parent=parent, scope=SCOPE, locations=list(locations))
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
FUNCTIONS = _child(root.FUNCTIONS)
# mmengine has no registry of these two kinds.
STEPS = Registry('step', scope=SCOPE, locations=['runner_pkg.loops'])
SINKS = Registry('sink', scope=SCOPE, locations=['runner_pkg.logs.sinks'])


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
        import_module(f'{scope}.registry')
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
    """A copy of `cfg` whose type is the class that `lookup` finds, for any registry to build."""
    found = lookup(ours, cfg['type'], cfg.get('_scope_'))
    return {**{key: qualify(value) for key, value in cfg.items()}, 'type': found or cfg['type']}
