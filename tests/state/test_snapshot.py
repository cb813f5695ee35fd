"""Plain data that changes comes back: in the same process, and through a file into new objects."""

import array
import dataclasses
import enum
import io
import logging
import os
import threading
import time
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner_pkg.snapshot.records import no_changes
from runner_pkg.snapshot.snapshot import snapshot_of
from runner_pkg.snapshot.tracker import Tracker
from runner_pkg.snapshot.walk import Mode, Scope
from runner_pkg.state.plain import Flattener, revive

Pair = namedtuple('Pair', 'left right')
Phase = enum.Enum('Phase', 'WARM MAIN')


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = None


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def double(self, number):
        return 2 * number


def outline(value, seen=None):
    """Equal for equal content that is shared in the same way."""
    seen = {} if seen is None else seen
    if isinstance(value, int | float | str | bytes | np.generic | enum.Enum | Path | None):
        return type(value), repr(value) if type(value) is not int else hex(value)
    if id(value) in seen and not isinstance(value, tuple):
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor | np.ndarray | array.array):
        return type(value), str(getattr(value, 'dtype', '')), repr(value.tolist())
    if isinstance(value, dict):
        inner = [(outline(k, seen), outline(v, seen)) for k, v in value.items()]
    elif isinstance(value, set):
        inner = sorted(value)
    elif isinstance(value, list | tuple | deque):
        inner = [outline(item, seen) for item in value]
    else:
        names = sorted(getattr(value, '__dict__', None) or getattr(value, '__slots__', ()))
        inner = [(name, outline(getattr(value, name), seen)) for name in names]
    return type(value), getattr(value, 'maxlen', None), getattr(value, 'default_factory', 0), inner


def tracker_of(root, mode=Mode.ALL):
    tracker = Tracker(Scope(lambda: {'root': root}, mode=mode))
    tracker.note_as_built()
    return tracker


def file_of(tracker):
    flatten, file = Flattener(), io.BytesIO()
    torch.save(flatten(tracker.changes()), file)
    assert not flatten.dropped
    return file.getvalue()


def resumed(build, train, mode=Mode.ALL):
    """The trained object, a new one that is restored from its file, and that restoration."""
    trained, fresh = build(), build()
    tracker = tracker_of(trained, mode)
    train(trained)
    changes = revive(torch.load(io.BytesIO(file_of(tracker)), weights_only=True))
    return trained, fresh, tracker_of(fresh, mode).restore(changes)


# A recipe is plain data, from which `built` makes as many equal objects as are needed.
NUMBERS = st.lists(st.integers(-3, 3), min_size=1, max_size=3)
ATOMS = st.sampled_from([None, True, 0, 7, 1 << 3000, 0.5, float('nan'), '', 'é', b'b', Phase.MAIN])
LEAVES = {
    'atom': lambda value: value,
    'tensor': torch.tensor,
    'half': lambda numbers: torch.tensor(numbers, dtype=torch.bfloat16),
    'array': lambda numbers: np.array(numbers, np.float32),
    'typed': partial(array.array, 'i'),
    'scalar': lambda numbers: np.int16(numbers[0]),
    'set': set,
    'counter': Counter,
}
HOLDERS = {
    'list': list,
    'tuple': tuple,
    'deque': lambda items: deque(items, maxlen=3),
    'dict': lambda items: dict(enumerate(items)),
    'ordered': lambda items: OrderedDict(enumerate(items)),
    'default': lambda items: defaultdict(list, enumerate(items)),
    'box': lambda items: Box(**{f'a{n}': item for n, item in enumerate(items)}),
    'namespace': lambda items: SimpleNamespace(items=items),
    'slots': lambda items: Slotted(items[0] if items else None),
    'pair': lambda items: Pair(items, None),
}
RECIPES = st.recursive(
    st.tuples(st.just('atom'), ATOMS) | st.tuples(st.sampled_from([*LEAVES][1:]), NUMBERS),
    lambda inner: st.tuples(st.sampled_from([*HOLDERS]), st.lists(inner, max_size=3)),
    max_leaves=6,
)
EDITS = st.lists(
    st.tuples(
        st.sampled_from(['put', 'share', 'drop', 'turn']), *[st.integers(0, 30)] * 2, RECIPES
    ),
    max_size=5,
)


def built(recipe):
    kind, content = recipe
    return LEAVES[kind](content) if kind in LEAVES else HOLDERS[kind](list(map(built, content)))


def mutable_parts(root):
    seen = {}
    outline(root, seen)
    return [value for _, value in seen.values() if not isinstance(value, tuple)]


