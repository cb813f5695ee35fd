"""Models that a hook prunes or quantises while they train."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

from runner_pkg import Runner
from runner_pkg.data.batches import digest_of
from runner_pkg.errors import CheckpointError, ConfigError, InputError
from runner_pkg.hooks import Hook
from tests import kit

pytestmark = pytest.mark.filterwarnings('ignore::DeprecationWarning', 'ignore::UserWarning')
EMA = dict(type='EMAHook', momentum=0.1)
LOAD_BEST = dict(type='TopKCheckpointHook', monitor='loss', load_best=True)


def quantise(model):
    if not hasattr(model[0], 'weight_fake_quant'):
        model.qconfig = quantization.get_default_qat_qconfig('x86')
        quantization.prepare_qat(model, inplace=True)


def thin_out(model):
    for layer in (model[0], model[2]):
        if not prune.is_pruned(layer):
            prune.l1_unstructured(layer, 'weight', 0.9)


class Changing(Hook):
    def __init__(self, change, epochs):
        self.change, self.epochs = change, epochs

    def before_train_epoch(self, runner):
        if runner.epoch in self.epochs:
            self.change(runner.model)


def halting(step):
    return kit.At('after_train_iter', step, lambda runner: runner.halt('a test', save=True))


def runner_in(folder, *hooks, prepare=None, **more):
    torch.manual_seed(0)
    x = torch.randn(64, 6)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    if prepare:
        prepare(model)
    return Runner(
        model=model,
        loss=nn.CrossEntropyLoss(),
        train_dataloader=loader,
        val_dataloader=loader,
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.5)),
        train_cfg=dict(max_epochs=3),
        custom_hooks=list(hooks),
        work_dir=str(folder),
        **more,
    )


@pytest.mark.parametrize('step', [10, 18])
def test_quantisation_that_began_in_mid_run_resumes_exactly(tmp_path, step):
    whole = runner_in(tmp_path / 'whole', Changing(quantise, (1, 2))).train()
    runner_in(tmp_path / 'parts', Changing(quantise, (1, 2)), halting(step)).train()
    resumed = runner_in(tmp_path / 'parts', Changing(quantise, (1, 2)), resume=True).train()
    assert type(resumed[0]) is not nn.Linear
    assert digest_of(resumed.state_dict()) == digest_of(whole.state_dict())


def test_layers_that_nothing_replaces_again_are_refused(tmp_path):
    runner_in(tmp_path, Changing(quantise, (1,)), halting(18)).train()
    with pytest.raises(CheckpointError, match='no hook has done so again'):
        runner_in(tmp_path, Changing(quantise, (1,)), resume=True).train()
    with pytest.raises(InputError, match="replaced the layer '0'"):
        runner_in(tmp_path / 'val', load_from=str(tmp_path / 'epoch_2.pth')).val()
    resumed = runner_in(tmp_path, Changing(quantise, (1, 2)), resume=True).train()
    whole = runner_in(tmp_path / 'whole', Changing(quantise, (1,))).train()
    assert digest_of(resumed.state_dict()) == digest_of(whole.state_dict())


def test_the_best_model_of_before_the_pruning_is_loaded_whole(tmp_path):
    model = runner_in(tmp_path, Changing(thin_out, (2,)), LOAD_BEST).train()
    best = torch.load(tmp_path / 'top_loss_iter_16.pth')['state_dict']
    torch.testing.assert_close(dict(model.state_dict()), dict(best), rtol=0, atol=0)


def test_the_best_model_is_not_mixed_with_layers_that_came_later(tmp_path):
    worst = dict(LOAD_BEST, rule='greater')
    runner = runner_in(tmp_path / 'a', Changing(quantise, (2,)), worst)
    last = runner_in(tmp_path / 'b', Changing(quantise, (2,))).train()
    assert torch.equal(runner.train()[0].weight, last[0].weight)
    assert 'the model has gained' in kit.log_of(runner)


def test_load_from_takes_pruned_weights_and_gives_them(tmp_path):
    pruned = runner_in(tmp_path / 'a', Changing(thin_out, (2,))).train()
    seen = []
    look = Changing(lambda model: seen.append(model[0].weight.detach().clone()), (0,))
    runner_in(tmp_path / 'b', look, load_from=str(tmp_path / 'a/epoch_3.pth')).train()
    assert torch.equal(seen[0], pruned[0].weight_orig * pruned[0].weight_mask)

    dense = tmp_path / 'a/epoch_2.pth'
    look = Changing(lambda model: seen.append(model[0].weight_orig.detach().clone()), (0,))
    runner_in(tmp_path / 'c', look, prepare=thin_out, load_from=str(dense)).train()
    assert torch.equal(seen[1], torch.load(dense)['state_dict']['0.weight'])


@pytest.mark.parametrize('update_buffers', [False, True])
def test_an_average_follows_the_buffers_of_a_quantiser(tmp_path, update_buffers):
    def train(folder, *hooks, **more):
        ema = dict(EMA, update_buffers=update_buffers)
        runner = runner_in(tmp_path / folder, ema, *hooks, prepare=quantise, **more)
        runner.train()
        return runner

    train('parts', halting(10))
    assert train('parts', resume=True).val() == train('whole').val()


def test_an_average_of_a_pruned_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"'0\.weight' is computed from other"):
        runner_in(tmp_path / 'a', EMA, prepare=thin_out).train()
    with pytest.raises(ConfigError, match=r"changed the model at or before '0\.weight'"):
        runner_in(tmp_path / 'b', EMA, Changing(thin_out, (1,))).train()


class Rounded(nn.Linear):
    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features)
        self.weight, self.bias = layer.weight, layer.bias
        self.register_buffer('grid', torch.tensor(0.5))

    def forward(self, x):
        return super().forward((x / self.grid).round() * self.grid)


def test_a_replaced_layer_that_only_adds_a_buffer_is_not_evaluated_as_the_old_one(tmp_path):
    def round_inputs(model):
        model[0] = Rounded(model[0])

    runner_in(tmp_path, Changing(round_inputs, (1,))).train()
    with pytest.raises(InputError, match="replaced the layer '0' by a new Rounded"):
        runner_in(tmp_path / 'val', load_from=str(tmp_path / 'epoch_3.pth')).val()


class KeepsItsOutput(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != 'last'}


def test_a_model_that_can_be_copied_gets_its_average_whatever_it_holds(tmp_path):
    def call_once(model):
        model[0] = KeepsItsOutput(6, 8)
        model(torch.zeros(1, 6))

    runner = runner_in(tmp_path, EMA, prepare=call_once)
    runner.train()
    assert runner.iter == 24


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.more = nn.Linear(6, 8), nn.Linear(8, 3), nn.ModuleDict()
        self.shifts = nn.ParameterList()
        self.blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
        self.blocks[2].bias = self.blocks[1].bias

    def forward(self, x):
        scores = self.head(self.blocks(self.body(x)).tanh()) * getattr(self, 'gain', 1)
        scores = scores + sum(self.shifts)
        return scores + sum(layer(x) for layer in self.more.values())


def filled(layer):
    for weight in layer.parameters():
        weight.data = torch.linspace(-0.5, 0.5, weight.numel()).view_as(weight)
    return layer


def add_a_layer(model, optimizer):
    if not model.more:
        model.more['late'] = filled(nn.Linear(6, 3))
        optimizer.add_param_group(dict(params=list(model.more.parameters())))


def add_a_parameter(model, optimizer, trains=True):
    if not hasattr(model, 'gain'):
        model.gain = nn.Parameter(torch.full((3,), 0.5), trains)
        optimizer.add_param_group(dict(params=[model.gain]))


def append_a_parameter(model, optimizer):
    model.shifts.append(nn.Parameter(torch.tensor([0.5, 0, 0])))
    optimizer.param_groups[0]['params'].append(model.shifts[-1])


def widen_the_head(model, optimizer, classes=5):
    if model.head.out_features != classes:
        model.head = filled(nn.Linear(8, classes))
        optimizer.param_groups[0]['params'][:] = list(model.parameters())
        optimizer.state.clear()


def widen_in_place(model, optimizer):
    for weight in model.head.parameters():
        if len(weight) == 3:
            weight.data = torch.cat([weight.data, weight.data[:1] / 2])
            optimizer.state.pop(weight)


def renew_the_head(model, optimizer):
    model.head = filled(nn.Linear(8, 3))
    optimizer.param_groups[0]['params'][:] = list(model.parameters())
    optimizer.state.clear()


def insert_a_block(model, optimizer):
    model.blocks.insert(1, block := filled(nn.Linear(8, 8)))
    optimizer.add_param_group(dict(params=list(block.parameters())))


def remove_a_block(model, optimizer):
    del model.blocks[0]


def swap_blocks(model, optimizer):
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]


def tie(model, optimizer):
    model.blocks[1].weight = model.blocks[0].weight


def untie(model, optimizer):
    model.blocks[2].bias = nn.Parameter(model.blocks[1].bias.detach() / 2)
    optimizer.add_param_group(dict(params=[model.blocks[2].bias]))


def densify(model, optimizer):
    """As in Gaussian splatting: longer parameters, with their momentum, in the old ones' places."""
    group = optimizer.param_groups[0]
    for name, old in list(model.head.named_parameters()):
        setattr(model.head, name, new := nn.Parameter(torch.cat([old.data, old.data[:1] / 2])))
        momentum = optimizer.state.pop(old)['momentum_buffer']
        optimizer.state[new]['momentum_buffer'] = torch.cat([momentum, momentum[:1]])
        group['params'] = [new if each is old else each for each in group['params']]


