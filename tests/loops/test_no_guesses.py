"""The loss, the target, modes, seeds and weights: known, as by hand, or refused."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runner_pkg import ConfigError, Runner
from runner_pkg.errors import InputError
from tests import kit

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def runner_of(folder, model, data, batch_size=8, window=1, **keys):
    wrapper = dict(optimizer=dict(type='SGD', lr=1.0), accumulative_counts=window)
    keys = {'train_cfg': dict(max_epochs=1), 'optim_wrapper': wrapper, **keys}
    return Runner(model, folder, DataLoader(data, batch_size), probes=False, **keys)


class Returns(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 2)
        self.other, self.function, self.calls = nn.Linear(4, 1), function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(self, super().forward(x), x)


@pytest.mark.parametrize('second', [lambda z: [z.mean(), z.std()], lambda z: z.square().sum(1)])
def test_a_term_that_is_a_list_or_has_an_axis_is_minimised(tmp_path, second):
    model = Returns(lambda _, z, x: {'loss_a': z.abs().mean(), 'loss_b': second(z)})
    twin = copy.deepcopy(model)
    terms = twin(X)
    parts = terms['loss_b']
    (terms['loss_a'] + (sum(parts) if isinstance(parts, list) else parts.mean())).backward()
    runner_of(tmp_path, model, X).train()
    torch.testing.assert_close(model.weight, twin.weight - twin.weight.grad)


def test_a_loss_beside_the_total_that_reaches_other_parameters_is_refused(tmp_path):
    model = Returns(lambda m, z, x: {'loss': z.mean(), 'aux_loss': m.other(x).mean()})
    with pytest.raises(ConfigError, match='aux_loss would train parameters'):
        runner_of(tmp_path, model, X).train()
    model.function = lambda m, z, x: {'loss': z.mean(), 'l1_loss': z.abs().mean()}
    runner_of(tmp_path, model, X).train()


@pytest.mark.parametrize(
    'terms',
    [
        lambda a, b: {'ce': a, 'reg': b, 'both': a + 0.01 * b},
        lambda a, b: {'train/loss_a': a, 'train/loss': b},
        lambda a, b: {'train_loss': a + b, 'ce_loss': a.detach()},
        lambda a, b: {'ce': a, 'reg': b, 'acc': torch.tensor(0.5)},
    ],
)
def test_a_dict_that_must_not_be_summed_is_refused(tmp_path, terms):
    model = Returns(lambda _, z, x: terms(z.abs().mean(), z.std()))
    with pytest.raises(ConfigError, match="Return the total as 'loss'"):
        runner_of(tmp_path, model, X).train()


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]), reduction='none')

    def forward(self, scores, target):
        return self.each(scores, target).square().mean()


class FocalSubclass(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return F.cross_entropy(scores, target, self.weight, reduction='none').square().mean()


def ignoring_zero(scores, target):
    return 2 * F.cross_entropy(scores, target, ignore_index=0, label_smoothing=0.1)


@pytest.mark.parametrize('how', [dict(batch_size=3, window=3), dict(micro_batch_size=3)])
@pytest.mark.parametrize('loss', [Focal(), FocalSubclass(torch.tensor([1.0, 5.0])), ignoring_zero])
def test_a_loss_around_a_cross_entropy_adds_up_to_the_joined_batch(tmp_path, loss, how):
    model = nn.Linear(4, 2)
    (gradient,) = torch.autograd.grad(loss(model(X), Y), model.weight)
    expected = model.weight - gradient
    data = TensorDataset(X, Y)
    runner = runner_of(tmp_path, model, data, loss=loss, val_dataloader=DataLoader(data, 3), **how)
    assert runner.val()['loss'] == pytest.approx(loss(model(X), Y).item())
    runner.train()
    torch.testing.assert_close(model.weight, expected)


def test_a_doubtful_term_that_comes_late_ends_the_run_with_a_checkpoint(tmp_path):
    model = Returns(
        lambda m, z, x: {'fit_loss': z.mean(), **({'kl': z.std()} if m.calls > 2 else {})}
    )
    with pytest.raises(ConfigError, match=r'kl has a gradient.*Saved .*iter_3\.pth'):
        runner_of(tmp_path, model, X, batch_size=2).train()


class OverLabels(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 5)
        self.kind = kind

    def forward(self, x, labels):
        scores = super().forward(x).transpose(1, 2)
        if self.kind == 'sequences':
            return F.softplus(F.cross_entropy(scores, labels, reduction='none').sum(1)).mean()
        if self.kind == 'next token':
            return F.cross_entropy(scores[..., :-1], labels[:, 1:])
        return F.cross_entropy(scores, labels)


@pytest.mark.parametrize('kind', ['sequences', 'tokens', 'next token'])
def test_batches_of_one_add_up_to_the_joined_batch_and_its_loss(tmp_path, kind):
    torch.manual_seed(0)
    rows = [dict(x=torch.randn(6, 4), labels=torch.randint(5, (6,))) for _ in range(4)]
    for count, row in enumerate(rows, 2):
        row['labels'][count:] = -100
    model = OverLabels(kind)
    twin = copy.deepcopy(model)
    loss = twin(**next(iter(DataLoader(rows, 4))))
    loss.backward()
    runner = runner_of(tmp_path, model, rows, 1, 4, val_dataloader=DataLoader(rows, 1))
    assert runner.val()['loss'] == pytest.approx(loss.item())
    runner.train()
    torch.testing.assert_close(model.weight, twin.weight - twin.weight.grad)
    assert kit.records(tmp_path)[0]['loss'] == pytest.approx(loss.item())
    how = 'their samples' if kind == 'sequences' else 'the targets that the loss counts'
    assert kit.log_of(runner).count(f'are weighed by {how}') == 1


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.generator, self.calls = torch.Generator().manual_seed(1), 0

    def forward(self, pixels):
        self.calls += 1
        pixels /= 2
        if self.training and len(pixels) > 4:
            torch.empty(1 << 60, dtype=torch.uint8)
        noise = torch.randn(pixels.shape, generator=self.generator) * torch.randint(
            1, 9, (len(pixels), 1)
        )
        return F.mse_loss(super().forward(pixels + noise), noise)


def test_the_check_of_micro_batches_leaves_no_trace_and_a_retry_gets_the_batch_as_loaded(tmp_path):
    models = {}
    for size in (4, 'auto'):
        torch.manual_seed(0)
        models[size] = runner_of(
            tmp_path / str(size), Noisy(), X.clone(), micro_batch_size=size
        ).train()
    assert models[4].calls == 2 and torch.equal(models[4].weight, models['auto'].weight)


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x)


@pytest.mark.parametrize(
    'data, cause',
    [
        (TensorDataset(X, Y, Y), 'could be the target or an optional input'),
        ([dict(x=X[0], labels=0, target=1)], 'could be the target. Rename one'),
    ],
)
def test_a_batch_with_two_readings_is_refused(tmp_path, data, cause):
    with pytest.raises(ConfigError, match=cause):
        runner_of(tmp_path, Masked(4, 2), data, loss=nn.CrossEntropyLoss()).train()


def test_a_metric_takes_the_target_by_its_name_or_from_the_model_and_else_refuses(tmp_path):
    class Named(nn.Module):
        def forward(self, x, weight, y):
            return {'loss': x.sum(), 'logits': F.one_hot(y, 2).float()}

    class Unnamed(Named):
        def forward(self, x, b, c):
            return super().forward(x, b, c)

    class OfNodes(nn.Module):
        def forward(self, x, b, c):
            return {'pred': torch.eye(3), 'target': torch.tensor([0, 1, 1])}

    def accuracy(model):
        data = DataLoader(TensorDataset(X, 1 - Y, Y), 4)
        runner = Runner(model, tmp_path, val_dataloader=data, val_evaluator=dict(type='Accuracy'))
        return runner.val()['accuracy/top1']

    assert accuracy(Named()) == 100 and accuracy(OfNodes()) == pytest.approx(200 / 3)
    with pytest.raises(InputError, match='several fields that could be them'):
        accuracy(Unnamed())


class Pretrained(nn.Sequential):
    __module__ = 'transformers.models.made_up'


@pytest.mark.parametrize('how', ['student', 'teacher', 'teacher that no optimizer holds'])
def test_a_part_that_its_library_hands_over_in_eval_mode(tmp_path, how):
    def loss(model, z, x):
        with torch.set_grad_enabled(how == 'student'):
            target = model.other(x)
        return (z - target).square().mean()

    model, keys = Returns(loss), {}
    model.other = Pretrained(nn.Linear(4, 2), nn.Dropout()).eval()
    if 'holds' in how:
        keys['optim_wrapper'] = torch.optim.SGD([model.weight], lr=0.1)
    runner, before = runner_of(tmp_path, model, X, **keys), model.weight.clone()
    if how == 'teacher':
        with pytest.raises(
            ConfigError, match=r'other arrived in eval mode.*requires_grad_\(False\)'
        ):
            runner.train()
        assert torch.equal(model.weight, before)
    else:
        assert runner.train().other.training == (how == 'student')


@pytest.mark.parametrize('affine', [True, False])
def test_freeze_is_counted_and_can_be_undone(tmp_path, affine):
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=affine))
    model, data = nn.Sequential(body, nn.Linear(4, 2)), TensorDataset(X, Y)
    first = runner_of(tmp_path, model, data, loss=F.cross_entropy, freeze='0')
    first.train()
    assert not copy.deepcopy(model).train()[0][1].training
    assert f'(10 of {38 if affine else 30} parameters)' in kit.log_of(first)
    model.requires_grad_(True)
    runner_of(tmp_path, model, data, loss=F.cross_entropy).train()
    assert body[1].num_batches_tracked == 1


def test_a_network_inside_the_loss_trains_only_if_the_config_says_so(tmp_path):
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Linear(4, 3)

        def forward(self, output, target):
            return F.mse_loss(self.features(output), self.features(target))

    def moves(**keys):
        before = (loss := Perceptual()).features.weight.clone()
        runner_of(tmp_path, nn.Linear(4, 4), TensorDataset(X, X), loss=loss, **keys).train()
        return not torch.equal(loss.features.weight, before)

    with pytest.raises(ConfigError, match='features.weight, features.bias could train'):
        moves()
    assert moves(train_loss=True) and not moves(train_loss=False)


class Lit(nn.Linear):
    def training_step(self, batch, batch_idx):
        raise AssertionError


@pytest.mark.parametrize(
    'keys, cause',
    [
        (dict(model=Lit(4, 2)), 'Lit.training_step would never be called'),
        (dict(model=nn.Linear(4, 2).half()), 'weights in float16'),
        (dict(val_evaluator=nn.MSELoss()), 'MSELoss is no metric'),
        (dict(optim_wrapper=torch.optim.SGD(kit.net().parameters())), 'holds none of the model'),
        (
            dict(optim_wrapper=dict(optimizer=dict(type='SGD'), clip_grad=dict(max_norm=0))),
            'max_norm=0',
        ),
        (dict(custom_step=lambda step, batch: step.model(batch[0]).sum()), 'Call step.update'),
        (dict(load_keys=dict(renamed={})), "Did you mean 'rename'"),
    ],
)
def test_it_is_refused_before_a_step_is_done(tmp_path, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        kit.train(kit.config(tmp_path, **keys), kit.crash_at(0, 'after_train_iter'))


def test_a_script_that_seeds_torch_repeats(tmp_path):
    def weights(seed):
        np.random.seed()
        torch.manual_seed(seed)
        return kit.weights(
            kit.train(kit.config(tmp_path, randomness=None, train_cfg=dict(max_epochs=1)))
        )

    assert weights(0) == weights(0) != weights(1)


def net(name, layers=3):
    body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    return nn.Sequential(OrderedDict({name: body, 'head': nn.Linear(4, 2)}))


def loading(tmp_path, state, model, **keys):
    torch.save(state, tmp_path / 'file.pth')
    keys.update(model=model, load_from=tmp_path / 'file.pth', train_cfg=dict(max_epochs=0))
    return kit.train(kit.config(tmp_path / 'run', **keys)).model


def test_a_file_that_nearly_misses_is_refused_with_the_renaming_that_fits(tmp_path):
    source = net('encoder')
    with pytest.raises(InputError) as refusal:
        loading(tmp_path, source.state_dict(), net('backbone'))
    assert "load_keys=dict(rename={'encoder.': 'backbone.'}), 6 more would fit" in str(
        refusal.value
    )
    keys = dict(rename={'encoder.': 'backbone.'})
    model = loading(tmp_path, source.state_dict(), net('backbone'), load_keys=keys)
    assert torch.equal(model.backbone[2].bias, source.encoder[2].bias)


def test_weights_that_a_file_lacks_are_frozen_only_if_the_config_says_so(tmp_path):
    state = net('body', layers=2).state_dict()
    loading(tmp_path, state, net('body'))
    with pytest.raises(InputError, match=r"freeze then keeps them so.*skip=\['body.2'\]"):
        loading(tmp_path, state, net('body'), freeze='body')
    loading(tmp_path, state, net('body'), freeze='body', load_keys=dict(skip=['body.2']))


def test_a_renamed_key_wins_and_an_entry_that_matches_nothing_is_refused(tmp_path):
    state = {**net('ema').state_dict(), **net('body').state_dict()}
    model = loading(tmp_path, state, net('body'), load_keys=dict(rename={'ema.': 'body.'}))
    assert torch.equal(model.body[0].weight, state['ema.0.weight'])
    for keys, cause in ((dict(skip='haed'), "no 'haed'"), (dict(rename={'x.': ''}), "with 'x.'")):
        with pytest.raises(InputError, match=cause):
            loading(tmp_path, state, net('body'), load_keys=keys)


def test_one_of_several_models_in_a_file_is_chosen_by_name(tmp_path):
    state = {name: net('body').state_dict() for name in ('student', 'teacher')}
    with pytest.raises(InputError, match="rename={'student.': ''}"):
        loading(tmp_path, state, net('body'))
    state['model'] = state['student']
    model = loading(tmp_path, state, net('body'), load_keys=dict(rename={'teacher.': ''}))
    assert torch.equal(model.head.bias, state['teacher']['head.bias'])


def test_the_logged_loss_is_of_whole_updates(tmp_path):
    class Given(nn.Linear):
        def forward(self, row):
            return {'loss': row[0, 0] + 0 * self.weight.sum(), 'weight': row[0, 1]}

    rows = torch.tensor([[1.0, 3.0], [5.0, 1.0]] * 3)
    hooks = dict(logger=dict(interval=3))
    runner_of(tmp_path, Given(1, 1), rows, 1, 2, default_hooks=hooks).train()
    assert [record['loss'] for record in kit.records(tmp_path)] == [2, 2]


def test_an_untied_file_is_refused_by_a_tied_model(tmp_path):
    state, model = net('body').state_dict(), net('body')
    model.body[1].weight = model.body[0].weight
    with pytest.raises(InputError, match=r"skip=\['body.1.weight'\]"):
        loading(tmp_path, state, model)
    loading(tmp_path, state, model, load_keys=dict(skip='body.1.weight'))
    assert torch.equal(model.body[1].weight, state['body.0.weight'])


def test_an_earlier_runs_file_is_not_taken_for_this_ones(tmp_path):
    for epochs in (2, 1):
        kit.train(kit.config(tmp_path, train_cfg=dict(max_epochs=epochs)))
    with pytest.raises(InputError, match='An earlier run had one, which is now .*before_'):
        Runner.from_cfg(kit.config(tmp_path, load_from=tmp_path / 'epoch_2.pth')).val()


def test_a_short_name_serves_if_one_metric_has_it(tmp_path):
    cfg = kit.config(
        tmp_path, custom_hooks=[dict(type='TopKCheckpointHook', monitor='val_loss', k=1)]
    )
    cfg['default_hooks']['checkpoint']['save_best'] = 'accuracy'
    kit.train(cfg)
    names = ' '.join(path.name for path in tmp_path.glob('*.pth'))
    assert 'best_accuracy_top1_epoch' in names and 'top_loss_iter' in names
    with pytest.raises(ConfigError, match='fits several metrics'):
        kit.train(cfg, val_evaluator=dict(type='Accuracy', topk=(1, 2)))


class Reshaping(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return super().forward(scores.reshape(-1, 2), target.reshape(-1))


class Dividing(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return super().forward(scores, target) / len(target)


@pytest.mark.parametrize('how', [dict(batch_size=3, window=3), dict(micro_batch_size=3)])
@pytest.mark.parametrize('kind', [Reshaping, Dividing])
def test_a_subclass_of_a_summed_loss_is_a_sum_unless_it_divides(tmp_path, kind, how):
    model, loss, data = nn.Linear(4, 2), kind(reduction='sum'), TensorDataset(X, Y)
    (gradient,) = torch.autograd.grad(loss(model(X), Y), model.weight)
    expected = model.weight - gradient
    runner = runner_of(tmp_path, model, data, loss=loss, val_dataloader=DataLoader(data, 3), **how)
    assert runner.val()['loss'] == pytest.approx(F.cross_entropy(model(X), Y).item())
    torch.testing.assert_close(runner.train().weight, expected)


OVER_TOKENS = {
    'sum by count': lambda z, y: F.cross_entropy(z, y, reduction='sum') / (y != -100).sum(),
    'bits': lambda z, y: F.cross_entropy(z, y) / 0.693,
    'two heads': lambda z, y: F.cross_entropy(z, y) + 0.5 * F.cross_entropy(-z, y.clone()),
}


@pytest.mark.parametrize('how', [dict(batch_size=1, window=4), dict(micro_batch_size=1)])
@pytest.mark.parametrize('name', OVER_TOKENS)
def test_a_loss_made_of_means_over_tokens_is_weighed_by_them(tmp_path, name, how):
    class Model(nn.Linear):
        def forward(self, x, labels):
            return OVER_TOKENS[name](super().forward(x).transpose(1, 2), labels)

    torch.manual_seed(0)
    rows = [dict(x=torch.randn(6, 4), labels=torch.randint(5, (6,))) for _ in range(4)]
    for count, row in zip((0, 2, 6, 3), rows, strict=True):
        row['labels'][count:] = -100
    model = Model(4, 5)
    loss = model(**next(iter(DataLoader(rows, 4))))
    expected = model.weight - torch.autograd.grad(loss, model.weight)[0]
    runner = runner_of(tmp_path, model, rows, val_dataloader=DataLoader(rows, 1), **how)
    assert runner.val()['loss'] == pytest.approx(loss.item())
    torch.testing.assert_close(runner.train().weight, expected)


@pytest.mark.parametrize('how', ['not called', 'no dropout'])
def test_a_part_with_no_gradient_is_not_refused_if_its_mode_changed_nothing(tmp_path, how):
    def loss(model, z, x):
        with torch.no_grad():
            target = 0 if how == 'not called' else model.other(x)
        return (z - target).square().mean()

    model = Returns(loss)
    model.other = Pretrained(nn.Linear(4, 2), nn.Dropout(0.5 * (how == 'not called'))).eval()
    assert runner_of(tmp_path, model, X).train().calls == 1
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_head_of_another_shape_is_scored_only_if_it_is_skipped(tmp_path):
    source, model = net('body'), net('body')
    source.head = nn.Linear(4, 7)
    torch.save(source.state_dict(), tmp_path / 'file.pth')
    cfg = kit.config(tmp_path / 'run', model=model, load_from=tmp_path / 'file.pth')
    with pytest.raises(InputError, match=r"load_keys=dict\(skip=\['head'\]\)"):
        Runner.from_cfg(cfg).val()
    Runner.from_cfg({**cfg, 'load_keys': dict(skip=['head'])}).val()
    assert torch.equal(model.body[0].weight, source.body[0].weight)


def test_parameters_in_a_container_of_the_loss_train(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.ParameterList([torch.ones(())])

        def forward(self, scores, target):
            return F.cross_entropy(scores * self.scales[0], target)

    runner_of(tmp_path, nn.Linear(4, 2), TensorDataset(X, Y), loss=(loss := Scaled())).train()
    assert loss.scales[0] != 1


@pytest.mark.parametrize('calls_it', [True, False])
def test_class_weights_count_in_an_eval_step_only_if_it_calls_the_loss(tmp_path, calls_it):
    model, loss = nn.Linear(4, 2), nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    used = loss if calls_it else F.cross_entropy
    runner = Runner(
        model,
        tmp_path,
        val_dataloader=DataLoader(TensorDataset(X, Y), 3),
        loss=loss,
        eval_step=lambda step, batch: dict(loss=used(step.model(batch[0]), batch[1])),
    )
    assert runner.val()['loss'] == pytest.approx(used(model(X), Y).item())


def test_an_eval_step_may_get_its_samples_as_a_list_of_dicts(tmp_path):
    rows = [dict(x=X[i], right=i < 3) for i in range(4)]
    runner = Runner(
        nn.Linear(4, 2),
        tmp_path,
        val_dataloader=DataLoader(rows, 3, collate_fn=list),
        eval_step=lambda _, batch: dict(
            pred=[row['right'] for row in batch],
            target=[True] * len(batch),
            share=sum(row['right'] for row in batch) / len(batch),
        ),
        val_evaluator=lambda preds, targets: dict(mean=sum(preds) / len(preds)),
    )
    assert runner.val() == dict(mean=0.75, share=0.75)


def test_named_sets_may_be_lists_of_batches_which_reach_no_file(tmp_path):
    sets = dict(a=[(X[:3], Y[:3])], b=[(X[3:], Y[3:])])
    runner = Runner(model := nn.Linear(4, 2), tmp_path, val_dataloader=sets, loss=F.cross_entropy)
    assert runner.val()['b/loss'] == pytest.approx(F.cross_entropy(model(X[3:]), Y[3:]).item())
    assert 'tensor(' not in runner.cfg.pretty_text
