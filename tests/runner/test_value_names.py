"""A step's values are treated rightly, whatever the model calls them."""

from statistics import fmean

import pytest
import torch

from runner_pkg.errors import NonFiniteError
from tests import kit


def config(folder, name_values):
    """`name_values(loss, step)` gives what `train_step` returns."""

    class Naming(kit.Wrapped):
        steps = 0

        def train_step(self, data, optim_wrapper):
            self.steps += 1
            return name_values(super().train_step(data, optim_wrapper)['loss'], self.steps)

    cfg = kit.base_model_config(folder) | {'model': dict(type=Naming)}
    cfg['default_hooks'] = dict(checkpoint=None, logger=dict(interval=5))
    return cfg


def nan_from(step, first, loss):
    return loss * torch.nan if step >= first else loss


@pytest.mark.parametrize(
    'values, message',
    [
        (lambda x, n: {'loss_g': x, 'loss_d': nan_from(n, 7, x)}, "'loss_d' .* step 7\\."),
        (lambda x, n: {'a.Loss': nan_from(n, 9, x), 'b_loss': nan_from(n, 8, x)}, "'b_loss' .* 8"),
        (lambda x, n: {'loss': x} if n % 3 else {'loss_d': nan_from(n, 7, x)}, 'step 9\\.'),
    ],
    ids=['second of two', 'earliest of two', 'not in every step'],
)
def test_a_nan_in_any_loss_names_it_and_its_first_step(tmp_path, values, message):
    with pytest.raises(NonFiniteError, match=message):
        kit.train(config(tmp_path, values))


def test_a_loss_under_any_name_counts_once_the_weights_bear_it_out(tmp_path):
    poison = kit.At('before_train_iter', 6, lambda r: r.model.net[0].weight.data.fill_(torch.nan))
    with pytest.raises(NonFiniteError, match="'nll' became NaN or infinite at step 7"):
        kit.train(config(tmp_path, lambda x, n: {'nll': x}), poison)


@pytest.mark.parametrize('name', ['loss', 'nll'])
def test_a_metric_that_is_nan_stops_nothing(tmp_path, name):
    cfg = config(tmp_path, lambda x, n: {name: x, 'precision': float('nan')})
    assert kit.train(cfg).iter == 15


@pytest.mark.parametrize('name', ['loss_simclr', 'loss_lr', 'psnr_lr', 'loss_momentum'])
def test_a_name_that_ends_like_a_rate_is_averaged(tmp_path, name):
    runner = kit.train(config(tmp_path, lambda x, n: {'loss': x, name: float(n)}))
    assert kit.records(tmp_path)[0][name] == fmean(range(1, 6))
    assert f'{name}: 3.0000' in kit.log_of(runner) and 'lr: 1.000e-02' in kit.log_of(runner)


def test_a_name_that_the_record_uses_itself_is_kept_apart(tmp_path, fake_clock):
    own = {'time': 1000.0, 'epoch': 7.0, 'memory_mb': 0.5}
    kit.train(config(tmp_path, lambda x, n: {'loss': x, **own}))
    record = kit.records(tmp_path)[0]
    assert (record['step_time'], record['step_epoch'], record['epoch']) == (1000, 7, 1)
    assert record['time'] == 0
    assert record['step_memory_mb'] == 0.5 < record['memory_mb']
