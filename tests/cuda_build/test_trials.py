"""The CUDA build of torch refuses to start in a forked process, with a GPU or without."""

import pytest
import torch

from runner_pkg.cli.trials.processes import Trial

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]


def test_a_trial_can_start_cuda(tmp_path):
    assert torch.version.cuda
    outcome = Trial(
        tmp_path / 'output', eval, "__import__('torch').cuda._is_in_bad_fork()"
    ).result()
    assert outcome.error is None and outcome.value is False


def test_tests_stay_off_a_gpu_unless_they_are_told_otherwise():
    import os

    assert os.environ['CUDA_VISIBLE_DEVICES'] == '' and not torch.cuda.is_available()
