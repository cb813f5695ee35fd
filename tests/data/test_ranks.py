"""Two ranks whose data are uneven, the same, or divided already. Each job is a function below."""

import pickle
import random
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from runner_pkg import ConfigError, Runner
from runner_pkg.errors import RunError
from tests import kit
from tests.conformance.forking import ForkServer
from tests.data import streams
from tests.data.streams import TRAINED, train

pytestmark = pytest.mark.slow


def one_rank(job, folder, rank):
    dist.init_process_group('gloo', f'file://{folder}/meeting', rank=rank, world_size=2)
    try:
        result = job(folder / 'work', rank)
    except ConfigError as error:
        result = str(error)
    (folder / f'{rank}.pickle').write_bytes(pickle.dumps(result))


@pytest.fixture(scope='module')
def server():
    with closing(ForkServer()) as started:
        yield started


@pytest.fixture
def on_two_ranks(server, tmp_path):
    def run(job, **arguments):
        calls = [partial(one_rank, partial(job, **arguments), tmp_path, rank) for rank in (0, 1)]
        assert server.run(calls, tmp_path / 'output') == [0, 0], (tmp_path / 'output').read_text()
        return [pickle.loads((tmp_path / f'{rank}.pickle').read_bytes()) for rank in (0, 1)]

    return run


class Shuffled:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size // 4

    def __iter__(self):
        order = random.sample(range(self.size), self.size)
        return (order[start : start + 4] for start in range(0, self.size, 4))


def shared(folder, rank, form):
    numbers = torch.arange(20.0)
    loaders = {
        'batch sampler': lambda: DataLoader(numbers, batch_sampler=Shuffled(20)),
        'list': lambda: list(numbers.split(4)),
        'own halves': lambda: dict(dataset=list(numbers[rank::2]), batch_size=4),
        'all on one rank': lambda: DataLoader(streams.Numbers(20 * rank), 4),
    }
    real = []

    def note(runner):
        if not runner.train_loop.loader.stand_ins:
            real.extend(runner.train_loop.batch.tolist())

    hook = kit.At('before_train_iter', None, note)
    runner = train(folder, loaders[form](), hook, train_cfg=dict(max_epochs=1))
    return real, kit.weights(runner), runner.history


@pytest.mark.parametrize('form', ['batch sampler', 'list', 'own halves', 'all on one rank'])
def test_each_sample_is_trained_on_once(on_two_ranks, form):
    (first, weights, history), (second, others, _) = on_two_ranks(shared, form=form)
    assert sorted(first + second) == list(range(20)) and weights == others
    assert history[0]['loss'] > 0


def uneven(folder, rank, **keys):
    torch.manual_seed(0)
    points = torch.randn(20, 4)
    share = (points[:8], points[8:])[rank]
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
    twin = pickle.loads(pickle.dumps(model))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    joined = [torch.cat([points[:8][n : n + 4], points[8:][n : n + 4]]) for n in (0, 4, 8)]
    for batch in [torch.cat(joined[:2]), joined[2]] if keys.pop('accumulates', 0) else joined:
        optimizer.zero_grad()
        twin(batch).square().mean().backward()
        optimizer.step()
    runner = Runner(
        model,
        folder,
        loss=torch.nn.MSELoss(),
        train_dataloader=DataLoader(streams_of(share), 4),
        train_cfg=dict(max_epochs=1),
        **{'optim_wrapper': dict(optimizer=dict(type='SGD', lr=0.1)), **keys},
    )
    runner.train()
    found = [p.full_tensor() if hasattr(p, 'full_tensor') else p for p in model.parameters()]
    return max((a - b).abs().max().item() for a, b in zip(found, twin.parameters(), strict=True))


def streams_of(points):
    class Pairs(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((point, torch.zeros(1)) for point in points)

    return Pairs()


ACCUMULATING = dict(
    accumulates=True, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=2)
)


