import gzip
import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner_pkg.analysis.traces import scanner, source
from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.analysis.traces.render import render
from runner_pkg.analysis.traces.summary import summarize
from runner_pkg.errors import InputError

NAMES = [f'op{n}' for n in range(30)]
fuzz = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def document(names=NAMES, args=None, **options):
    events = [
        dict(ph='X', cat='cpu_op', name=name, pid=1, tid=1, ts=10 * n, dur=5, args=args or {})
        for n, name in enumerate(names)
    ]
    return json.dumps({'traceEvents': events, 'distributedInfo': {'rank': 3}}, **options).encode()


def names_of(trace):
    return [trace.names[n] for n in trace.name]


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / 'trace.json'
        path.write_bytes(data)
        return read_trace(path)

    return read


@pytest.fixture(params=[61, 1 << 17], ids=['many blocks', 'one block'])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(source, 'BLOCK_BYTES', request.param)


SAVED_AS = {
    'bom': lambda data: b'\xef\xbb\xbf' + data,
    'crlf': lambda data: data.replace(b'\n', b'\r\n'),
    'utf-16': lambda data: data.decode().encode('utf-16'),
    'utf-16-be': lambda data: data.decode().encode('utf-16-be'),
    'gzip': gzip.compress,
    'gzip members': lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]) + bytes(9),
    'gzip of utf-16': lambda data: gzip.compress(data.decode().encode('utf-16')),
    'sorted keys': lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
    'quote in path': lambda data: data[:-1] + b', "traceName": "a"b"}',
}


@pytest.mark.parametrize('form', SAVED_AS)
def test_the_way_a_file_is_saved_changes_nothing(read, any_block_size, form):
    trace = read(SAVED_AS[form](document(indent=1)))
    assert (names_of(trace), trace.rank, trace.notes) == (NAMES, 3, ())


def test_text_that_looks_like_the_gap_between_events_is_kept(read, any_block_size):
    names = ['a}, {"ph": b', '}]', '},{'] * 5
    trace = read(document(names, args={'inputs': [{'name': 'x'}, {'name': 'y'}]}))
    assert (names_of(trace), trace.notes) == (names, ())


def test_every_cut_gives_the_events_before_it(read, any_block_size):
    data = document(NAMES[:4])
    for cut in range(data.index(b'}}') + 2, data.index(b']')):
        trace = read(data[:cut])
        assert names_of(trace) == NAMES[: data[:cut].count(b'}}')]
        assert 'cut short' in trace.notes[0]


