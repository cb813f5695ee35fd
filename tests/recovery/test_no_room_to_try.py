"""Running out of memory again, while the first time is looked into."""

import pytest
import torch
from torch import nn

from runner_pkg.recovery import dry_run
from tests import kit


def run_out(*_, **__):
    raise torch.OutOfMemoryError('CUDA out of memory.')


def test_the_step_and_the_layer_are_named_though_nothing_can_be_tried(tmp_path, monkeypatch):
    def fill_the_memory(runner):
        layer = next(each for each in runner.model.modules() if isinstance(each, nn.Linear))
        layer.register_forward_pre_hook(run_out)
        monkeypatch.setattr(dry_run, 'snapshot_of', run_out)

    with pytest.raises(torch.OutOfMemoryError):
        kit.train(kit.config(tmp_path), kit.At('before_train_iter', 2, fill_the_memory))
    failure = next(tmp_path.glob('*/failure.json')).read_text()
    assert 'Out of memory in forward at step 3' in failure and 'no room left' in failure