@pytest.mark.parametrize(
    'keys',
    [
        {},
        dict(fsdp=True),
        dict(micro_batch_size=2),
        ACCUMULATING,
        dict(ACCUMULATING, fsdp=dict(shard_gradients=True)),
        dict(ACCUMULATING, micro_batch_size=2),
    ],
)
def test_uneven_ranks_make_the_updates_of_the_joined_batches(on_two_ranks, keys):
    assert max(on_two_ranks(uneven, **keys)) < 1e-6


def stopping(folder, rank, stage, by_epoch, ranks):
    def stop(runner):
        runner.train_loop.stop_training = rank in ranks

    limit = dict(max_epochs=50) if by_epoch else dict(max_iters=250)
    hook = kit.At(stage, 5 if stage == 'after_train_epoch' else 4, stop)
    return train(
        folder, dict(dataset=list(torch.arange(40.0)), batch_size=4), hook, train_cfg=limit
    ).iter


@pytest.mark.parametrize('ranks', [(0,), (1,), (0, 1)])
@pytest.mark.parametrize('stage', ['after_train_iter', 'after_train_epoch'])
def test_a_stop_on_any_rank_ends_the_epoch_for_all(on_two_ranks, stage, ranks):
    assert on_two_ranks(stopping, stage=stage, by_epoch=True, ranks=ranks) == [5, 5]


def test_a_stop_ends_a_run_that_counts_steps(on_two_ranks):
    first, second = on_two_ranks(stopping, stage='after_train_iter', by_epoch=False, ranks=(1,))
    assert 5 <= first == second < 250


def test_a_stop_on_all_ranks_ends_such_a_run_at_once(on_two_ranks):
    assert on_two_ranks(stopping, stage='after_train_iter', by_epoch=False, ranks=(0, 1)) == [5, 5]


def repeating(folder, rank, kind):
    try:
        train(folder, kind())
    except ConfigError as error:
        return str(error), len(TRAINED)


def test_ranks_that_begin_with_the_same_batch_are_refused_before_a_step(on_two_ranks):
    for message, trained in on_two_ranks(repeating, kind=streams.Numbers):
        assert 'get_rank()' in message and not trained


def test_ranks_that_shuffle_the_same_stream_are_refused_after_an_epoch(on_two_ranks, tmp_path):
    for message, trained in on_two_ranks(repeating, kind=streams.Unseeded):
        assert 'the same samples' in message and trained == 40
    assert kit.checkpoints(tmp_path / 'work') == ['epoch_1.pth']


def splitting(folder, rank, as_copies, own_data):
    points = torch.randn(60, 4, generator=torch.Generator().manual_seed(rank * own_data))
    whole = TensorDataset(points, (points[:, 0] > 0).long())
    parts = random_split(whole, [40, 20], torch.Generator().manual_seed(rank))
    if as_copies is True:
        parts = [TensorDataset(*whole[part.indices]) for part in parts]
    train_loader, val_loader = (DataLoader(part, 4) for part in parts)
    if as_copies == 'samplers':
        samplers = (SubsetRandomSampler(part.indices) for part in parts)
        train_loader, val_loader = (DataLoader(whole, 4, sampler=each) for each in samplers)
    return kit.train(
        kit.config(folder, train_dataloader=train_loader, val_dataloader=val_loader)
    ).iter


@pytest.mark.parametrize('as_copies', [False, True, 'samplers'])
def test_ranks_that_hold_out_different_samples_are_refused(on_two_ranks, as_copies):
    for message in on_two_ranks(splitting, as_copies=as_copies, own_data=False):
        assert 'hold out different samples' in message


@pytest.mark.parametrize('as_copies', [False, True, 'samplers'])
def test_ranks_may_each_split_data_of_their_own(on_two_ranks, as_copies):
    assert on_two_ranks(splitting, as_copies=as_copies, own_data=True) == [30, 30]


class PadsWithTheLast:
    def __init__(self, rank):
        self.indices = [[0, 1, 2, 3], [4, 5, 6, 6]][rank]

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return 4


