"""A run gives what the obvious hand-written loop gives."""

import copy
import signal
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, default_collate

from runner_pkg import ConfigError, Runner
from tests import kit

SGD = dict(type='SGD', lr=0.5, momentum=0.5)


def sequences(count=14):
    """Sequences of six, with from no target to six."""
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(count, 6, 4, generator=generator)
    labels = torch.randint(3, (count, 6), generator=generator)
    for row, kept in zip(labels, [6, 5, 1, 0, 2, 6, 1] * count, strict=False):
        row[kept:] = -100
    return list(zip(points, labels, strict=True))


class Tagger(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)

    def forward(self, points):
        return super().forward(points).transpose(1, 2)


class WithLabels(Tagger):
    def forward(self, points, labels):
        scores = super().forward(points)
        right = (scores.argmax(1) == labels)[labels >= 0]
        return {'loss': functional.cross_entropy(scores, labels), 'right': right.float().mean()}


class WithWeight(Tagger):
    def forward(self, points, tags):
        loss = functional.cross_entropy(super().forward(points), tags)
        return {'loss': loss, 'weight': (tags >= 0).sum()}


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss()

    def forward(self, scores, labels):
        return self.inner(scores.transpose(1, 2).flatten(0, 1), labels.flatten())


LOSSES = {
    'wrapped': Flattening,
    'mean': nn.CrossEntropyLoss,
    'sum': partial(nn.CrossEntropyLoss, reduction='sum'),
    'class weights': lambda: nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])),
    'function': lambda: partial(functional.cross_entropy, label_smoothing=0.1),
}
SHAPES = {
    'pair': lambda x, y, i: (x, y),
    'nested': lambda x, y, i: ([x], y),
    'extra fields': lambda x, y, i: (x, y, i, f'{i}.png'),
    'dict': lambda x, y, i: {'points': x, 'labels': y, 'name': f'{i}.png'},
}
SCHEDULERS = [
    None,
    (lr_scheduler.StepLR, dict(step_size=2, gamma=0.5)),
    (lr_scheduler.LambdaLR, dict(lr_lambda=lambda step: 1 / (1 + step))),
]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    shape=st.sampled_from(sorted(SHAPES)),
    loader=st.sampled_from(['config', 'ready', 'batch sampler', 'ready batches']),
    loss=st.sampled_from(sorted(LOSSES)),
    size=st.integers(2, 5),
    counts=st.integers(1, 4),
    scheduler=st.sampled_from(SCHEDULERS),
    stop=st.integers(1, 5),
)
def test_any_mix_ends_with_the_weights_of_joined_batches(
    tmp_path_factory, shape, loader, loss, size, counts, scheduler, stop
):
    data = sequences()
    samples = [SHAPES[shape](x, y, index) for index, (x, y) in enumerate(data)]
    batches = [list(range(at, min(at + size, len(data)))) for at in range(0, len(data), size)]
    loaders = {
        'config': dict(dataset=samples, batch_size=size, shuffle=False),
        'ready': DataLoader(samples, size),
        'batch sampler': dict(dataset=samples, batch_sampler=batches),
        'ready batches': dict(
            dataset=[default_collate([samples[i] for i in batch]) for batch in batches],
            batch_size=None,
            shuffle=False,
        ),
    }
    cfg = dict(
        work_dir=tmp_path_factory.mktemp('run'),
        model=dict(type=Tagger),
        loss=LOSSES[loss](),
        train_dataloader=loaders[loader],
        optim_wrapper=dict(optimizer=SGD, accumulative_counts=counts, clip_grad=dict(max_norm=0.4)),
        param_scheduler=scheduler and dict(type=scheduler[0], by_epoch=False, **scheduler[1]),
        train_cfg=dict(max_epochs=2),
    )
    kit.train(cfg, kit.At('after_train_iter', stop - 1, lambda runner: runner.halt('', save=True)))
    runner = kit.train(cfg, resume=True)

    model, criterion, steps = Tagger(), LOSSES[loss](), batches * 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    schedule = scheduler and scheduler[0](optimizer, **scheduler[1])
    for at in range(0, len(steps), counts):
        points, labels = default_collate([data[i] for i in sum(steps[at : at + counts], [])])
        criterion(model(points), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
    torch.testing.assert_close(runner.model.weight, model.weight, rtol=0, atol=1e-6)
    assert 'WARNING' not in kit.log_of(runner)


def as_dicts(key):
    return [{'points': points, key: labels} for points, labels in sequences()]


KINDS = {
    'torch loss': dict(model=dict(type=Tagger), loss=nn.CrossEntropyLoss(), data=sequences()),
    'summed': dict(model=dict(type=Tagger), loss=LOSSES['sum'](), data=sequences()),
    'labels': dict(model=dict(type=WithLabels), data=as_dicts('labels')),
    'weight': dict(model=dict(type=WithWeight), data=as_dicts('tags')),
}


def runner_of(kind, folder, size, counts=1):
    keys = dict(KINDS[kind])
    loader = dict(dataset=keys.pop('data'), batch_size=size, shuffle=False)
    return Runner(
        work_dir=folder,
        train_dataloader=loader,
        val_dataloader=loader,
        optim_wrapper=dict(optimizer=SGD, accumulative_counts=counts),
        train_cfg=dict(max_epochs=2),
        **keys,
    )


@pytest.mark.parametrize('kind', KINDS)
def test_accumulation_and_validation_do_not_depend_on_the_batch_size(tmp_path, kind):
    joined, single = runner_of(kind, tmp_path / 'a', 7), runner_of(kind, tmp_path / 'b', 1, 7)
    torch.testing.assert_close(single.train().weight, joined.train().weight, rtol=1e-6, atol=1e-6)
    metrics = joined.val()
    assert single.val() == pytest.approx(metrics, rel=1e-5)
    assert set(metrics) == ({'loss', 'right'} if kind == 'labels' else {'loss'})


def test_a_batch_with_time_first_is_weighed_by_its_samples(tmp_path):
    def time_first(samples):
        return [torch.stack(field, 1) for field in zip(*samples, strict=True)]

    def val(size):
        data = [(points, points[:, :3]) for points, _ in sequences()]
        torch.manual_seed(0)
        return Runner(
            model=nn.Linear(4, 3),
            work_dir=tmp_path,
            loss=lambda output, target: (output - target).abs().mean(),
            val_dataloader=dict(dataset=data, batch_size=size, collate_fn=time_first),
        ).val()

    assert val(13) == pytest.approx(val(14))


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = kit.net().eval().requires_grad_(False), kit.net()

    def forward(self, points):
        return self.student(points) + self.teacher(points)


def test_a_frozen_teacher_stays_in_eval_mode_after_a_validation(tmp_path):
    runner = Runner.from_cfg(kit.config(tmp_path, model=dict(type=Distilling)))
    runner.val()
    model = runner.train()
    assert (model.teacher[1].num_batches_tracked, model.student[1].num_batches_tracked) == (0, 15)
    assert 'Staying in eval mode, as set: teacher.' in kit.log_of(runner)


@pytest.mark.parametrize('how', ['freeze', 'another runner has validated'])
def test_a_teacher_stays_in_eval_mode_however_it_was_frozen(tmp_path, how):
    model = Distilling()
    model.teacher.requires_grad_(how == 'freeze')
    if how != 'freeze':
        Runner.from_cfg(kit.config(tmp_path, model=model)).val()
    kit.train(kit.config(tmp_path, model=model, freeze=['teacher'] if how == 'freeze' else None))
    assert not any(layer.training for layer in model.teacher.modules()) and model.student.training


def test_a_teacher_that_was_only_put_in_eval_mode_stays_so(tmp_path):
    model = Distilling()
    model.teacher.requires_grad_(True)
    log = kit.log_of(kit.train(kit.config(tmp_path, model=model)))
    assert model.teacher[1].num_batches_tracked == 0 and 'WARNING' not in log


class Terms(nn.Linear):
    def __init__(self, names):
        super().__init__(4, 1)
        self.names = names

    def forward(self, points, labels):
        return {name: 0 * self.bias.sum() + value for value, name in enumerate(self.names, 1)}


def test_no_term_is_dropped_in_silence_or_counted_twice(tmp_path):
    with pytest.raises(ConfigError, match='kl has a gradient'):
        kit.train(plain(tmp_path, Terms(['fit_loss', 'kl']), loss=None))
    kit.train(plain(tmp_path, Terms(['fit_loss', 'kl', 'total_loss']), loss=None))
    assert kit.records(tmp_path, 'train')[0]['loss'] == 3


def by_hand(model, optimizer, loss_of, epochs=3):
    for points, labels in [*DataLoader(kit.Points(), 4)] * epochs:

        def closure(points=points, labels=labels):
            optimizer.zero_grad()
            loss = loss_of(model, points, labels)
            loss.backward()
            return loss

        optimizer.step(closure)
    return model


def plain(folder, model, **keys):
    loader = DataLoader(kit.Points(), 4)
    return kit.config(
        folder,
        model=model,
        train_dataloader=loader,
        val_dataloader=None,
        val_evaluator=None,
        **keys,
    )


def test_lbfgs_trains_and_refuses_what_cannot_go_with_it(tmp_path):
    model, options = nn.Linear(4, 2), dict(lr=0.1, max_iter=3)
    twin = copy.deepcopy(model)
    cfg = plain(tmp_path, model, optim_wrapper=dict(optimizer=dict(type='LBFGS', **options)))
    kit.train(cfg)
    optimizer = torch.optim.LBFGS(twin.parameters(), **options)
    by_hand(twin, optimizer, lambda net, x, y: functional.cross_entropy(net(x), y))
    assert torch.equal(model.weight, twin.weight)
    cfg['optim_wrapper']['accumulative_counts'] = 2
    with pytest.raises(ConfigError, match='LBFGS evaluates each batch many times'):
        kit.train(cfg)


@pytest.mark.parametrize('names', [('loss_class', 'loss_box'), ('classification', 'regression')])
def test_a_dict_of_losses_is_summed(tmp_path, names):
    class Detector(nn.Linear):
        def forward(self, points, labels):
            scores = super().forward(points)
            terms = functional.cross_entropy(scores, labels), scores.square().mean()
            return dict(zip(names, terms, strict=True))

    model = Detector(4, 2)
    twin = copy.deepcopy(model)
    kit.train(plain(tmp_path, model, loss=None))
    optimizer = torch.optim.Adam(twin.parameters(), lr=0.01)
    by_hand(twin, optimizer, lambda net, x, y: sum(net(x, y).values()))
    assert torch.equal(model.weight, twin.weight) and set(names) < kit.records(tmp_path)[0].keys()


def test_a_lazy_layer_trains_and_resumes(tmp_path):
    whole, parts = (
        plain(tmp_path / name, dict(type='LazyLinear', out_features=2)) for name in 'ab'
    )
    with pytest.raises(kit.Crash):
        kit.train(parts, kit.crash_at(7))
    assert kit.weights(kit.train(parts, resume=True)) == kit.weights(kit.train(whole))


def test_a_scheduler_object_steps_by_epoch_and_a_plateau_by_validation(tmp_path):
    model = kit.net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    halving = dict(scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5), by_epoch=True)
    plateau = dict(type='torch.optim.lr_scheduler.ReduceLROnPlateau', monitor='acc', patience=0)
    cfg = kit.config(tmp_path, model=model, optim_wrapper=optimizer)
    cfg.update(val_evaluator=dict(type=kit.Scripted, scores=[1, 2, 0]))
    kit.train(cfg, param_scheduler=[halving, plateau])
    assert [record['lr'] for record in kit.records(tmp_path)[::5]] == pytest.approx([1, 0.5, 0.025])


