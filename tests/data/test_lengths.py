"""An epoch ends when its loader does, whatever length it has said."""

import copy

import pytest
import torch
from mmengine.model import BaseModel
from torch import nn
from torch.utils.data import DataLoader

from runner_pkg import ConfigError, Runner
from tests import kit
from tests.data import streams

POINTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


class Epochs:
    """Of so many batches each. `says` is what `len` gives."""

    def __init__(self, counts):
        self.counts, self.epoch = counts, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([batch] for batch in POINTS.split(4)[: self.counts[self.epoch]])


def saying(length):
    return type('WithLength', (Epochs,), {'__len__': lambda self: length})


class Plain(nn.Linear):
    def forward(self, points):
        return (super().forward(points) - 1).square().mean()


class Engine(BaseModel):
    def __init__(self, *sizes):
        super().__init__()
        self.plain = Plain(*sizes)

    def forward(self, points, mode):
        return {'loss': self.plain(points)}


@pytest.mark.parametrize('model_kind', [Plain, Engine])
@pytest.mark.parametrize('kind', [Epochs, saying(2), saying(9)])
def test_the_last_gradients_are_applied_and_saved(tmp_path, kind, model_kind):
    model = model_kind(4, 1)
    twin = copy.deepcopy(getattr(model, 'plain', model))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for points in torch.cat([POINTS[:20], POINTS[:12]]).split(12):
        optimizer.zero_grad()
        twin(points).backward()
        optimizer.step()
    runner = Runner(
        model,
        tmp_path,
        train_dataloader=kind([5, 3]),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=3),
        train_cfg=dict(max_epochs=2),
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=4)),
        custom_hooks=[dict(type='ProgressBarHook'), dict(type='PrintReportHook')],
    )
    runner.train()
    saved = torch.load((tmp_path / 'last_checkpoint').read_text())['state_dict']
    torch.testing.assert_close(list(saved.values()), list(twin.state_dict().values()))
    assert runner.iter == runner.max_iters == 8 and 'WARNING' not in kit.log_of(runner)


def test_a_dataset_that_grows_is_read_whole(tmp_path):
    data = list(torch.arange(8.0))
    grow = kit.At('after_train_epoch', None, lambda _: data.extend(torch.arange(8.0)))
    loader = dict(dataset=data, batch_size=4, num_workers=1, persistent_workers=True)
    runner = streams.runner_for(tmp_path, loader, grow)
    data = runner.train_dataloader.dataset
    runner.train()
    assert runner.iter == 2 + 4 + 6 and 'Epoch 3/3 [6/6]' in kit.log_of(runner)


@pytest.mark.parametrize(
    ('scheduler', 'line'),
    [
        (dict(type='CosineAnnealingLR', by_epoch=False), 'end=<steps>'),
        (dict(type='CosineAnnealingLR', convert_to_iter_based=True), 'by_epoch=False and end='),
    ],
)
def test_a_schedule_over_an_unknown_number_of_steps_is_refused(tmp_path, scheduler, line):
    with pytest.raises(ConfigError, match=f'has no length.*{line}'):
        streams.train(tmp_path, streams.Numbers(), param_scheduler=scheduler)


def test_a_schedule_over_epochs_needs_no_length(tmp_path):
    runner = streams.train(
        tmp_path, streams.Numbers(), param_scheduler=dict(type='CosineAnnealingLR')
    )
    rates = [record['lr'] for record in kit.records(tmp_path, 'epoch')]
    assert rates == pytest.approx([0.1, 0.075, 0.025]) and 'for 3 epochs' in kit.log_of(runner)


@pytest.mark.parametrize('once', [iter, lambda loader: (batch for batch in loader)])
def test_a_loader_that_gives_its_batches_once_cannot_run_two_epochs(tmp_path, once):
    with pytest.raises(ConfigError, match='gives its batches only once'):
        streams.train(tmp_path, once(list(DataLoader(streams.Numbers(), 4))))


def test_the_speed_counts_real_samples(tmp_path):
    batches = [list(range(10)), list(range(10, 31)), [31]]
    loader = DataLoader(torch.arange(32.0), batch_sampler=batches)
    runner = streams.train(tmp_path, loader, default_hooks=dict(logger=dict(interval=2)))
    first, epoch = runner.history[:2]
    assert first['samples_per_s'] * first['time'] == pytest.approx(31 / 2)
    assert epoch['samples_per_s'] * epoch['time'] == pytest.approx(32 / 3)
