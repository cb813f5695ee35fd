"""mmengine's own Runner: its arguments, its methods that ours never calls, and watching it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import mmengine.runner.runner as stock_module
from mmengine.runner import Runner as Stock

from runner_pkg.compat.patching import replaced

# Its constructor's arguments, in order.
ARGUMENTS = tuple(inspect.signature(Stock.__init__).parameters)[1:]
# A subclass may override these, and ours would never call them. Each would change the result of a
# run that sets any of its keys, and `model` is always set.
_NEVER_CALLED = {
    **dict.fromkeys(('setup_env', 'set_randomness', '_init_model_weights'), ('model',)),
    **dict.fromkeys(
        ('register_hooks', 'register_default_hooks', 'register_custom_hooks'), ('model',)
    ),
    **dict.fromkeys(('build_logger', 'build_message_hub', 'build_visualizer'), ()),
    **dict.fromkeys(('build_log_processor', 'dump_config'), ()),
    'load_or_resume': ('resume', 'load_from'),
    'resume': ('resume',),
    'scale_lr': ('auto_scale_lr',),
    '_maybe_compile': ('compile',),
}


def alias(name: str) -> Any:
    """A second name for an attribute."""
    return property(lambda self: getattr(self, name), lambda self, v: setattr(self, name, v))


def overridden_in_vain(kind: type, ours: type) -> dict[str, tuple[str, ...]]:
    own = kind.__mro__[: kind.__mro__.index(ours)]
    return {name: keys for name, keys in _NEVER_CALLED.items() if any(name in vars(k) for k in own)}


def arguments_for(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What mmengine's `from_cfg` gives a subclass whose constructor names its arguments."""
    parameters = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    wanted = [name for name in ARGUMENTS[:-1] if name in parameters or takes_any]
    required = {name for name, each in parameters.items() if each.default is each.empty}
    if 'model' not in parameters:
        return {}
    return {name: settings.get(name) for name in wanted if name in settings or name in required}


def calling_through(
    runner: Stock, timeline: object, call_hook: Callable[..., None], save: Callable[..., None]
) -> AbstractContextManager[None]:
    """mmengine's Runner has no other place from which its hooks and saves could be timed."""
    return replaced(runner, timeline=timeline, call_hook=call_hook, save_checkpoint=save)


def without_machine_survey() -> AbstractContextManager[None]:
    """Around its constructor, whose survey starts compilers and needs distutils."""
    return replaced(stock_module, collect_env=dict)
