"""How long the loop stalls for a 400 MB checkpoint, under mmengine and under us, in turns."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from unittest.mock import patch
from uuid import uuid4

import psutil
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner as StockRunner

from runner_pkg import Runner

STATE_MB, SAVES, STEPS_BETWEEN, STEP_S = 400, 4, 10, 0.2


class Large(BaseModel):
    def __init__(self):
        super().__init__()
        count = STATE_MB * 2**20 // 4 // 50
        self.large = torch.nn.ParameterList(torch.randn(count) for _ in range(50))
        self.small = torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs, mode):
        time.sleep(STEP_S)  # as a step on an accelerator does, it leaves the cores free
        return {'loss': self.small.sum()}


class Gaps(Hook):
    """The time from the end of each step that saves to the start of the next."""

    priority = 'HIGHEST'

    def __init__(self):
        self.stalls_s, self.memory, self.ended = [], [], None

    def after_train_iter(self, runner, **_):
        self.ended = time.perf_counter() if (runner.iter + 1) % STEPS_BETWEEN == 0 else None

    def before_train_iter(self, runner, **_):
        if self.ended:
            self.stalls_s.append(time.perf_counter() - self.ended)
        self.memory.append(psutil.Process().memory_info().rss / 2**20)


def measure(runner):
    gaps = Gaps()
    saving = dict(type='CheckpointHook', by_epoch=False, interval=STEPS_BETWEEN, max_keep_ckpts=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        patch('mmengine.runner.runner.collect_env', dict),
    ):
        runner(
            model=Large(),
            work_dir=folder,
            experiment_name=uuid4().hex,
            train_dataloader=torch.utils.data.DataLoader([(0,)] * 100),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
            train_cfg=dict(by_epoch=False, max_iters=SAVES * STEPS_BETWEEN + 1),
            default_hooks=dict(checkpoint=dict(saving, save_last=False)),
            custom_hooks=[gaps],
        ).train()
    return gaps.stalls_s, (max(gaps.memory) - gaps.memory[0]) / STATE_MB


if __name__ == '__main__':
    stalls, copies = {Runner: [], StockRunner: []}, []
    for runner in [Runner, StockRunner] * 2:
        stalls_s, extra = measure(runner)
        stalls[runner] += stalls_s
        copies += [extra] * (runner is Runner)
    ours, theirs = map(statistics.median, stalls.values())
    print(
        f'Median stall: ours {ours:.3f} s (longest {max(stalls[Runner]):.3f}), '
        f'mmengine {theirs:.3f} s'
    )
    print(
        f'Ratio {ours / theirs:.2f} (target: 0.2); extra memory: '
        f'{max(copies):.2f} copies of the state'
    )
    sys.exit(ours > theirs / 5)