def evaluating(folder, rank, form):
    data = TensorDataset(torch.tensor([1.0, 1, 1, 1, 1, 1, 8])[:, None], torch.zeros(7, 1))
    loaders = {
        'padded': lambda: DataLoader(data, 3, sampler=PadsWithTheLast(rank)),
        'shuffled': lambda: DataLoader(data, 3, shuffle=True),
        'whole stream': lambda: DataLoader(streams_of(data.tensors[0]), 3),
        'fetched by the batch': lambda: DataLoader(
            data, None, sampler=BatchSampler(DistributedSampler(data), 3, drop_last=False)
        ),
    }
    loader = loaders[form]()
    runner = Runner(torch.nn.PReLU(), folder, loss=torch.nn.L1Loss(), val_dataloader=loader)
    loss, path = runner.val()['loss'], runner.predict(loader)
    return loss, rank or path.read_text().splitlines()


@pytest.mark.parametrize('form', ['padded', 'shuffled', 'whole stream', 'fetched by the batch'])
def test_evaluation_and_prediction_count_each_sample_once(on_two_ranks, form):
    loss, lines = on_two_ranks(evaluating, form=form)[0]
    assert loss == pytest.approx(2.0)
    assert lines == [f'{{"index":{n},"pred":[{8.0 if n == 6 else 1.0}]}}' for n in range(7)]


def evaluating_a_wrapper(folder, rank, workers):
    data = TensorDataset(torch.tensor([1.0, 1, 1, 1, 1, 1, 8])[:, None], torch.zeros(7, 1))
    options = dict(num_workers=workers, persistent_workers=bool(workers))
    inner = DataLoader(data, 3, sampler=DistributedSampler(data, shuffle=False), **options)
    loader = streams.Wrapper(inner)
    runner = Runner(torch.nn.PReLU(), folder, loss=torch.nn.L1Loss(), val_dataloader=loader)
    losses = [runner.val()['loss'] for _ in range(2)]
    with pytest.raises(ConfigError, match='Give predict the DataLoader inside it'):
        runner.predict(loader)
    return losses, sum(len(inputs) for inputs, _ in inner)


@pytest.mark.parametrize('workers', [0, 1])
def test_the_padding_inside_a_wrapper_is_dropped_for_the_evaluation_alone(on_two_ranks, workers):
    assert on_two_ranks(evaluating_a_wrapper, workers=workers) == [([2.0, 2.0], 4)] * 2


class ThroughASampler(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data, self.sampler = data, DistributedSampler(data, shuffle=False)

    def __iter__(self):
        return (self.data[index] for index in self.sampler)


def evaluating_a_hidden_sampler(folder, rank):
    data = TensorDataset(torch.tensor([1.0, 1, 1, 1, 1, 1, 8])[:, None], torch.zeros(7, 1))
    loader = DataLoader(ThroughASampler(data), 3)
    runner = Runner(torch.nn.PReLU(), folder, loss=torch.nn.L1Loss(), val_dataloader=loader)
    loss, path = runner.val()['loss'], runner.predict(loader)
    return loss, rank or len(path.read_text().splitlines())


def test_the_padding_of_a_sampler_inside_a_stream_is_dropped(on_two_ranks):
    assert on_two_ranks(evaluating_a_hidden_sampler)[0] == (2.0, 7)


def evaluating_one_sample(folder, rank):
    data, batches = TensorDataset(torch.ones(1, 1), torch.zeros(1, 1)), []
    Runner(
        torch.nn.PReLU(),
        folder,
        loss=torch.nn.L1Loss(),
        val_dataloader=DataLoader(data, 3, sampler=DistributedSampler(data)),
        custom_hooks=[kit.At('after_val_iter', 0, lambda runner: batches.append(1))],
    ).val()
    return len(batches)


def test_a_single_sample_counts_once(on_two_ranks):
    assert on_two_ranks(evaluating_one_sample) == [1, 0]


def predicting_a_shuffle(folder, rank):
    with pytest.raises(RunError, match='same samples, in another order'):
        streams.runner_for(folder, None).predict(DataLoader(streams.Unseeded(), 4), folder / 'out')
    return (folder / 'out').exists()


def test_predictions_that_the_ranks_have_repeated_are_refused(on_two_ranks):
    assert on_two_ranks(predicting_a_shuffle) == [False, False]