GROWTH = {
    'a block in the middle': (insert_a_block, (1, 2)),
    'a block less': (remove_a_block, (1,)),
    'blocks that change places': (swap_blocks, (1,)),
    'a tie': (tie, (1,)),
    'a tie undone': (untie, (1,)),
    'more points': (densify, (1, 2)),
    'a layer': (add_a_layer, (1, 2)),
    'a layer, once': (add_a_layer, (1,)),
    'a parameter': (add_a_parameter, (1, 2)),
    'a parameter, once': (add_a_parameter, (1,)),
    'a list of parameters': (append_a_parameter, (1, 2)),
    'a frozen parameter, once': (partial(add_a_parameter, trains=False), (1,)),
    'a wider head': (widen_the_head, (1, 2)),
    'a head widened in place, once': (widen_in_place, (1,)),
    'a new head of the same size, once': (renew_the_head, (1,)),
}


class Growing(Changing):
    def before_train_epoch(self, runner):
        if runner.epoch in self.epochs:
            self.change(runner.model, runner.optim_wrapper.optimizer)


class GrowingInAStep(Hook):
    def __init__(self, change, epochs):
        self.change, self.steps = change, [4 * epoch for epoch in epochs]

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter in self.steps:
            self.change(runner.model, runner.optim_wrapper.optimizer)


