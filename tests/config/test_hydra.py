from functools import partial

import pytest
import torch
from omegaconf import OmegaConf

from runner_pkg import ConfigError, Runner, load_config
from tests import kit

YAML = """
width: 8
model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 4, out_features: WIDTH}
    - {_target_: torch.nn.Linear, in_features: WIDTH, out_features: 2}
loss: {_target_: torch.nn.functional.cross_entropy, _partial_: true, label_smoothing: 0.1}
train_dataloader:
  _target_: torch.utils.data.DataLoader
  dataset: {_target_: tests.kit.Points}
  batch_size: 4
val_dataloader: {dataset: {_target_: tests.kit.Points, size: 8}, batch_size: 4}
val_evaluator: {_target_: runner_pkg.evaluation.Accuracy}
optim_wrapper:
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01, betas: [0.5, 0.9]}
param_scheduler:
  {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 1, by_epoch: true}
custom_hooks: [{_target_: runner_pkg.hooks.EMAHook, momentum: 0.1}]
train_cfg: {max_epochs: 2}
randomness: {seed: 0}
work_dir: out
"""


@pytest.mark.parametrize('how', ['from_cfg', 'arguments', 'saved'])
def test_a_dict_config_trains_as_its_plain_twin(here, how):
    twin = dict(
        model=dict(type=lambda: torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))),
        loss=partial(torch.nn.functional.cross_entropy, label_smoothing=0.1),
        train_dataloader=dict(dataset=dict(type=kit.Points), batch_size=4, shuffle=False),
        val_dataloader=dict(dataset=dict(type=kit.Points, size=8), batch_size=4),
        optim_wrapper=dict(optimizer=partial(torch.optim.Adam, lr=0.01, betas=(0.5, 0.9))),
        param_scheduler=dict(type='StepLR', step_size=1),
        train_cfg=dict(max_epochs=2),
        randomness=dict(seed=0),
    )
    cfg = OmegaConf.create(YAML.replace('WIDTH', '"${width}"'))
    if how == 'arguments':
        runner = Runner(**{key: cfg[key] for key in cfg if key != 'width'})
    else:
        runner = Runner.from_cfg(cfg)
    if how == 'saved':
        runner = Runner.from_cfg(load_config(f'{runner.log_dir}/config.py'))
    runner.train()
    torch.testing.assert_close(runner.model.state_dict(), kit.train(twin).model.state_dict())
    assert 'WARNING' not in kit.log_of(runner) and 'accuracy/top1' in runner.history[-1]


def test_a_yaml_file_may_use_the_same_terms(here):
    (here / 'run.yaml').write_text(YAML.replace('WIDTH', '8'))
    assert kit.train_from('run.yaml').iter == 10


@pytest.mark.parametrize(
    'width, cause',
    [('"???"', r'model\._args_\[0\]\.out_features'), ('"${wide}"', "'wide' not found")],
)
def test_a_value_that_is_missing_is_named(here, width, cause):
    with pytest.raises(ConfigError, match=cause):
        Runner.from_cfg(OmegaConf.create(YAML.replace('WIDTH', width)))


def test_a_partial_scheduler_may_stand_under_the_key_scheduler(here):
    cfg = OmegaConf.create(YAML.replace('WIDTH', '8'))
    inner = {key: value for key, value in cfg.param_scheduler.items() if key != 'by_epoch'}
    cfg.param_scheduler = dict(scheduler=inner, by_epoch=True)
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert runner.optim_wrapper.optimizer.param_groups[0]['lr'] == pytest.approx(1e-4)
