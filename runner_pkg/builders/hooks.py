"""Which hooks a config asks for."""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mmengine.hooks import EMAHook, Hook
from torch import nn

from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import find_class, located, mistake
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import ConfigError, nearest, suggest
from runner_pkg.registry import HOOKS, is_our_config, resolved
from runner_pkg.state.catalog import Catalog
from runner_pkg.state.policy import catalog_of, policies_of, writes_checkpoints

DEFAULT_SAVE_STEPS = 1000
DEFAULTS = {
    'runtime_info': 'RuntimeInfoHook',
    'timer': 'IterTimerHook',
    'sampler_seed': 'DistSamplerSeedHook',
    'logger': 'LoggerHook',
    'param_scheduler': 'ParamSchedulerHook',
    'checkpoint': 'CheckpointHook',
}
# The features that are on with no entry in `custom_hooks`, in the order in which they run, and the
# key that sets each. They are named and not imported, since the core does not depend on them.
BUILTIN_HOOKS = {
    'runner_pkg.recovery.CheckFiniteHook': 'check_finite',
    'runner_pkg.recovery.ResumeCheckHook': None,
    'runner_pkg.hooks.DiagnosisHook': 'probes',
    'runner_pkg.hooks.profile_request_hook.ProfileRequestHook': None,
    'runner_pkg.recovery.WorkDirHook': None,
    'runner_pkg.recovery.MaxTimeHook': 'max_time',
    'runner_pkg.recovery.SkipBadHook': 'skip_bad',
    'runner_pkg.recovery.ExplainHook': 'explain',
    'runner_pkg.recovery.WatchdogHook': 'watchdog',
    'runner_pkg.recovery.RequeueHook': 'requeue',
}


def build_builtin_hooks(settings: Mapping[str, Any], source: str) -> list[Hook]:
    """A class's `from_setting` checks the value of its key, and gives None if that means off."""
    hooks = []
    for path, key in BUILTIN_HOOKS.items():
        kind = resolve_name(path)
        with located(source, key or ''):
            hooks.append(kind.from_setting(settings.get(key)) if key else kind())
    return [hook for hook in hooks if hook is not None]


def configured(settings: Mapping[str, Any], by_epoch: bool) -> dict[str, Any]:
    """Each hook's config or object, by its path, in the order of registration."""
    hooks: dict[str, Any] = {name: {'type': kind} for name, kind in DEFAULTS.items()}
    hooks['checkpoint'].update(interval=1 if by_epoch else DEFAULT_SAVE_STEPS, by_epoch=by_epoch)
    given = settings.get('default_hooks') or {}
    for name, cfg in given.items():
        untyped = isinstance(cfg, Mapping) and 'type' not in cfg
        if name not in DEFAULTS:
            _check_new_name(name, cfg, given, untyped)
        if name == 'checkpoint' and isinstance(cfg, Mapping) and cfg.get('type') == DEFAULTS[name]:
            cfg = {**_when_to_save(cfg, hooks[name], settings), **cfg}
        hooks[name] = {**hooks[name], **cfg} if untyped else cfg
    custom = enumerate(settings.get('custom_hooks') or ())
    return {
        **{f'default_hooks.{name}': cfg for name, cfg in hooks.items() if cfg is not None},
        **{f'custom_hooks[{index}]': cfg for index, cfg in custom},
    }


def _when_to_save(
    cfg: Mapping[str, Any], default: Mapping[str, Any], settings: Mapping[str, Any]
) -> Mapping[str, Any]:
    """What the hook's own defaults would turn into a single save at the end. OpenMMLab's configs
    inherit such keys, and keep mmengine's reading."""
    if not is_our_config(settings):
        return {}
    interval, keeps = cfg.get('interval'), cfg.get('max_keep_ckpts')
    if interval is None and isinstance(keeps, int) and keeps > 0:
        return default if cfg.get('by_epoch', default['by_epoch']) == default['by_epoch'] else {}
    return {'by_epoch': default['by_epoch']} if isinstance(interval, int) and interval > 1 else {}


def _check_new_name(name: str, cfg: Any, given: Mapping[str, Any], untyped: bool) -> None:
    """A new name adds a hook, as OpenMMLab's `visualization` does. A near miss is a slip."""
    unset = [each for each in DEFAULTS if each not in given]
    kind = cfg.get('type') if isinstance(cfg, Mapping) else None
    meant = nearest(name, unset, cutoff=0.8) or next(
        (k for k in unset if DEFAULTS[k] == kind), None
    )
    if meant or untyped:
        hint = f" Did you mean '{meant}'?" if meant else suggest(name, DEFAULTS)
        raise ConfigError(f"there is no default hook '{name}'.{hint}")


def class_of(hook: Any) -> Any:
    """Of a hook's config, or of a hook."""
    return find_class(HOOKS, hook) if isinstance(hook, Mapping) else type(hook)


def with_checkpoint_hooks_built(
    settings: Settings, by_epoch: bool, work_dir: Path
) -> tuple[dict[str, Any], Catalog]:
    """What `configured` gives, with those hooks in place of their configs; and their files."""
    configs = configured(settings, by_epoch)
    saving = {path: cfg for path, cfg in configs.items() if writes_checkpoints(class_of(cfg))}
    built = build_hooks(saving, settings.source)
    trust = bool(settings.get('trust_checkpoint'))
    catalog = catalog_of(policies_of(built.values(), work_dir), work_dir, trust=trust)
    return {**configs, **built}, catalog


def refuse_ema_of_shards(hooks: list[Hook], model: nn.Module, source: str) -> None:
    if is_sharded(model) and any(isinstance(hook, EMAHook) for hook in hooks):
        raise mistake(source, 'fsdp', 'EMAHook cannot copy a sharded model.')


def build_hooks(configs: Mapping[str, Any], source: str) -> dict[str, Hook]:
    """Hooks by their paths in the config."""
    hooks = {}
    for path, cfg in configs.items():
        with located(source, path, cfg):
            hooks[path] = build_hook(cfg)
        hooks[path].config_path = path
    return hooks


def build_hook(hook: Any, priority: str | int | None = None) -> Hook:
    if isinstance(hook, Mapping):
        find_class(HOOKS, hook)
        cfg = resolved(HOOKS, hook)
        configured_priority = cfg.pop('priority', None)
        priority = configured_priority if priority is None else priority
        hook = HOOKS.build(cfg)
    elif not hasattr(hook, 'priority'):
        raise ConfigError(f'a hook should be an instance of Hook or dict, not {hook!r:.40}.')
    if priority is not None:
        hook.priority = priority
    return hook