@pytest.mark.parametrize('as_object', [False, True])
def test_a_scheduler_that_can_count_epochs_or_updates_is_refused_until_told(tmp_path, as_object):
    model = kit.net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    given = dict(type=lr_scheduler.StepLR, step_size=2)
    if as_object:
        given = lr_scheduler.StepLR(optimizer, 2)
    cfg = kit.config(tmp_path, model=model, optim_wrapper=optimizer)
    with pytest.raises(ConfigError, match='param_scheduler: StepLR can count.*by_epoch=True'):
        kit.train(cfg, param_scheduler=given)
    assert model[0].weight.grad is None
    told = dict(scheduler=given) if as_object else given
    kit.train(cfg, param_scheduler=dict(told, by_epoch=True))
    assert optimizer.param_groups[0]['lr'] == pytest.approx(0.1)


@pytest.mark.parametrize(
    'by_epoch, scheduler',
    [
        (True, dict(type=lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=15)),
        (False, dict(type=lr_scheduler.StepLR, step_size=2)),
    ],
)
def test_a_scheduler_with_one_reading_steps_after_each_update(tmp_path, by_epoch, scheduler):
    runner = kit.train(kit.config(tmp_path, by_epoch=by_epoch, param_scheduler=scheduler))
    assert runner.param_schedulers[0].scheduler.last_epoch == 15