def apply(edits, root):
    for action, first, second, recipe in edits:
        parts = mutable_parts(root)
        target = parts[first % len(parts)]
        value = parts[second % len(parts)] if action == 'share' else built(recipe)
        table = vars(target) if isinstance(target, Box | SimpleNamespace) else target
        if isinstance(target, torch.Tensor | np.ndarray):
            (target.data if isinstance(target, torch.Tensor) else target)[-1] += 1
        elif isinstance(target, set | array.array):
            (target.add if isinstance(target, set) else target.append)(second)
        elif isinstance(target, Slotted):
            target.value = value
        elif action in ('drop', 'turn') and table:
            key = next(iter(table)) if isinstance(table, dict) else 0
            taken = table[key]
            del table[key]
            if action == 'turn' and isinstance(table, dict):
                table[key] = taken
        elif isinstance(table, dict):
            table[f'a{second % 4}'] = value
        else:
            table.append(value)


@settings(max_examples=120)
@given(recipes=st.lists(RECIPES, max_size=3), early=EDITS, late=EDITS)
def test_any_changes_to_any_plain_data_come_back(recipes, early, late):
    trained, fresh, restoration = resumed(partial(built, ('box', recipes)), partial(apply, early))
    expected = outline(trained)
    assert outline(fresh) == expected and not restoration.still_missing(())
    snapshot, parts = snapshot_of(trained), mutable_parts(trained)
    apply(late, trained)
    snapshot.restore()
    assert outline(trained) == expected
    assert list(map(id, mutable_parts(trained))) == list(map(id, parts))


def test_one_number_in_a_large_tensor_is_seen_and_written_in_place():
    outside = []

    def build():
        outside.append(torch.zeros(1 << 21))
        return Box(bank=outside[-1])

    _, fresh, _ = resumed(build, lambda box: box.bank.data[123_457].add_(1))
    assert fresh.bank is outside[1] and fresh.bank.nonzero().tolist() == [[123_457]]


def test_a_tensor_that_was_only_replaced_is_not_written_to():
    constants = []

    def build():
        constants.append(torch.ones(2))
        return Box(mean=constants[-1])

    _, fresh, _ = resumed(build, lambda box: setattr(box, 'mean', box.mean * 2))
    assert fresh.mean.tolist() == [2, 2] and constants[1].tolist() == [1, 1]


def test_what_has_not_changed_is_neither_saved_nor_written_to():
    box = Box(table=torch.rand(10_000), count=0)
    tracker, snapshot, version = tracker_of(box), snapshot_of(box), box.table._version
    box.count += 1
    assert len(file_of(tracker)) < 4000
    snapshot.restore()
    assert (box.count, box.table._version) == (0, version)


def test_views_of_one_tensor_stay_views():
    def train(box):
        box.flat = torch.arange(6.0)
        box.halves = box.flat.chunk(2)

    _, fresh, _ = resumed(Box, train)
    fresh.flat += 1
    assert fresh.halves[1].tolist() == [4, 5, 6]


def test_a_network_and_an_optimizer_that_training_made_go_on_alike():
    def step(box):
        box.optimizer.zero_grad()
        box.net(torch.ones(3, 2))[0].sum().backward()
        box.optimizer.step()
        box.scheduler.step()

    def train(box):
        box.net = nn.Sequential(nn.BatchNorm1d(2), nn.LSTM(2, 2))
        box.optimizer = torch.optim.Adam(box.net.parameters(), 0.1)
        box.scheduler = torch.optim.lr_scheduler.ExponentialLR(box.optimizer, 0.5)
        step(box)

    trained, fresh, restoration = resumed(Box, train)
    step(trained), step(fresh)
    assert outline(fresh.net.state_dict()) == outline(trained.net.state_dict())
    assert not restoration.still_missing(())


def test_only_harmless_functions_come_from_a_file():
    def train(box):
        box.act, box.own, box.method = nn.functional.gelu, outline, box.double
        box.command, box.loader = os.system, torch.load

    _, fresh, restoration = resumed(Box, train)
    assert (fresh.act, fresh.own, fresh.method(2)) == (nn.functional.gelu, outline, 4)
    assert restoration.still_missing(()) == ['root.command', 'root.loader']


@pytest.mark.parametrize(
    'make',
    [
        lambda: torch.empty(3, device='meta'),
        lambda: weakref.proxy(nn.ReLU()),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(1).expand(3),
        lambda: torch.ones(2, requires_grad=True) * 2,
        lambda: np.array([('a', 1)], [('name', 'U2'), ('size', 'i4')]),
        lambda: np.array([None, [1]], object),
        lambda: np.broadcast_to(1.0, 3),
        lambda: np.empty((0, 2)),
        lambda: bytearray(b'ab'),
        lambda: logging.getLogger('odd'),
        threading.Lock,
        Path,
    ],
)
def test_an_odd_attribute_ends_nothing_whether_it_was_built_or_is_new(make):
    trained, fresh, _ = resumed(
        lambda: Box(old=make(), n=0), lambda b: vars(b).update(new=make(), n=1)
    )
    snapshot_of(trained).restore()
    assert fresh.n == 1