def growing(folder, how, *hooks, kind=Growing, window=2, **more):
    torch.manual_seed(0)
    x = torch.randn(16, 6)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 4)
    return Runner(
        model=Branches(),
        loss=nn.CrossEntropyLoss(),
        train_dataloader=loader,
        val_dataloader=loader,
        optim_wrapper=dict(
            optimizer=dict(type='SGD', lr=0.2, momentum=0.9), accumulative_counts=window
        ),
        train_cfg=dict(max_epochs=3),
        custom_hooks=[kind(*GROWTH[how]), *hooks],
        work_dir=str(folder),
        **more,
    )


@pytest.mark.parametrize('kind', [Growing, pytest.param(GrowingInAStep, marks=pytest.mark.slow)])
@pytest.mark.parametrize('how', GROWTH)
def test_a_model_that_has_grown_resumes_exactly(tmp_path, how, kind):
    """From inside an accumulation, and from right before the next change."""
    whole = growing(tmp_path / 'whole', how, kind=kind).train()
    for step in (6, 7, 10):
        growing(tmp_path / 'parts', how, halting(step), kind=kind, resume=True).train()
    runner = growing(tmp_path / 'parts', how, kind=kind, resume=True)
    model = runner.train()
    assert digest_of(model.state_dict()) == digest_of(whole.state_dict())
    flags = [{k: v.requires_grad for k, v in each.named_parameters()} for each in (model, whole)]
    assert flags[0] == flags[1]


def test_a_model_that_lacks_a_trained_layer_is_evaluated_only_if_that_is_asked_for(tmp_path):
    growing(tmp_path, 'a layer').train()
    last = dict(load_from=str(tmp_path / 'epoch_3.pth'))
    with pytest.raises(InputError, match=r"load_keys=dict\(skip=\['more.late'\]\)"):
        growing(tmp_path / 'val', 'a layer', **last).val()
    runner = growing(tmp_path / 'val', 'a layer', **last, load_keys=dict(skip=['more.late']))
    assert runner.val()['loss'] > 0


