"""Under a limit on the addresses of a process of its own."""

import resource

import psutil
import pytest
import torch
from torch import nn

from runner_pkg import Runner
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.recovery.dry_run import norm_of

pytestmark = pytest.mark.slow


def leave_room(size):
    limit = -1 if size is None else psutil.Process().memory_info().vms + size
    resource.setrlimit(resource.RLIMIT_AS, (limit, -1))


class ShortWhileCompiling(nn.Linear):
    is_short = True

    def forward(self, x, y):
        x = super().forward(x)
        if self.is_short:
            self.is_short = False
            shapes = [torch.zeros(4, 200 + n) for n in range(200)]
            nn.functional.gelu(shapes.pop())
            leave_room(100_000)
            try:
                for each in shapes:
                    nn.functional.gelu(each)
            finally:
                leave_room(None)
        return (nn.functional.gelu(x) - y).square().mean()


def train_a_step(work_dir):
    """The weight after it, and what it should be."""
    torch.set_num_threads(1)
    model, batch = ShortWhileCompiling(3, 5), (torch.randn(8, 3), torch.randn(8, 5))
    before = model.weight.detach().clone().requires_grad_()
    output = nn.functional.gelu(nn.functional.linear(batch[0], before, model.bias.detach()))
    (output - batch[1]).square().mean().backward()
    Runner(
        model,
        work_dir,
        train_dataloader=[batch],
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        train_cfg=dict(max_epochs=1),
        micro_batch_size='auto',
    ).train()
    return model.weight.flatten().tolist(), (before - 0.1 * before.grad).flatten().tolist()


def norm_of_a_large_gradient():
    torch.set_num_threads(1)
    gradient = torch.full((8000, 5000), 3e30)
    leave_room(gradient.nbytes // 2)
    return norm_of([gradient, torch.zeros(0), torch.tensor(0.0)])


def test_a_step_is_tried_again_after_onednn_has_run_out(tmp_path):
    outcome = Trial(tmp_path / 'output', train_a_step, str(tmp_path)).result()
    assert outcome.error is None
    weight, expected = outcome.value
    assert weight == pytest.approx(expected, abs=1e-6)
    output = (tmp_path / 'output').read_text()
    if 'Step 1 ran out of memory' not in output:
        pytest.skip('this torch compiles no kernel for GELU')
    assert 'oneDNN ran out of memory' in output


def test_a_replay_needs_no_room_for_a_copy_of_a_gradient(tmp_path):
    outcome = Trial(tmp_path / 'output', norm_of_a_large_gradient).result()
    assert outcome.error is None
    assert outcome.value == pytest.approx(3e30 * (8000 * 5000) ** 0.5, rel=1e-4)
