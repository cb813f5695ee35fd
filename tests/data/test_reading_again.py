"""A resume inside a loader that cannot be sought."""

import os
import signal
from collections import namedtuple

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from runner_pkg import ConfigError
from tests import kit
from tests.data import streams
from tests.data.streams import READ, TRAINED, halt_at, train

KINDS = [
    streams.Numbers,
    streams.KeepsItsPlace,
    streams.ForgetsItsBuffer,
    streams.GoesOn,
    streams.CarriesOver,
    streams.ShufflesAndCarriesOver,
]


@pytest.mark.parametrize('kind', KINDS)
@pytest.mark.parametrize('step', [1, 10, 16, 20, 27])
def test_it_goes_on_with_the_next_sample_and_ends_bit_equal(tmp_path, kind, step):
    straight, expected = train(tmp_path / 'a', kind()), list(TRAINED)
    if step % 10:
        train(tmp_path / 'b', kind(), halt_at(step))
    else:
        train(tmp_path / 'b', kind(), train_cfg=dict(max_epochs=step // 10))
    resumed = train(tmp_path / 'b', kind(), resume=True)
    assert expected[4 * step :] == TRAINED and kit.weights(resumed) == kit.weights(straight)
    assert 'WARNING' not in kit.log_of(resumed)


def test_a_state_dict_that_holds_the_whole_place_spares_the_reading(tmp_path, fake_clock):
    keys = dict(train_cfg=dict(max_iters=100))
    train(tmp_path, streams.KeepsItsPlace(400), halt_at(99), **keys)
    train(tmp_path, streams.KeepsItsPlace(400), resume=True, **keys)
    assert TRAINED == [396, 397, 398, 399] and len(READ) <= 7 * 4


def test_a_state_dict_can_be_taken_on_trust(tmp_path):
    train(tmp_path, streams.ForgetsItsBuffer(), halt_at(25))
    train(tmp_path, streams.ForgetsItsBuffer(), resume=True, resume_data='state_dict')
    assert len(READ) == len(TRAINED) < 20  # what was in the buffer is lost


def test_the_pass_can_start_anew(tmp_path):
    train(tmp_path, streams.Numbers(), halt_at(25))
    resumed = train(tmp_path, streams.Numbers(), resume=True, resume_data='new_pass')
    assert list(range(40)) == READ == TRAINED and 'starts the pass anew' in kit.log_of(resumed)


def test_a_mistake_in_resume_data_is_named(tmp_path):
    with pytest.raises(ConfigError, match="resume_data: there is no 'newpass'.*'new_pass'"):
        train(tmp_path, streams.Numbers(), resume_data='newpass')


def test_a_stream_that_never_repeats_goes_on_as_far_in_and_says_so_once(tmp_path):
    train(tmp_path, streams.Unseeded(), halt_at(26))
    resumed = train(tmp_path, streams.Unseeded(), resume=True)
    assert sorted(TRAINED) == list(range(24, 40)) and kit.log_of(resumed).count('WARNING') == 1
    assert 'do not repeat from the seed' in kit.log_of(resumed)


def test_a_long_reading_says_how_long_and_what_would_spare_it(tmp_path, fake_clock):
    keys = dict(train_cfg=dict(max_iters=51), watchdog=False)
    train(tmp_path, streams.Numbers(400, 0.5), halt_at(50), **keys)
    log = kit.log_of(train(tmp_path, streams.Numbers(400, 0.5), resume=True, **keys))
    assert 'batch 3 of 50, with about 0:01:34 to go' in log and "resume_data='new_pass'" in log
    assert 'batch 33 of 50' in log and 'Read 50 batches again in 100.0 s' in log


def test_the_watchdog_sees_each_batch_that_is_read_again_as_progress(tmp_path, fake_clock):
    idle_s = []

    class Watched(streams.Numbers):
        def order(self):
            for number in super().order():
                idle_s.append(runner.timeline.clock() - runner.timeline.since)
                yield number

    train(tmp_path, streams.Numbers(40, 1.0), halt_at(9))
    runner = streams.runner_for(tmp_path, Watched(40, 1.0), resume=True)
    runner.train()
    assert max(idle_s) < 4


def test_a_signal_stops_the_reading_and_loses_nothing(tmp_path, fake_clock):
    class Preempted(streams.Numbers):
        def order(self):
            os.kill(os.getpid(), signal.SIGTERM)
            return super().order()

    straight = train(tmp_path / 'a', streams.Numbers())
    train(tmp_path / 'b', streams.Numbers(), halt_at(9))
    with pytest.raises(SystemExit):
        train(tmp_path / 'b', Preempted(40, 1.0), resume=True)
    assert len(READ) == 4 and not TRAINED
    assert kit.weights(train(tmp_path / 'b', streams.Numbers(), resume=True)) == kit.weights(
        straight
    )


@pytest.mark.parametrize('workers', [None, 0, 1])
def test_a_second_call_of_train_goes_on_from_the_next_sample(tmp_path, workers):
    loader = DataLoader(streams.Numbers(), 4, num_workers=workers or 0)
    loader = (batch for batch in loader) if workers is None else loader
    train(tmp_path, loader, halt_at(3), train_cfg=dict(max_epochs=1)).train()
    assert list(range(40)) == TRAINED


def test_workers_that_repeat_each_other_are_refused_before_a_step(tmp_path):
    with pytest.raises(ConfigError, match=r'each of its 2 workers(?s:.*)get_worker_info'):
        train(tmp_path, DataLoader(streams.Numbers(), 4, num_workers=2))
    assert not TRAINED


def test_samples_of_a_stream_cannot_be_skipped_by_index(tmp_path):
    with pytest.raises(ConfigError, match='skip: samples needs'):
        train(tmp_path, streams.Numbers(), skip=dict(samples=[2]))


def test_a_subclass_that_only_sets_options_is_still_sought(tmp_path):
    class Counted(list):
        def __getitem__(self, index):
            READ.append(index)
            return super().__getitem__(index)

    class WithOptions(DataLoader):
        def __init__(self):
            super().__init__(Counted(torch.arange(40.0)), 4, shuffle=True)

    train(tmp_path, WithOptions(), halt_at(29))
    train(tmp_path, WithOptions(), resume=True)
    assert len(READ) == 4 + 4  # the last batch, and the first one to check the data


def test_a_stream_that_ends_before_its_place_is_named(tmp_path):
    train(tmp_path, streams.Numbers(), halt_at(7))
    assert 'now ends after 3 batches' in kit.log_of(
        train(tmp_path, streams.Numbers(12), resume=True)
    )


def test_another_batch_size_loses_no_sample(tmp_path):
    train(tmp_path, streams.Numbers(), halt_at(25))
    train(tmp_path, DataLoader(streams.Numbers(), 8), resume=True)
    assert list(range(16, 40)) == TRAINED


def test_another_order_of_the_sampler_is_named(tmp_path):
    train(tmp_path, DataLoader(torch.arange(40.0), 4, shuffle=True), halt_at(5))
    resumed = train(tmp_path, DataLoader(torch.arange(40.0), 4), resume=True)
    assert 'sampler gives another order' in kit.log_of(resumed)


@pytest.mark.slow
@pytest.mark.parametrize('stateful', [False, True])
@pytest.mark.parametrize('step', [3, 10, 14])
def test_persistent_workers_whose_stream_draws_as_it_starts(tmp_path, stateful, step):
    kind = DataLoader
    if stateful:
        kind = pytest.importorskip('torchdata.stateful_dataloader').StatefulDataLoader

    def loader():
        return kind(streams.ShufflesAtOnce(), 4, num_workers=1, persistent_workers=True)

    straight, expected = train(tmp_path / 'a', loader()), list(TRAINED)
    assert expected[:40] != expected[40:80] != expected[80:]
    train(tmp_path / 'b', loader(), halt_at(step))
    resumed = train(tmp_path / 'b', loader(), resume=True)
    assert expected[4 * step :] == TRAINED and kit.weights(resumed) == kit.weights(straight)
    assert 'bit-exact' not in kit.log_of(resumed)


@pytest.mark.parametrize('is_wrapped', [False, True])
def test_a_sampler_inside_another_or_in_a_wrapper_learns_the_epoch(tmp_path, is_wrapped):
    data = torch.arange(20.0)
    sampler, by_hand = DistributedSampler(data, 1, 0), []
    for epoch in (2, 1, 0):
        sampler.set_epoch(epoch)
        by_hand[:0] = sampler
    loader = DataLoader(data, None, sampler=BatchSampler(sampler, 4, drop_last=False))
    train(tmp_path, streams.Wrapper(loader) if is_wrapped else loader)
    assert by_hand == TRAINED


def test_a_list_of_named_tuples_is_a_loader(tmp_path):
    batch = namedtuple('Batch', 'numbers')
    train(tmp_path, [batch(torch.arange(4.0)), batch(torch.arange(4.0, 6))])
    assert list(range(6)) * 3 == TRAINED


class Unmeasured:
    def __iter__(self):
        return iter([[0, 1, 2], [3]])

    def __len__(self):
        raise ValueError('undefined')  # as torch_geometric's DynamicBatchSampler does


def test_a_sampler_that_refuses_to_tell_its_length_has_none(tmp_path):
    train(tmp_path, DataLoader(torch.arange(4.0), batch_sampler=Unmeasured()))
    assert TRAINED == [0, 1, 2, 3] * 3


class ReadsAhead(torch.utils.data.DataLoader):
    """As MONAI's ThreadDataLoader, it waits for its thread when a pass is given up."""

    had_workers_at_its_end = None

    def __iter__(self):
        batches = super().__iter__()
        try:
            yield from batches
        finally:
            ReadsAhead.had_workers_at_its_end = all(w.is_alive() for w in batches._workers)


def test_a_loaders_own_iterator_is_closed_while_its_workers_live(tmp_path):
    loader = ReadsAhead(kit.Points(400), 4, num_workers=1)
    stop = kit.At('after_train_iter', 2, lambda runner: runner.halt('enough'))
    kit.train(kit.config(tmp_path, train_dataloader=loader), stop)
    assert ReadsAhead.had_workers_at_its_end
