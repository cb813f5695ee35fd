"""A loss with parameters and buffers of its own."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from runner_pkg import Runner
from runner_pkg.errors import NonFiniteError
from tests import kit


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer('seen', torch.ones(2))

    def forward(self, scores, labels):
        if self.training:
            self.seen += labels.bincount(minlength=2)
        return nn.functional.cross_entropy(scores * self.log_scale.exp() + self.seen.log(), labels)


def state(runner):
    return kit.weights(runner), {k: v.tolist() for k, v in runner.loss.state_dict().items()}


def config(folder, **keys):
    return kit.config(folder, loss=dict(type=Learning), **keys)


def test_it_trains_as_in_a_hand_written_loop(tmp_path):
    loader, model = DataLoader(kit.Points(), batch_size=4), nn.Linear(4, 2)
    twin, loss = copy.deepcopy(model), Learning()
    cfg = config(tmp_path, model=model, train_dataloader=loader)
    cfg['optim_wrapper']['clip_grad'] = dict(max_norm=0.3)
    runner = kit.train(cfg)
    parameters = [*twin.parameters(), *loss.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=0.01)
    for points, labels in [*loader] * 3:
        loss(twin(points), labels).backward()
        nn.utils.clip_grad_norm_(parameters, 0.3)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(model.weight, twin.weight) and loss.log_scale != 0
    assert state(runner)[1] == {key: value.tolist() for key, value in loss.state_dict().items()}
    assert 'WARNING' not in kit.log_of(runner)


@pytest.mark.parametrize('paramwise', [None, dict(bias_lr_mult=2)])
def test_it_resumes_exactly_inside_an_accumulation(tmp_path, paramwise):
    whole, parts = (config(tmp_path / name, every=1) for name in 'ab')
    for cfg in (whole, parts):
        cfg['optim_wrapper'].update(accumulative_counts=3, paramwise_cfg=paramwise)
        cfg['param_scheduler'] = dict(type='CosineAnnealingLR', by_epoch=False)
    with pytest.raises(kit.Crash):
        kit.train(parts, kit.crash_at(7))
    resumed = kit.train(parts, resume=True)
    assert state(resumed) == state(kit.train(whole)) and 'WARNING' not in kit.log_of(resumed)


def test_custom_keys_reach_it(tmp_path):
    cfg = config(tmp_path)
    cfg['optim_wrapper']['paramwise_cfg'] = dict(custom_keys={'loss.log_scale': dict(lr_mult=10)})
    runner = Runner.from_cfg(cfg)
    *others, last = runner.optim_wrapper.optimizer.param_groups
    assert last['params'][0] is runner.loss.log_scale
    assert (last['lr'], {group['lr'] for group in others}) == (0.1, {0.01})


def test_testing_uses_the_state_that_was_validated_and_a_new_run_the_parameters(tmp_path):
    trained = kit.train(config(tmp_path / 'a', noisy=False))
    cfg = config(tmp_path / 'b', noisy=False, load_from=str(tmp_path / 'a/epoch_3.pth'))
    assert Runner.from_cfg(cfg).val() == trained.val()
    fresh = kit.train(cfg, train_cfg=dict(max_epochs=0)).loss
    assert (fresh.log_scale, fresh.seen.tolist()) == (trained.loss.log_scale, [1, 1])


def test_class_weights_come_from_the_config(tmp_path):
    kit.train(kit.config(tmp_path, loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))))
    other = nn.CrossEntropyLoss(torch.tensor([5.0, 1.0]))
    runner = kit.train(kit.config(tmp_path, loss=other, train_cfg=dict(max_epochs=4)), resume=True)
    assert other.weight.tolist() == [5, 1] and 'bit-exact' not in kit.log_of(runner)


class Judged(nn.Module):
    """It holds a fixed network, and the model itself for a penalty."""

    def __init__(self, model):
        super().__init__()
        self.model, self.judge = model, nn.Linear(2, 2).eval()

    def forward(self, scores, labels):
        penalty = self.model[0].weight.square().sum()
        return nn.functional.cross_entropy(self.judge(scores), labels) + 0.01 * penalty


def test_a_part_in_eval_mode_stays_fixed(tmp_path):
    model = kit.net()
    loss = Judged(model)
    before = loss.judge.weight.clone()
    runner = kit.train(kit.config(tmp_path, model=model, loss=loss))
    assert torch.equal(loss.judge.weight, before) and not loss.judge.training and model.training
    assert 'WARNING' not in kit.log_of(runner)
    saved = torch.load(tmp_path / 'epoch_3.pth')['loss_state_dict']
    assert list(saved) == ['judge.weight', 'judge.bias']


@pytest.mark.parametrize('trains', [True, False])
def test_with_the_users_optimizer_the_config_must_say_whether_it_trains(tmp_path, trains):
    model = kit.net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match='Set train_loss=True'):
        kit.train(config(tmp_path, model=model, optim_wrapper=optimizer))
    runner = kit.train(config(tmp_path, model=model, optim_wrapper=optimizer, train_loss=trains))
    assert (runner.loss.log_scale != 0) == trains


def test_a_run_that_did_not_train_it_resumes_that_way(tmp_path):
    """As the first release ran and saved such a loss."""

    class Scaled(nn.Module):
        def __init__(self, trained):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(2.0), requires_grad=trained)

        def forward(self, scores, labels):
            return nn.functional.cross_entropy(scores * self.scale, labels)

    class AsReleased(kit.Hook):
        def before_save_checkpoint(self, runner, checkpoint):
            del checkpoint['loss_state_dict']

    whole = kit.train(kit.config(tmp_path / 'a', loss=Scaled(False)))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path / 'b', loss=Scaled(False)), AsReleased(), kit.crash_at(7))
    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path / 'b', loss=Scaled(True)), kit.crash_at(12), resume=True)
    resumed = kit.train(kit.config(tmp_path / 'b', loss=Scaled(True)), resume=True)
    logs = ''.join(path.read_text() for path in (tmp_path / 'b').glob('*/*.log'))
    assert state(resumed) == state(whole)
    assert logs.count("did not train the loss's") == 2 and 'bit-exact' not in logs


def test_a_loss_that_is_no_module_keeps_its_state(tmp_path):
    class Annealed:
        calls = 0

        def __call__(self, scores, labels):
            self.calls += 1
            return nn.functional.cross_entropy(scores / self.calls, labels)

        def state_dict(self):
            return {'calls': self.calls}

        def load_state_dict(self, state):
            self.calls = state['calls']

    with pytest.raises(kit.Crash):
        kit.train(kit.config(tmp_path / 'b', loss=Annealed()), kit.crash_at(7))
    resumed = kit.train(kit.config(tmp_path / 'b', loss=Annealed()), resume=True)
    assert kit.weights(resumed) == kit.weights(
        kit.train(kit.config(tmp_path / 'a', loss=Annealed()))
    )


def test_a_nan_in_it_is_not_saved(tmp_path):
    poison = kit.At('after_train_iter', 4, lambda r: r.loss.log_scale.data.fill_(torch.nan))
    # With a step after the save, that step's loss could be noticed first.
    cfg = config(tmp_path, val_dataloader=None, val_evaluator=None, train_cfg=dict(max_epochs=1))
    with pytest.raises(NonFiniteError, match='loss.log_scale is NaN'):
        kit.train(cfg, poison)
    assert kit.checkpoints(tmp_path) == []


def test_the_best_model_is_loaded_with_its_loss(tmp_path):
    best = dict(type='TopKCheckpointHook', monitor='acc', k=1, load_best=True)
    scores = dict(type=kit.Scripted, scores=[3, 2, 1])
    runner = kit.train(config(tmp_path, noisy=False, custom_hooks=[best], val_evaluator=scores))
    assert runner.val()['loss'] == kit.records(tmp_path, 'val')[0]['loss']


def test_an_evaluation_says_when_the_file_lacks_it(tmp_path):
    kit.train(kit.config(tmp_path))
    runner = Runner.from_cfg(config(tmp_path, load_from=str(tmp_path / 'epoch_3.pth')))
    runner.val()
    assert "The file lacks the loss's log_scale" in kit.log_of(runner)
