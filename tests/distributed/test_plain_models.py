"""Two ranks give what one process gives with their batches joined."""

import json

import pytest
import torch


def loader(batch_size, **options):
    return dict(dataset=dict(type='Points', **options), batch_size=batch_size)


@pytest.mark.parametrize('fsdp', [None, pytest.param(True, marks=pytest.mark.slow)])
def test_uneven_targets_and_a_short_last_window_equal_the_joined_batch(job, fsdp):
    common, sgd = dict(train_cfg=dict(max_epochs=1)), dict(type='SGD', lr=0.5)
    alone = job(
        **common, train_dataloader=loader(20, ignored=True), optim_wrapper=dict(optimizer=sgd)
    )
    pair = job(
        **common,
        train_dataloader=loader(2, ignored=True),
        optim_wrapper=dict(optimizer=sgd, accumulative_counts=5),
        fsdp=fsdp,
    )
    torch.testing.assert_close(
        pair.run(2).seen()['weights'], alone.run(1).seen()['weights'], rtol=0, atol=1e-6
    )


@pytest.mark.slow
def test_several_optimizers_each_average_their_own_gradients(job):
    common = dict(
        custom_step=dict(type='ranks_project.two_part_step'),
        optim_wrapper=dict(
            head=dict(optimizer=dict(type='SGD', lr=0.1)),
            stem=dict(optimizer=dict(type='SGD', lr=0.3)),
        ),
    )
    alone = job(**common, train_dataloader=loader(16)).run(1).seen()
    pair = job(**common, train_dataloader=loader(8)).run(2)
    for rank in range(2):
        torch.testing.assert_close(pair.seen(rank)['weights'], alone['weights'], rtol=0, atol=1e-6)
    moved = {k for k, v in alone['weights'].items() if not v.equal(alone['first_weights'][k])}
    assert moved == {'stem.weight', 'stem.bias', 'head.weight', 'head.bias'}


@pytest.mark.slow
def test_one_of_torchs_samplers_is_divided_among_the_ranks(job):
    sampler = dict(type='torch.utils.data.RandomSampler')
    done = job(train_dataloader=dict(loader(4), sampler=sampler)).run(2)
    first, second = (done.seen(rank)['indices'] for rank in range(2))
    for epoch in (slice(12), slice(12, None)):
        assert sorted(sum(first[epoch] + second[epoch], [])) == list(range(96))
    assert first[:12] != first[12:] and 'WARNING' not in done.output()


@pytest.mark.slow
@pytest.mark.parametrize('divided', [False, True])
def test_a_stream_that_all_ranks_repeat_is_refused(job, divided):
    done = job(
        train_dataloader=dict(dataset=dict(type='PointStream', divided=divided), batch_size=4),
        train_cfg=dict(by_epoch=False, max_iters=3),
    ).run(2, check=divided)
    assert ('every rank begins with the same batch' in done.output()) != divided


@pytest.mark.slow
@pytest.mark.parametrize(
    'data',
    [
        loader(4, size=11),
        loader(4, size=2),
        dict(
            loader(2, size=11),
            sampler=dict(type='torch.utils.data.DistributedSampler', shuffle=False),
        ),
        dict(dataset=dict(type='PointStream', divided=False), batch_size=5),
    ],
)
def test_three_ranks_predict_in_the_order_of_one_process(job, data):
    checkpoint = job(train_cfg=dict(max_epochs=1)).run(1).work_dir / 'epoch_1.pth'
    results = []
    for ranks, cfg in ((1, {**data, 'sampler': None}), (3, data)):
        cfg = {key: value for key, value in cfg.items() if value is not None}
        done = job(predict_dataloader=cfg).run(ranks, checkpoint, command='predict')
        lines = (done.run_dir / 'predictions.jsonl').read_text().splitlines()
        results.append([json.loads(line) for line in lines])
    assert len(results[0]) == data['dataset'].get('size', 32)
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_several_sets_give_what_one_process_gives(job, model_keys):
    sets = dict(few=loader(4, size=3), more=loader(4, size=11))
    keys = dict(model_keys(), val_dataloader=sets, val_evaluator=dict(type='Census'))
    done = job(**keys, train_cfg=dict(max_epochs=1, val_interval=0.5)).run(2)
    names = ('few/census/count', 'more/census/count', 'more/census/in_order')
    seen = [[each[name] for name in ('iter', *names)] for each in done.records('val')]
    assert seen == [[6, 3, 11, 1], [12, 3, 11, 1]]


@pytest.mark.slow
def test_predict_does_not_drop_samples_in_silence_when_ranks_only_begin_alike(job):
    checkpoint = job(train_cfg=dict(max_epochs=1)).run(1).work_dir / 'epoch_1.pth'
    data = dict(dataset=dict(type='AlikeAtFirst'), batch_size=2)
    done = job(predict_dataloader=data).run(2, checkpoint, command='predict', check=False)
    assert done.codes == [1, 1] and 'The output lacks samples' in done.output(0)


@pytest.mark.slow
@pytest.mark.parametrize('fsdp', [False, True])
def test_files_without_frozen_weights_resume_exactly_on_two_ranks(job, fsdp):
    keys = dict(delicate=True, freeze='blocks.0', save_frozen=False, fsdp=fsdp)
    whole, again = job(**keys).run(2), job(**keys)
    again.run(2, '--resume', whole.work_dir / 'iter_5.pth')
    torch.testing.assert_close(again.seen()['weights'], whole.seen()['weights'], rtol=0, atol=0)
    path = whole.work_dir / ('iter_5.pth/state.pth' if fsdp else 'iter_5.pth')
    assert not [key for key in torch.load(path)['state_dict'] if key == 'blocks.0.0.weight']


@pytest.mark.slow
def test_shards_train_when_one_ranks_first_batch_has_no_label(job):
    def weights(ranks, size, window, **keys):
        data = dict(dataset=dict(type='ranks_project.prompts'), batch_size=size, shuffle=False)
        done = job(
            model=dict(type='ranks_project.OverTokens'),
            loss=None,
            train_dataloader=data,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.5), accumulative_counts=window),
            **keys,
        )
        return done.run(ranks).seen()['weights']

    torch.testing.assert_close(weights(2, 1, 2, fsdp=True), weights(1, 4, 1), rtol=0, atol=1e-6)
