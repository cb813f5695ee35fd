"""Subclasses of our loops, and scripts that were written for mmengine's Runner."""

import pytest

from runner_pkg import Runner, loops
from tests import kit


@pytest.mark.parametrize(
    'base, limit',
    [
        (loops.EpochBasedTrainLoop, dict(max_epochs=3)),
        (loops.IterBasedTrainLoop, dict(max_iters=15, val_interval=5)),
    ],
)
def test_a_loop_can_wrap_run_and_run_iter(tmp_path, base, limit):
    class Counting(base):
        def __init__(self, runner, dataloader, label, **arguments):
            super().__init__(runner, dataloader, **arguments)
            self.seen = [label]

        def run(self):
            model = super().run()
            self.seen.append(model is self.runner.model)
            return model

        def run_iter(self, batch_idx, batch):
            self.seen.append(self.runner.iter)
            super().run_iter(batch_idx, batch)

    by_epoch = 'max_epochs' in limit
    calls, train_cfg = kit.Calls(), dict(type=Counting, label='mine', **limit)
    runner = kit.train(kit.config(tmp_path / 'a', by_epoch=by_epoch, train_cfg=train_cfg), calls)
    assert runner.train_loop.seen == ['mine', *range(15), True]
    assert (calls.at('before_train'), calls.at('after_train')) == ([0], [15])
    plain = kit.train(kit.config(tmp_path / 'b', by_epoch=by_epoch))
    assert kit.weights(runner) == kit.weights(plain)


def test_a_script_can_set_mmengines_private_names(tmp_path):
    trained = kit.train(kit.config(tmp_path, noisy=False))
    runner = Runner.from_cfg(kit.config(tmp_path, noisy=False))
    for epoch, record in enumerate(kit.records(tmp_path, 'val'), 1):
        runner._load_from, runner._has_loaded = tmp_path / f'epoch_{epoch}.pth', False
        assert runner.val()['loss'] == record['loss']
    runner = Runner.from_cfg(kit.config(tmp_path, noisy=False))
    runner._resume = True
    runner.train()
    assert 'nothing to do' in kit.log_of(runner) and kit.weights(runner) == kit.weights(trained)