def test_a_cut_gzip_file_gives_its_first_events(read):
    names = [f'op{n}' for n in range(3000)]
    packed = gzip.compress(document(names))
    trace = read(packed[: len(packed) // 2])
    assert len(trace.name) > 1000 and names_of(trace) == names[: len(trace.name)]
    assert 'cut short' in trace.notes[0]


@pytest.mark.parametrize('position', [0, 7, 29])
@pytest.mark.parametrize(
    ('written', 'meant'),
    [(b'say "hi"', 'say "hi"'), (b'5"', '5"'), (b'a\xffb', 'a\ufffdb'), (b'C:\\x', 'C:\\x')],
)
def test_broken_names_are_repaired(read, any_block_size, position, written, meant):
    trace = read(document().replace(b'"op%d"' % position, b'"%b"' % written))
    assert names_of(trace) == [*NAMES[:position], meant, *NAMES[position + 1 :]]
    assert (trace.rank, trace.notes) == (3, ('Broken events: 1 repaired, 0 dropped.',))


@pytest.mark.parametrize('position', [7, 29])
@pytest.mark.parametrize('time', [b'NaN', b'1e99', b'null', b'"soon"', b'[1]', b'@'])
def test_an_event_with_no_usable_time_is_dropped(read, any_block_size, position, time):
    trace = read(document().replace(b'"ts": %d,' % (10 * position), b'"ts": %b,' % time))
    assert names_of(trace) == NAMES[:position] + NAMES[position + 1 :]
    assert trace.notes == ('Broken events: 0 repaired, 1 dropped.',)


@pytest.mark.parametrize(
    'data', [b'', b'a,b\n1,2', b'{"a": 1}', b'[1, 2]', b'[]', b'\x1f\x8bxxxx', b'PK\x03\x04']
)
def test_a_file_that_is_no_trace_gets_one_line(read, data):
    with pytest.raises(InputError, match=r'\A.*trace\.json: not a profiler trace: .*\Z'):
        read(data)


@pytest.mark.parametrize('start', [b'', b'{"traceEvents": [{"args": ', b'[{"a": NaN, "args": '])
def test_deep_nesting_is_refused(read, start):
    with pytest.raises(InputError, match='nested deeper than the limit of 1024'):
        read(start + b'[' * 200_000)


def test_sizes_over_the_limits_are_refused(read, monkeypatch):
    monkeypatch.setattr(scanner, 'MAX_EVENT_BYTES', 1 << 18)
    with pytest.raises(InputError, match='an event over the size limit of 256.00 KB'):
        read(document(['x' * (1 << 20)]))
    monkeypatch.setattr(source, 'RATIO_APPLIES_FROM_BYTES', 1000)
    with pytest.raises(InputError, match='over 200 times its size'):
        read(gzip.compress(b' ' * (1 << 20)))
    monkeypatch.setattr(source, 'MAX_UNPACKED_BYTES', 1024)
    for data in (document(), gzip.compress(document())):
        with pytest.raises(InputError, match='size limit of 1.00 KB unpacked'):
            read(data)


def test_a_file_of_unreadable_events_is_refused(read, monkeypatch):
    monkeypatch.setattr(scanner, 'MAX_UNPARSABLE_EVENTS', 5)
    with pytest.raises(InputError, match='limit of 5 unreadable events'):
        read(document().replace(b'"dur": 5', b'"dur": @'))


def check_result_or_one_line(path):
    try:
        analysis = analyze(path)
        text = render(analysis) + summarize(path, group_by_input_shape=True)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert text.replace('\n', '').isprintable()
        assert json.loads(json.dumps(analysis.to_json(), allow_nan=False))['format'] == 1


@fuzz
@given(seed=st.integers(0, 2**32))
def test_damaged_bytes_give_a_result_or_one_line(tmp_path, any_block_size, seed):
    choose = random.Random(seed)
    data = bytearray(choose.choice([bytes, bytes, gzip.compress])(document(NAMES[:8])))
    for _ in range(choose.randint(1, 6)):
        at = choose.randrange(len(data))
        noise = choose.choices(b'{}[]",:\\ 0-e\x00\x1b\xff', k=choose.randint(0, 4))
        data[at : at + choose.randint(0, 9)] = noise
    (tmp_path / 'trace.json').write_bytes(data)
    check_result_or_one_line(tmp_path / 'trace.json')


ODD_VALUES = [None, True, -1, 2**70, 1e300, float('nan'), '', '1e999999999', '\x1b\ud800', [[]], {}]
USUAL_VALUES = {
    'ph': ['X', 'X', 'i', 'M'],
    'cat': ['cpu_op', 'kernel', 'user_annotation'],
    'name': ['ProfilerStep#1', 'data_wait', 'hook: \x1b.b', 'nccl', '[memory]', 'process_name'],
    'pid': [0, 1],
    'tid': [0, '0'],
    'ts': [0, 2.5, '7.25'],
    'dur': [0, 3, 50],
}


@fuzz
@given(seed=st.integers(0, 2**32))
def test_odd_values_give_a_result_or_one_line(tmp_path, seed):
    choose = random.Random(seed)

    def value(usual):
        return choose.choice(usual if choose.random() < 0.85 else ODD_VALUES)

    def event():
        keys = ('Bytes', 'Device Type', 'External id', 'Input Dims', 'name')
        fields = {**USUAL_VALUES, 'args': [{key: value([0, 1]) for key in keys}]}
        return {key: value(usual) for key, usual in fields.items() if choose.random() < 0.97}

    events = [value([event()]) for _ in range(choose.randint(1, 12))]
    trace = {'distributedInfo': value([{'rank': value([0])}]), 'traceEvents': events}
    (tmp_path / 'trace.json').write_text(json.dumps(trace))
    check_result_or_one_line(tmp_path / 'trace.json')
