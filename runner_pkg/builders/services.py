"""The logger, the message hub, the log processor and the visualizer."""

from collections.abc import Mapping
from typing import Any

from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import LogProcessor
from mmengine.visualization import Visualizer

from runner_pkg import compat
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.registry import LOG_PROCESSORS, VISUALIZERS, resolved


def make_current(*services: Any) -> None:
    """Models and hooks find these through `get_current_instance()`."""
    for service in services:
        kinds = (MMLogger, MessageHub, DefaultScope)
        compat.make_current(service, next(kind for kind in kinds if isinstance(service, kind)))


def build_hub(name: str, log_processor: Any) -> RunHub:
    hub = RunHub(name)
    windows = [each.get('window_size') for each in log_processor.custom_cfg]
    hub.kept = max(hub.kept, log_processor.window_size, *(w for w in windows if isinstance(w, int)))
    return hub


def build_log_processor(cfg: Any, by_epoch: bool) -> Any:
    if cfg is not None and not isinstance(cfg, Mapping):
        return cfg
    cfg = {'type': LogProcessor, 'by_epoch': by_epoch, **(cfg or {})}
    return LOG_PROCESSORS.build(resolved(LOG_PROCESSORS, cfg))


def build_visualizer(cfg: Any, name: str, log_dir: str) -> Any:
    if cfg is not None and not isinstance(cfg, Mapping):
        return cfg
    cfg = resolved(
        VISUALIZERS,
        {'type': Visualizer, **(cfg or {'vis_backends': [{'type': 'LocalVisBackend'}]})},
    )
    kind = cfg['type']
    name = cfg.setdefault('name', name)
    # Under a name that an earlier run has used, mmengine would hand back that run's visualizer.
    for owner in (kind, Visualizer):
        getattr(owner, '_instance_dict', {}).pop(name, None)
    return VISUALIZERS.build({'save_dir': log_dir, **cfg})
