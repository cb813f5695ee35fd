import json

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, InstanceData
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from runner_pkg import ConfigError, Runner
from runner_pkg.errors import InputError, RunError
from tests import kit

POINTS = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
SHAPES = {
    'bare': (lambda x, i: x, None),
    'tuple': (lambda x, i: (x, i, f'{i}.png'), [6, '6.png']),
    'dict': (lambda x, i: {'points': x, 'name': f'{i}.png'}, {'name': '6.png'}),
}


class Net(nn.Sequential):
    def __init__(self, pack=lambda scores: scores):
        super().__init__(nn.Linear(4, 3), nn.Dropout(0.5))
        self.pack = pack

    def forward(self, points):
        return self.pack(super().forward(points))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize('loss', [None, dict(type='CrossEntropyLoss')])
@pytest.mark.parametrize('shape', SHAPES)
def test_each_sample_gets_a_line_in_order(tmp_path, shape, loss):
    make, last = SHAPES[shape]
    loader = dict(dataset=[make(x, index) for index, x in enumerate(POINTS)], batch_size=3)
    runner = Runner(Net(), tmp_path, loss=loss, predict_dataloader=loader, device='cpu')
    lines = lines_of(runner.predict())
    assert [line['index'] for line in lines] == list(range(7)) and lines[6].get('sample') == last
    assert runner.model.training
    scores = torch.tensor([line['pred'] for line in lines])
    torch.testing.assert_close(scores, runner.model.eval()(POINTS))


@pytest.mark.parametrize(
    ('pack', 'expected'),
    [
        (lambda s: {'top': s.new_ones(len(s)), 'mean': s.mean()}, {'top': 1}),
        (lambda s: (s.new_ones(len(s)), s.new_zeros(len(s), 1)), [1, [0]]),
        (lambda s: [{'boxes': s.new_ones(1, 2)} for _ in s], {'boxes': [[1, 1]]}),
    ],
)
def test_an_output_of_many_fields_is_split_by_sample(tmp_path, pack, expected):
    path = Runner(Net(pack), tmp_path, device='cpu').predict(DataLoader(POINTS, 2))
    assert [line['pred'] for line in lines_of(path)] == [expected] * 7


def test_lines_are_on_the_disk_as_they_come_and_no_file_is_replaced(tmp_path):
    path, partial, seen = tmp_path / 'out/scores.jsonl', tmp_path / 'out/scores.jsonl.partial', []
    model = Net(lambda scores: seen.append(len(lines_of(partial))) or scores)
    runner = Runner(model, tmp_path, device='cpu', predict_dataloader=DataLoader(POINTS, 3))
    assert runner.predict(output=path) == path and seen == [0, 3, 6] and not partial.exists()
    with pytest.raises(InputError, match='scores.jsonl exists'):
        runner.predict(output=path)
    partial.touch()  # for the model above
    assert runner.predict() != runner.predict()


def test_it_uses_the_averaged_weights_after_training_and_from_a_checkpoint(tmp_path):
    cfg = kit.config(tmp_path, custom_hooks=[dict(type='EMAHook', momentum=0.2)])
    runner = kit.train(cfg)
    batch = next(iter(runner.val_dataloader))
    average = next(hook for hook in runner.hooks if hasattr(hook, 'ema_model')).ema_model
    expected = average.module.eval()(batch[0]).tolist()
    later = Runner(cfg=cfg, load_from=str(tmp_path / 'epoch_3.pth'))
    for each in (runner, later):
        assert [line['pred'] for line in lines_of(each.predict([batch]))] == expected


def test_a_mistake_is_named(tmp_path):
    runner = Runner(Net(torch.sum), tmp_path, device='cpu')
    with pytest.raises(ConfigError, match='predict_dataloader'):
        runner.predict()
    with pytest.raises(RunError, match="no row for each of the batch's 3 samples"):
        runner.predict(DataLoader(POINTS, 3))


def test_a_base_models_data_samples_are_written_as_their_fields(tmp_path):
    class Finder(BaseModel):
        def forward(self, points, mode):
            return [BaseDataElement(found=InstanceData(scores=row[:2])) for row in points]

    loader = dict(dataset=[{'points': x} for x in POINTS], batch_size=3)
    path = Runner(Finder(), tmp_path, device='cpu').predict(loader)
    assert [line['pred']['found']['scores'] for line in lines_of(path)] == POINTS[:, :2].tolist()


@pytest.mark.parametrize(
    'pack, row',
    [
        (lambda s: [s, s * 10], lambda s: [s, s * 10]),
        (lambda s: {'layers': (s, s + 1, s + 2)}, lambda s: {'layers': [s, s + 1, s + 2]}),
        (list, lambda s: s),
        (lambda s: s[:, :1].squeeze(), lambda s: s[0]),
        (lambda s: s.numpy(), lambda s: s),
    ],
)
@pytest.mark.parametrize('size', [4, 5, 6])
def test_no_length_that_matches_the_batchs_by_chance_mixes_samples(tmp_path, pack, row, size):
    runner = Runner(Net(pack), tmp_path, device='cpu', test_dataloader=DataLoader(POINTS, size))
    found = [line['pred'] for line in lines_of(runner.predict())]
    runner.model.pack = lambda scores: scores
    expected = tree_map(torch.Tensor.tolist, [row(each) for each in runner.model.eval()(POINTS)])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_what_cannot_be_told_apart_is_refused_or_warned_of(tmp_path):
    with pytest.raises(RunError, match='either could be the samples'):
        Runner(Net(lambda s: [s, s]), tmp_path, device='cpu').predict(DataLoader(POINTS, 2))
    runner = Runner(Net(lambda s: {'a': s, 'state': s.new_ones(4, len(s))}), tmp_path, device='cpu')
    runner.predict(DataLoader(POINTS, 4, shuffle=True))
    assert "['state'] has no row" in kit.log_of(runner)


@pytest.mark.parametrize(
    'options',
    [
        dict(batch_size=3, shuffle=True, drop_last=True),
        dict(batch_sampler=[[6, 2], [5, 0, 1], [4, 3]]),
    ],
)
def test_a_loader_that_was_made_for_training_is_read_whole_and_in_order(tmp_path, options):
    runner = Runner(nn.Identity(), tmp_path, device='cpu')
    lines = lines_of(runner.predict(DataLoader(torch.arange(7.0)[:, None], **options)))
    assert lines == [{'index': index, 'pred': [index]} for index in range(7)]


def test_a_prediction_that_fails_leaves_no_file_under_the_final_name(tmp_path):
    def batches():
        yield torch.ones(2, 1)
        raise kit.Crash

    runner = Runner(nn.Identity(), tmp_path, device='cpu')
    with pytest.raises(kit.Crash):
        runner.predict(batches(), tmp_path / 'scores.jsonl')
    assert [path.name for path in tmp_path.glob('scores*')] == ['scores.jsonl.partial']
    assert len(lines_of(runner.predict([torch.ones(3, 1)], tmp_path / 'scores.jsonl'))) == 3
