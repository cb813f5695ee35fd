"""What `predict()` reads, and where it writes."""

import os
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger

from runner_pkg.builders.data import build_loader
from runner_pkg.builders.eval_sets import sets_in
from runner_pkg.config.settings import Settings
from runner_pkg.data.in_order import PredictionPlan, plan_prediction
from runner_pkg.distributed import comm
from runner_pkg.distributed.fsdp import is_sharded
from runner_pkg.errors import ConfigError, InputError
from runner_pkg.files import make_folder
from runner_pkg.loops.train_module import TrainModule


def build_prediction_plan(
    given: Any, settings: Settings, train_module: TrainModule, seed: int
) -> PredictionPlan:
    cfg = settings.get('predict_dataloader') if given is None else given
    logger = MMLogger.get_current_instance()
    if cfg is None and settings.get('test_dataloader') is not None:
        if len(sets := sets_in(settings, 'test')) > 1:
            raise ConfigError(
                'predict() takes one set, and there are several: set predict_dataloader.'
            )
        logger.info('The config has no predict_dataloader, so test_dataloader is used.')
        cfg = sets[0].loader
    if cfg is None:
        raise settings.missing('predict_dataloader', 'With no test_dataloader, predict()')
    if is_sharded(train_module.model):
        raise ConfigError('fsdp: predict() needs the whole model on each rank. Set fsdp=False.')
    with settings.at('predict_dataloader'):
        loader = build_loader(cfg, seed, training=False, plain=not train_module.has_own_step)
        return plan_prediction(loader)


def predictions_path(output: str | os.PathLike[str] | None, run_folder: Path) -> Path:
    """It never replaces a file. Rank 0 looks, since it is the one that writes."""
    if output is None:
        count = len(list(run_folder.glob('predictions*.jsonl')))
        output = run_folder / f'predictions{f"_{count + 1}" if count else ""}.jsonl'
    path = Path(output).expanduser()
    path, taken = comm.broadcast((path, path.exists()))
    if taken:
        raise InputError(f'output: {path} exists. Remove it, or give another name.')
    if comm.rank() == 0:
        make_folder('output', path.absolute().parent)
    return path