def test_set_epoch_reaches_a_dataset_inside_a_subset_and_a_batch_sampler(tmp_path):
    heard = []

    class Data(kit.Points):
        def set_epoch(self, epoch):
            heard.append(('data', epoch))

    class Batches:
        def __init__(self, dataset, batch_size):
            self.batches = torch.arange(len(dataset)).split(batch_size)

        def __iter__(self):
            return (batch.tolist() for batch in self.batches)

        def __len__(self):
            return len(self.batches)

        def set_epoch(self, epoch):
            heard.append(('batches', epoch))

    subset = torch.utils.data.Subset(Data(), range(8))
    loader = dict(dataset=subset, batch_size=4, batch_sampler=dict(type=Batches))
    kit.train(kit.config(tmp_path, train_dataloader=loader))
    assert heard == [(name, epoch) for epoch in range(3) for name in ('batches', 'data')]


def test_with_ema_an_export_and_a_later_test_use_the_validated_weights(tmp_path):
    hooks = [dict(type='EMAHook', momentum=0.1), dict(type='ExportHook')]
    cfg = kit.config(tmp_path, noisy=False, custom_hooks=hooks)
    runner = kit.train(cfg, test_dataloader=cfg['val_dataloader'])
    validated = kit.records(tmp_path, 'val')[-1]['loss']
    assert runner.test()['loss'] == validated
    points, labels = default_collate(list(kit.Points(8)))
    exported = torch.export.load(tmp_path / 'model.pt2').module()
    assert functional.cross_entropy(exported(points), labels).item() == pytest.approx(validated)


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('stage, step', [('after_train_iter', 6), ('before_val_iter', 10)])
@pytest.mark.parametrize('workers', [0, 1])
def test_ctrl_c_can_be_caught_and_train_goes_on_exactly(tmp_path, by_epoch, stage, step, workers):
    keys = dict(by_epoch=by_epoch, workers=workers, custom_hooks=[dict(type='EMAHook')])
    runner = Runner.from_cfg(kit.config(tmp_path / 'a', **keys))
    press = runner.register_hook(kit.signal_at(stage, step, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    runner.unregister_hook(press)
    torch.rand(3)  # as another cell would
    runner.train()
    whole = kit.train(kit.config(tmp_path / 'b', **keys))
    assert kit.weights(runner) == kit.weights(whole)
    losses = [[r['loss'] for r in kit.records(tmp_path / name, 'val')] for name in 'ab']
    assert losses[0] == losses[1]


def test_two_runners_that_are_built_first_each_give_their_seeds_result(tmp_path):
    configs = [kit.config(tmp_path / str(seed), randomness=dict(seed=seed)) for seed in (1, 2)]
    runners = [Runner.from_cfg(cfg) for cfg in configs]
    for runner in runners:
        runner.train()
    assert list(map(kit.weights, runners)) == [kit.weights(kit.train(cfg)) for cfg in configs]


@pytest.mark.parametrize('workers', [0, 1])
def test_crops_count_even_if_a_batch_has_as_many_items_as_channels(tmp_path, workers):
    items = [torch.full((4, 3), float(number == 6)) for number in range(7)]
    loader = DataLoader(items, 3, collate_fn=torch.cat, num_workers=workers)

    def mean(step, crops):
        return {'loss': crops.mean()}

    runner = Runner(nn.Identity(), tmp_path, val_dataloader=loader, eval_step=mean)
    assert runner.val()['loss'] == pytest.approx(1 / 7)


def test_a_batch_in_which_the_model_scores_nothing_gives_the_metrics_nothing(tmp_path):
    def positive_ones(step, values):
        return {'pred': values[values > 0], 'target': values[values > 0]}

    runner = Runner(
        nn.Identity(),
        tmp_path,
        val_dataloader=DataLoader(torch.tensor([1.0, 2, -1, -1, 3, -1]), 2),
        eval_step=positive_ones,
        val_evaluator=lambda preds, targets: {'count': len(preds)},
    )
    assert runner.val()['count'] == 3


@pytest.mark.slow
def test_answers_that_truncation_has_cut_off_do_not_weigh(tmp_path):
    from transformers import BertConfig, BertForQuestionAnswering

    torch.manual_seed(0)
    sizes = dict(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForQuestionAnswering(BertConfig(**sizes, **no_dropout, initializer_range=0.5))
    rows = [
        dict(input_ids=torch.randint(1, 30, (10,)), start_positions=at, end_positions=at + 1)
        for at in (1, 2, 3, 4, 5, 12, 13, 14)
    ]
    by_hand = copy.deepcopy(model)
    loss = by_hand(**next(iter(DataLoader(rows, 8)))).loss
    loss.backward()
    torch.optim.SGD(by_hand.parameters(), 0.1).step()
    runner = Runner(
        model=model,
        train_dataloader=DataLoader(rows, 4),
        val_dataloader=DataLoader(rows, 4),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2),
        train_cfg=dict(max_epochs=1),
        work_dir=str(tmp_path),
    )
    assert runner.val()['loss'] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(runner.train().state_dict(), by_hand.state_dict())


def test_a_scheduler_of_another_library_is_refused_as_that(tmp_path):
    class Cosine:
        def __init__(self, optimizer, t_initial):
            self.optimizer = optimizer

    with pytest.raises(ConfigError, match=r'Cosine is no scheduler .* in a hook'):
        kit.train(kit.config(tmp_path, param_scheduler=dict(type=Cosine, t_initial=3)))


@pytest.mark.slow
def test_the_pixels_that_segformer_ignores_do_not_weigh_in_validation(tmp_path):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    blocks = dict(num_encoder_blocks=1, depths=[1], hidden_sizes=[8], num_attention_heads=[1])
    config = SegformerConfig(**blocks, sr_ratios=[1], decoder_hidden_size=8, num_labels=3)
    model = SegformerForSemanticSegmentation(config).eval()
    model.decode_head.classifier.bias.data = torch.tensor([2.0, 0, 0])
    labels = torch.zeros(4, 8, 8, dtype=torch.int64)
    labels[2:, 0], labels[2:, 1:] = 1, 255
    rows = [dict(pixel_values=torch.randn(3, 8, 8), labels=each) for each in labels]
    runner = Runner(model=model, val_dataloader=DataLoader(rows, 2), work_dir=str(tmp_path))
    expected = model(**default_collate(rows)).loss.item()
    assert runner.val()['loss'] == pytest.approx(expected, rel=1e-5)


LANGUAGE_MODELS = {
    'XLNetLMHeadModel': dict(d_model=8, n_layer=1, n_head=2, d_inner=8, dropout=0.0),
    'BertGenerationDecoder': dict(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        is_decoder=True,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize('how', ['eager', 'compile=', 'its own forward', 'by a hook', 'micro'])
@pytest.mark.parametrize('name', LANGUAGE_MODELS)
def test_a_language_model_is_weighed_by_what_it_predicts_whatever_its_name(tmp_path, name, how):
    """The first does not shift its labels, though it is an LMHeadModel, and the second does."""
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=20, initializer_range=0.5, **LANGUAGE_MODELS[name]))
    tokens = torch.randint(3, 20, (4, 8))
    labels = tokens.masked_fill(torch.arange(8) >= torch.tensor([[8], [7], [2], [3]]), -100)
    rows = [dict(input_ids=x, labels=y) for x, y in zip(tokens, labels, strict=True)]
    by_hand = copy.deepcopy(model)
    loss = by_hand(tokens, labels=labels).loss
    loss.backward()
    torch.optim.SGD(by_hand.parameters(), 0.1).step()
    if how == 'its own forward':
        model.forward = torch.compile(model.forward, backend='aot_eager')
    compiles = kit.At('before_run', None, lambda runner: runner.model.compile(backend='aot_eager'))
    more = {
        'compile=': dict(
            compile=dict(backend='aot_eager'),
            eval_step=lambda step, batch: {'loss': step.model(**batch).loss},
        ),
        'by a hook': dict(custom_hooks=[compiles]),
        'micro': dict(micro_batch_size=1),
    }
    runner = Runner(
        model=model,
        train_dataloader=DataLoader(rows, 2),
        val_dataloader=DataLoader(rows, 2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2),
        train_cfg=dict(max_epochs=1),
        work_dir=str(tmp_path),
        **more.get(how, {}),
    )
    assert runner.val()['loss'] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(runner.train().state_dict(), by_hand.state_dict())
