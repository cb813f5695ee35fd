import weakref

import pytest
import torch
from torch import nn

from runner_pkg import ConfigError
from runner_pkg.data.rows import Cutter
from runner_pkg.distributed.memory import free_what_it_holds
from tests import kit
from tests.recovery.faulty import failure_in


class Tokens(torch.utils.data.Dataset):
    """Samples with different numbers of labels that count, some with none."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        labels = torch.randint(3, (5,), generator=generator)
        labels[index % 6 :] = -100
        return torch.randn(4, 5, generator=generator), labels


class Cramped(nn.Sequential):
    """It runs out in backward with over `room` samples, once the last layer has its gradient."""

    def __init__(self, room=100):
        super().__init__(nn.Conv1d(4, 8, 1), nn.Tanh(), nn.Conv1d(8, 3, 1))
        self.room = room

    def forward(self, tokens):
        hidden = self[1](self[0](tokens))
        if len(tokens) > self.room:
            hidden.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return self[2](hidden)


def config(work_dir, room=100, counts=1, reduction='mean', **keys):
    optimizer = dict(type='SGD', lr=0.05, momentum=0.9)
    return kit.config(
        work_dir,
        model=dict(type=Cramped, room=room),
        loss=dict(type='CrossEntropyLoss', reduction=reduction),
        train_dataloader=dict(dataset=Tokens(), batch_size=7),
        optim_wrapper=dict(
            optimizer=optimizer, accumulative_counts=counts, clip_grad=dict(max_norm=9)
        ),
        val_dataloader=None,
        val_evaluator=None,
        **keys,
    )


@pytest.mark.parametrize('counts, reduction', [(1, 'mean'), (2, 'mean'), (2, 'sum')])
@pytest.mark.parametrize('size, room', [(1, 100), (3, 100), ('auto', 2)])
def test_the_update_and_the_logged_loss_are_the_whole_batchs(
    tmp_path, size, room, counts, reduction
):
    whole = kit.train(config(tmp_path / 'a', counts=counts, reduction=reduction))
    split = kit.train(config(tmp_path / 'b', room, counts, reduction, micro_batch_size=size))
    torch.testing.assert_close(
        split.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=0
    )
    logged = [[each['loss'] for each in kit.records(tmp_path / name)] for name in 'ab']
    assert logged[1] == pytest.approx(logged[0], rel=1e-5)
    assert ('ran out of memory' in kit.log_of(split)) == (size == 'auto')
    assert ('split the batches of 12 steps' in kit.log_of(split)) == (size == 'auto')


def test_what_did_not_fit_is_not_tried_again_after_a_resume(tmp_path):
    whole = kit.train(config(tmp_path / 'a', 2, micro_batch_size='auto'))
    with pytest.raises(kit.Crash):
        kit.train(config(tmp_path / 'b', 2, micro_batch_size='auto'), kit.crash_at(7))
    resumed = kit.train(config(tmp_path / 'b', 2, micro_batch_size='auto', resume=True))
    assert kit.weights(resumed) == kit.weights(whole) and 'ran out' not in kit.log_of(resumed)


@pytest.mark.slow
@pytest.mark.parametrize('room, advice', [(3, 'micro_batch_size=2'), (0, 'Not even one')])
def test_running_out_names_the_phase_the_batch_and_what_fits(tmp_path, room, advice):
    with pytest.raises(RuntimeError, match='allocate'):
        kit.train(config(tmp_path, room))
    found = failure_in(tmp_path)
    text = ' '.join([found['summary'], *found['details']])
    assert found['cause'] == 'out_of_memory' and 'in backward at step 1' in text
    assert 'float32 (7, 4, 5)' in text and 'weights' in text and advice in text


def test_batch_norm_is_warned_of(tmp_path):
    assert 'BatchNorm (1)' in kit.log_of(kit.train(kit.config(tmp_path, micro_batch_size=2)))


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="micro_batch_size: the model's train_step"):
        kit.train(kit.base_model_config(tmp_path, micro_batch_size=2))
    cfg = config(tmp_path, micro_batch_size=2)
    cfg['train_dataloader']['collate_fn'] = lambda samples: (torch.zeros(9, 7), torch.zeros(7))
    with pytest.raises(ConfigError, match=r'batch\[0\] has the shape \(9, 7\)'):
        kit.train(cfg)


def test_a_batch_of_as_many_samples_as_fields_is_cut_by_its_samples():
    points, boxes = torch.arange(4).view(2, 2), [torch.zeros(3, 4), torch.ones(1, 4)]
    part = Cutter().take([points, {'boxes': boxes, 'name': ['a', 'b']}], slice(1, 2), 2)
    assert part[0].tolist() == [[2, 3]] and part[1] == {'boxes': boxes[1:], 'name': ['b']}


def test_a_failed_backward_keeps_no_activation_alive():
    def fail():
        hidden = torch.ones(3, requires_grad=True) * 2
        waiting, failing = hidden.tanh(), hidden.sigmoid()
        failing.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        storages.append(weakref.ref(waiting.untyped_storage()))
        (waiting * failing).sum().backward()

    storages = []
    with pytest.raises(RuntimeError) as caught:
        fail()
    free_what_it_holds(caught.value)
    assert storages[0]() is None


@pytest.mark.parametrize('stacks_labels', [False, True])
def test_three_images_in_colour_are_not_cut_by_their_channels(stacks_labels):
    def collate(samples):
        images, labels = map(list, zip(*samples, strict=True))
        return images, torch.tensor(labels) if stacks_labels else labels

    images = [(torch.full((3, 5, 5), float(number)), number) for number in range(3)]
    loader = torch.utils.data.DataLoader(images, batch_size=3, collate_fn=collate)
    (image,), (label,) = Cutter(loader).take(next(iter(loader)), slice(2, 3), 3)
    assert torch.equal(image, images[2][0]) and label == 2


class OwnLoss(nn.Conv1d):
    def __init__(self, **options):
        super().__init__(4, 3, 1)
        self.loss = nn.CrossEntropyLoss(**options)

    def forward(self, tokens, targets):
        return self.loss(super().forward(tokens), targets.clamp(min=0))


@pytest.mark.parametrize('counts', [1, 2])
def test_a_loss_that_the_model_sums_is_seen_to_be_a_sum(tmp_path, counts):
    keys = dict(model=dict(type=OwnLoss, reduction='sum'), loss=None)
    whole = kit.train(config(tmp_path / 'a', counts=counts), **keys)
    split = kit.train(config(tmp_path / 'b', counts=counts), **keys, micro_batch_size=2)
    torch.testing.assert_close(
        split.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=0
    )
    assert 'WARNING' not in kit.log_of(split)


def test_a_loss_that_pieces_cannot_make_up_is_refused(tmp_path):
    class Spread(OwnLoss):
        def forward(self, tokens, targets):
            return nn.Conv1d.forward(self, tokens).std()

    model = dict(type=Spread)
    for size in (2, 'auto'):
        with pytest.raises(ConfigError, match='no plain mean or sum'):
            kit.train(
                config(tmp_path), kit.crash_at(1), model=model, loss=None, micro_batch_size=size
            )


def test_onednn_stays_on_when_something_else_has_run_out(tmp_path):
    assert 'ran out' in kit.log_of(kit.train(config(tmp_path, 2, micro_batch_size='auto')))
    assert torch.backends.mkldnn.enabled
