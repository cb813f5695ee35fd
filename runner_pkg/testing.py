"""A TestCase for hooks, with a toy model and configs that train in milliseconds."""

import logging
import os
import shutil
import socket
import tempfile
import unittest
import uuid
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import torch
from mmengine import registry
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import BaseModel
from mmengine.runner import Runner as StockRunner
from mmengine.visualization import Visualizer

from runner_pkg.compat.registries import instances_of
from runner_pkg.compat.stock_runner import without_machine_survey
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import default_device
from runner_pkg.runner import Runner


def _stacked(field: Any) -> Any:
    return torch.stack(field) if isinstance(field, list) else field


class ToyModel(BaseModel):  # type: ignore[misc]
    """Two linear layers that regress a number from two."""

    def __init__(self, data_preprocessor: Any = None) -> None:
        super().__init__(data_preprocessor)
        self.linear1, self.linear2 = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = 'tensor') -> Any:
        estimates = self.linear2(self.linear1(_stacked(inputs)))
        if mode != 'loss':
            return estimates
        return {'loss': (estimates[:, 0] - _stacked(data_samples)).abs().mean()}


class ToyDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    METAINFO: dict[str, Any] = {}
    data = torch.linspace(-2, 2, 24).sin().reshape(12, 2)
    label = torch.ones(12)

    @property
    def metainfo(self) -> dict[str, Any]:
        return self.METAINFO

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {'inputs': self.data[index], 'data_samples': self.label[index]}


class ToyMetric(BaseMetric):  # type: ignore[misc]
    """`acc` is the share of estimates that are finite: 1 for any model that has not diverged."""

    def __init__(self, collect_device: str = 'cpu', dummy_metrics: Any = None) -> None:
        super().__init__(collect_device)
        self.dummy_metrics = dummy_metrics

    def process(self, data_batch: Any, data_samples: Any) -> None:
        self.results += [bool(torch.as_tensor(each).isfinite().all()) for each in data_samples]

    def compute_metrics(self, results: list[bool]) -> dict[str, float]:
        return {'acc': sum(results) / len(results)}


def _put_back(table: MutableMapping[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)


class RunnerTestCase(unittest.TestCase):
    """A `unittest.TestCase` with small runs to try a hook on.

    `epoch_based_cfg` trains a toy model for 2 epochs of 4 steps, and `iter_based_cfg` for 12 steps.
    `temp_dir` is a `TemporaryDirectory`. Set `stock = True` in a subclass to use mmengine's Runner.
    """

    stock = False

    def setUp(self) -> None:
        self.temp_dir = tempfile.TemporaryDirectory()
        self.addCleanup(self.temp_dir.cleanup)
        toys = {
            registry.MODELS: ToyModel,
            registry.DATASETS: ToyDataset,
            registry.METRICS: ToyMetric,
        }
        for kind, toy in toys.items():
            if kind.module_dict.setdefault(toy.__name__, toy) is toy:
                self.addCleanup(kind.module_dict.pop, toy.__name__, None)
        for manager in (MMLogger, MessageHub, Visualizer, registry.DefaultScope):
            self.addCleanup(_put_back, instances_of(manager), instances_of(manager).copy())
        self.epoch_based_cfg = self._config(
            'DefaultSampler', by_epoch=True, max_epochs=2, val_interval=1
        )
        self.iter_based_cfg = self._config('InfiniteSampler', by_epoch=False, max_iters=12)
        self.iter_based_cfg.log_processor = {'by_epoch': False}
        self.iter_based_cfg.default_hooks.checkpoint = {
            'type': 'CheckpointHook',
            'interval': 12,
            'by_epoch': False,
        }

    def _config(self, train_sampler: str, **train_cfg: Any) -> Any:
        cfg: dict[str, Any] = {
            'work_dir': self.temp_dir.name,
            'experiment_name': 'test1',
            'model': {'type': 'ToyModel'},
            'optim_wrapper': {'optimizer': {'type': 'SGD', 'lr': 0.1}},
            'default_hooks': {'logger': {'type': 'LoggerHook', 'interval': 1}},
            'custom_hooks': [],
            'env_cfg': {'dist_cfg': {'backend': default_device().backend}},
        }
        for phase in ('train', 'val', 'test'):
            trains = phase == 'train'
            cfg[f'{phase}_cfg'] = train_cfg if trains else {}
            cfg[f'{phase}_dataloader'] = {
                'dataset': {'type': 'ToyDataset'},
                'sampler': {
                    'type': train_sampler if trains else 'DefaultSampler',
                    'shuffle': trains,
                },
                'batch_size': 3,
                'num_workers': 0,
            }
            if not trains:
                cfg[f'{phase}_evaluator'] = [{'type': 'ToyMetric'}]
        return Config(cfg)

    def tearDown(self) -> None:
        for logger in instances_of(MMLogger).values():
            for handler in logger.handlers:
                if isinstance(handler, logging.FileHandler):
                    handler.close()
        if comm.active():
            comm.forget_groups()
            torch.distributed.destroy_process_group()

    @property
    def experiment_name(self) -> str:
        """A new name each time, because mmengine keeps one logger and one hub for each name."""
        return f'{self._testMethodName}_{uuid.uuid4().hex[:8]}'

    def build_runner(self, cfg: Any, stock: bool | None = None) -> Any:
        """Build our Runner from a config, or with `stock` mmengine's."""
        cfg['experiment_name'] = self.experiment_name
        if not (self.stock if stock is None else stock):
            return Runner.from_cfg(cfg)
        with without_machine_survey():
            return StockRunner.from_cfg(cfg)

    def setup_dist_env(self) -> None:
        """Set, for this test, the variables with which `launcher='pytorch'` runs one process."""
        with socket.socket() as probe:
            probe.bind(('127.0.0.1', 0))
            port = str(probe.getsockname()[1])
        self.addCleanup(_put_back, os.environ, dict(os.environ))
        os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=port)
        os.environ.update(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1')

    def clear_work_dir(self) -> None:
        """Remove what earlier runs of this test have written."""
        for path in Path(self.temp_dir.name).iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