def test_secrets_are_left_out_and_a_clock_is_read_anew():
    def train(box):
        box.token, box.headers['Authorization'] = 'made-up-1', 'Bearer made-up-2'
        box.began = round(time.time() - 1, 2) + 0.005  # a reading may have few digits

    trained = Box(token='', headers={})
    tracker = tracker_of(trained)
    train(trained)
    assert b'made-up' not in file_of(tracker)
    trained, fresh, restoration = resumed(lambda: Box(token='', headers={}), train)
    assert fresh.began > trained.began and not restoration.still_missing(())


def test_a_flag_stays_as_built_only_with_the_file_that_it_stands_for(tmp_path):
    trained, fresh = (
        Box(is_open=False, done=False, calls=0),
        Box(is_open=False, done=False, calls=0),
    )
    tracker = tracker_of(trained)
    with open(tmp_path / 'log', 'w') as trained.file:
        trained.is_open, trained.calls = True, 1
        tracker.look()
        trained.done, trained.calls = True, 2
        restoration = tracker_of(fresh).restore(tracker.changes())
    assert vars(fresh) == dict(is_open=False, done=True, calls=2)
    assert not restoration.still_missing(())


def test_an_iterator_is_named():
    _, _, restoration = resumed(lambda: Box(more=iter([1, 2])), lambda box: next(box.more))
    assert restoration.still_missing(()) == ['root.more']


def test_of_a_dataset_only_counters_generators_and_orders_are_saved():
    def build():
        files = [f'Madeup {number}' for number in range(5)]
        return Box(reads=0, cache={}, last='', files=files, order=np.arange(5), noise=None)

    def train(box):
        box.reads, box.noise = 3, np.random.default_rng(1)
        box.files.reverse()
        box.order[:] = [2, 0, 1, 4, 3]
        box.cache['Madeup key'] = torch.full((9,), 1234.5)

    trained = build()
    tracker = tracker_of(trained, Mode.COUNTERS)
    train(trained)
    trained.last = 'Madeup text'
    assert b'Madeup' not in file_of(tracker) and np.float32(1234.5).tobytes() not in file_of(
        tracker
    )
    trained, fresh, _ = resumed(build, train, Mode.COUNTERS)
    assert (fresh.reads, fresh.files, fresh.cache) == (3, trained.files, {})
    assert (
        fresh.order.tolist() == [2, 0, 1, 4, 3] and fresh.noise.random() == trained.noise.random()
    )


def test_the_number_of_a_cached_shard_is_not_restored_without_the_shard():
    trained, fresh = (Box(shard=0, rows=np.zeros(3), reads=0) for _ in 'ab')
    tracker = tracker_of(trained, Mode.COUNTERS)
    for reads, shard in enumerate((0, 1, 1), 1):
        if shard != trained.shard:
            trained.shard, trained.rows = shard, np.ones(3)
        trained.reads = reads
        tracker.look()
    tracker_of(fresh, Mode.COUNTERS).restore(tracker.changes())
    assert (fresh.shard, fresh.reads) == (0, 3)


def test_a_generator_is_found_among_many_samples_which_are_not_kept_in_view():
    rows = [[SimpleNamespace(time=n) for n in range(50)] for _ in range(100)]
    parts = [[Box(noise=torch.Generator())] if n == 70 else [n] for n in range(100)]
    tracker = tracker_of(Box(rows=rows, parts=parts), Mode.COUNTERS)
    assert list(tracker.changes()['generators']) == ['root.parts[70][0].noise']
    assert len(tracker.built) < 110


def vocabulary():
    return Box(words={f'w{number}': Box(uses=0) for number in range(2000)}, last=None)


@pytest.mark.parametrize(
    'train',
    [
        lambda box: None,
        lambda box: setattr(box.words['w1234'], 'uses', 1),
        lambda box: box.words.pop('w7'),
        lambda box: setattr(box, 'last', box.words['w9']),
    ],
)
def test_many_small_objects_are_gone_through_only_if_one_has_changed(train):
    trained, fresh, _ = resumed(vocabulary, train)
    assert outline(fresh) == outline(trained)
    tracker = tracker_of(box := vocabulary())
    assert len(tracker.built) == 2
    train(box)
    tracker.restore(no_changes(), undo_others=True)
    assert outline(box) == outline(vocabulary())