def test_a_layer_that_is_replaced_right_after_a_resume_gets_no_old_gradient(tmp_path):
    def train(folder, *hooks):
        how = 'a new head of the same size, once'
        runner = growing(tmp_path / folder, how, *hooks, window=3, resume=True)
        return digest_of(runner.train().state_dict())

    train('parts', halting(3))
    assert train('parts') == train('whole')


class Switching(Hook):
    def __init__(self, moves_the_schedule):
        self.moves_the_schedule = moves_the_schedule

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if kind := {2: torch.optim.SGD, 5: torch.optim.Adam, 8: torch.optim.SGD}.get(runner.iter):
            runner.optim_wrapper.optimizer = optimizer = kind(runner.model.parameters(), 0.01)
            if self.moves_the_schedule:
                runner.param_schedulers[0].scheduler.optimizer = optimizer


@pytest.mark.parametrize('moves_the_schedule', [False, True])
def test_optimizers_that_a_hook_switches_resume_with_their_schedule(tmp_path, moves_the_schedule):
    def train(folder, *hooks):
        schedule = dict(type='torch.optim.lr_scheduler.ExponentialLR', gamma=0.9, by_epoch=False)
        hooks = Switching(moves_the_schedule), *hooks
        runner = runner_in(tmp_path / folder, *hooks, param_scheduler=schedule, resume=True)
        model, steps = runner.train(), runner.iter - 8
        if steps == 16:
            rate = runner.optim_wrapper.param_groups[0]['lr']
            assert rate == pytest.approx(0.01 * 0.9 ** (steps if moves_the_schedule else 0))
        return digest_of(model.state_dict())

    for step in (3, 5, 7, 10):
        train('parts', halting(step))
    assert train('parts') == train('whole')


class Outer(torch.optim.Optimizer):
    """It shares the groups of the optimizer inside it, as Lookahead and SAM do."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def step(self, closure=None):
        self.inner.step()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


def initialise_the_head(runner):
    filled(runner.model[2])


def build_the_optimizer_anew(runner):
    runner.optim_wrapper.optimizer = torch.optim.SGD(runner.model.parameters(), 0.1, momentum=0.9)


def wrap_the_optimizer(runner):
    runner.optim_wrapper.optimizer = Outer(runner.optim_wrapper.optimizer)


class SettingUp(Hook):
    def __init__(self, function):
        self.function = function

    def before_train(self, runner):
        self.function(runner)


@pytest.mark.parametrize('how', [initialise_the_head, build_the_optimizer_anew, wrap_the_optimizer])
def test_what_before_train_does_again_in_a_resume_loses_nothing(tmp_path, how):
    def train(folder, *hooks):
        schedule = dict(type='torch.optim.lr_scheduler.ExponentialLR', gamma=0.9, by_epoch=False)
        hooks = SettingUp(how), *hooks
        runner = runner_in(tmp_path / folder, *hooks, param_scheduler=schedule, resume=True)
        return digest_of(runner.train().state_dict())

    for step in (3, 10):
        train('parts', halting(step))
    assert train('parts') == train('whole')


def test_a_hook_that_is_new_in_a_resume_may_change_the_weights(tmp_path):
    runner_in(tmp_path, halting(3)).train()
    seen = []
    look = Changing(lambda model: seen.append(model[2].bias.tolist()), (0,))
    runner_in(tmp_path, SettingUp(initialise_the_head), look, resume=True).train()
    assert seen == [[-0.5, 0, 0.5]]


def test_going_back_crosses_a_change_of_the_optimizer(tmp_path):
    class Switches(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                runner.optim_wrapper.optimizer = torch.optim.Adam(runner.model.parameters())

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 10:
                data_batch[0].fill_(torch.nan)

    told = runner_in(tmp_path / 'told', Switches(), skip=dict(steps=[11])).train()
    found = runner_in(tmp_path / 'found', Switches(), skip_bad=1).train()
    assert digest_of(found.state_dict()) == digest_of(told.state_dict())


@pytest.mark.slow
def test_a_layer_that_a_hook_compiled_is_evaluated_as_it_was_built(tmp_path):
    def compile_a_layer(runner):
        runner.model[0] = torch.compile(runner.model[0], backend='eager')

    runner = runner_in(tmp_path, SettingUp(compile_a_layer))
    runner.train()
    fresh = runner_in(tmp_path / 'val', load_from=str(tmp_path / 'epoch_3.pth'))
    assert fresh.val() == runner.val()
