import pytest

slow = pytest.mark.slow


def evaluation(size, phase='val'):
    return {
        f'{phase}_dataloader': dict(dataset=dict(type='Points', size=size), batch_size=5),
        f'{phase}_evaluator': [dict(type='Accuracy'), dict(type='Census')],
    }


@pytest.mark.parametrize(
    ('size', 'ranks', 'fsdp'),
    [
        (11, 2, None),
        (1, 2, None),
        pytest.param(2, 3, None, marks=slow),
        pytest.param(11, 2, True, marks=slow),
        pytest.param(1, 2, True, marks=slow),
    ],
)
def test_each_sample_counts_once(job, model_keys, size, ranks, fsdp):
    settings = dict(**model_keys(noisy=True), **evaluation(size), **evaluation(size, 'test'))
    many = job(**settings, fsdp=fsdp).run(ranks, apart=not fsdp)
    alone = job(**settings).run(1, many.work_dir / 'epoch_2.pth', command='test')
    expected = alone.seen()['metrics'][-1]
    assert (expected['census/count'], expected['census/in_order']) == (size, 1)
    for rank in range(ranks):
        found = many.seen(rank)['metrics'][-1]
        assert found == pytest.approx(expected, abs=1e-6)
        assert found['accuracy/top1'] == expected['accuracy/top1']


@slow
@pytest.mark.parametrize('fsdp', [None, True])
def test_the_test_command_needs_the_checkpoint_on_rank_0_alone(job, fsdp):
    trained = job(**evaluation(11)).run(1)
    (trained.work_dir / 'epoch_2.pth').rename(trained.folder / 'seen_by_0.pth')
    tested = job(**evaluation(11, 'test'), fsdp=fsdp)
    tested.run(2, trained.folder / 'seen_by_{rank}.pth', command='test', apart=True)
    assert tested.seen(1)['metrics'][-1] == pytest.approx(trained.seen()['metrics'][-1], abs=1e-6)


@pytest.mark.parametrize(
    'sampler', ['torch.utils.data.DistributedSampler', 'ranks_project.Padding']
)
def test_the_padding_of_a_sampler_is_dropped(job, sampler):
    settings = evaluation(11)
    settings['val_dataloader']['sampler'] = dict(type=sampler, shuffle=False)
    found = job(**settings).run(2).seen()['metrics'][-1]
    assert (found['census/count'], found['census/in_order']) == (11, 1)
