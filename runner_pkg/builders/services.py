"""The process, the run folder, the message hub, the log processor and the visualizer."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import DefaultScope
from mmengine.runner import LogProcessor, set_random_seed
from mmengine.visualization import Visualizer
from torch.nn.parameter import is_lazy

from runner_pkg.builders import environment
from runner_pkg.builders.check import has_no_scope, scope_of
from runner_pkg.compat import private
from runner_pkg.compat.registries import instances_of, leave_no_scope, make_current
from runner_pkg.compat.vis_backends import QuickLocalBackend
from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import find_class, located
from runner_pkg.config.text import RunConfig
from runner_pkg.distributed import comm, kernels, launch
from runner_pkg.errors import ConfigError, a_few
from runner_pkg.logs.logger import RunLogger
from runner_pkg.logs.message_hub import RunHub
from runner_pkg.logs.run_folder import RunFolder
from runner_pkg.loops.built import Loops
from runner_pkg.loops.train import UNKNOWN
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.registry import LOG_PROCESSORS, RUNNERS, VISUALIZERS, resolved
from runner_pkg.state.context import RunContext


def join_processes(settings: Settings, launcher: str) -> tuple[torch.device, list[str]]:
    """Apply `env_cfg` and meet the other ranks. Returns this rank's device, and any warning."""
    with settings.at('env_cfg'):
        environment.apply(settings.env)
    if settings.randomness.deterministic:
        kernels.prepare_for_determinism()
    with located(settings.source, ''):
        device, note = launch.join(launcher, settings.get('device'), settings.env.dist_cfg)
    return device, [*filter(None, [note]), *private.fallback_warnings()]


def build_folder(settings: Settings) -> RunFolder:
    stem = Path(settings.source).stem
    work_dir = settings.get('work_dir') or os.path.join('work_dirs', stem or 'run')
    name = settings.get('experiment_name') or stem
    return RunFolder.create(Path(os.path.abspath(os.path.expanduser(work_dir))), name)


def build_logger_and_scope(
    settings: Settings, folder: RunFolder
) -> tuple[RunLogger, DefaultScope | None]:
    name, log_file = folder.experiment_name, str(folder.path / f'{folder.timestamp}.log')
    logger = RunLogger(name, log_file, settings.get('log_level') or 'INFO')
    scope = None if has_no_scope(settings) else DefaultScope(name, scope_of(settings))
    make_all_current(logger, None, scope)
    return logger, scope


def make_all_current(logger: RunLogger, hub: RunHub | None, scope: DefaultScope | None) -> None:
    """Models and hooks find these through `get_current_instance()`."""
    make_current(*(service for service in (logger, hub, scope) if service is not None))
    if scope is None:
        leave_no_scope()


def seed_generators(settings: Settings, saved_seed: int | None) -> int:
    randomness = settings.randomness
    seed = randomness.seed if saved_seed is None else saved_seed
    with settings.at('randomness'):
        if randomness.seed not in (None, seed) and settings.get('train_cfg') is not None:
            raise ConfigError(
                f'seed={randomness.seed} cannot take effect, since the run to resume has seed '
                f'{seed}. Set seed={seed}; or for a new run from its weights, use load_from alone.'
            )
        if seed is None:
            seed = comm.broadcast(_seed_from_the_script())
        return int(set_random_seed(seed, randomness.deterministic, randomness.diff_rank_seed))


def _seed_from_the_script() -> int:
    """It follows from `torch.manual_seed`; or without that from numpy's seed, as in mmengine."""
    if torch.initial_seed() < 2**32:  # one that torch chooses by itself has 64 bits
        return zlib.crc32(torch.get_rng_state().numpy().tobytes()) % 2**31
    return int(np.random.randint(2**31))


def build_hub(name: str, log_processor: LogProcessor) -> RunHub:
    hub = RunHub(name)
    windows = [each.get('window_size') for each in log_processor.custom_cfg]
    hub.kept = max(hub.kept, log_processor.window_size, *(w for w in windows if isinstance(w, int)))
    return hub


def build_log_processor(settings: Settings, by_epoch: bool) -> LogProcessor:
    cfg = settings.get('log_processor')
    if cfg is not None and not isinstance(cfg, Mapping):
        return cfg
    with settings.at('log_processor'):
        cfg = {'type': LogProcessor, 'by_epoch': by_epoch, **(cfg or {})}
        return LOG_PROCESSORS.build(resolved(LOG_PROCESSORS, cfg))


def build_visualizer(cfg: Any, name: str, log_dir: str) -> Visualizer:
    if cfg is not None and not isinstance(cfg, Mapping):
        return cfg
    local = {'type': QuickLocalBackend, 'name': 'LocalVisBackend'}
    cfg = resolved(VISUALIZERS, {'type': Visualizer, **(cfg or {'vis_backends': [local]})})
    kind = cfg['type']
    name = cfg.setdefault('name', name)
    # Under a name that an earlier run has used, mmengine would hand back that run's visualizer.
    for owner in (kind, Visualizer):
        instances_of(owner).pop(name, None)
    return VISUALIZERS.build({'save_dir': log_dir, **cfg})


def runner_class(cfg: RunConfig) -> Any:
    """The Runner, or the subclass of it that the config's `runner_type` names."""
    with located(cfg.filename or '', 'runner_type'):
        return find_class(RUNNERS, {'type': cfg.get('runner_type') or 'Runner'})


def announce_training(context: RunContext, train_module: TrainModule, loops: Loops) -> None:
    logger = context.logger
    weights = [weight for weight in train_module.model.parameters() if not is_lazy(weight)]
    held, count = train_module.optimized(), sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad and weight in held)
    size = f'{trained:,} of {count:,}' if trained < count else f'{count:,}'
    ranks = f' x {comm.world_size()}' if comm.world_size() > 1 else ''
    is_known = loops.max_iters != UNKNOWN
    length = f'{loops.max_iters:,} steps' if is_known else f'{loops.limit:,} epochs'
    logger.info(
        f'Training {type(train_module.module).__name__} ({size} parameters) on '
        f'{train_module.device}{ranks} for {length}, with seed '
        f'{context.seed}. Logs: {context.folder.path}'
    )
    loader = loops.loaders().get('train')
    if train_module.has_own_step and loader and loader.workers and loader.is_indexed:
        logger.info(
            'Loader workers are seeded for each batch, so random transforms differ from those '
            "under mmengine's Runner."
        )
    if train_module.modes.kept:
        logger.info(f'Staying in eval mode, as set: {a_few(train_module.modes.kept)}.')
