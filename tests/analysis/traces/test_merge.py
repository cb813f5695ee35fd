import gzip
import json

import pytest

from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.cli import main
from tests.traces import span, write

BASE_NS = 1_700_000_000 * 10**9


def write_rank(folder, rank, *, skew_us=0, base_us=0, collective='gloo:all_reduce'):
    """Rank 1 arrives 300 µs late, and both ranks leave the collective within 2 µs."""
    events = [dict(ph='M', name='process_name', pid=1, tid=0, args={'name': 'python'})]
    for step in range(3):
        at_us = 1000 * step + skew_us - base_us
        events += [
            span(f'ProfilerStep#{step}', at_us, 900),
            span(collective, at_us + 500 + 300 * rank, 350 - 298 * rank, tid=2),
            dict(ph='s', name='fwdbwd', cat='fwdbwd', id=step, pid=1, tid=1, ts=at_us + 1),
        ]
    header = dict(distributedInfo={'rank': rank}, baseTimeNanoseconds=BASE_NS + 1000 * base_us)
    write(folder / f'rank{rank}.json', events, **header)


def merge(folder, name='all.json.gz'):
    assert main(['analyze', str(folder), '--merge', str(folder / name)]) == 0
    events = json.loads(gzip.decompress((folder / name).read_bytes()))['traceEvents']
    ranks = {e['pid']: e['args']['name'] for e in events if e['name'] == 'process_name'}
    return events, {ranks[e['pid']]: e['ts'] for e in events if e['name'] == 'ProfilerStep#1'}


@pytest.mark.parametrize(
    ('clock', 'lag_us'),
    [({}, 0), ({'base_us': 10**9}, 0), ({'skew_us': 100}, -2), ({'skew_us': -(10**8)}, -2)],
)
def test_ranks_end_up_on_one_clock(tmp_path, clock, lag_us):
    write_rank(tmp_path, 0)
    write_rank(tmp_path, 1, **clock)
    events, starts = merge(tmp_path)
    assert starts['rank 1: python'] - starts['rank 0: python'] == lag_us
    assert len({event['id'] for event in events if event['ph'] == 's'}) == 6


def test_a_broadcast_sets_no_clock_and_the_output_says_so(tmp_path, capsys):
    write_rank(tmp_path, 0, collective='gloo:broadcast')
    write_rank(tmp_path, 1, collective='gloo:broadcast', skew_us=5000)
    _, starts = merge(tmp_path)
    assert starts['rank 1: python'] - starts['rank 0: python'] == 5000
    assert "Rank 1 keeps its machine's clock" in capsys.readouterr().out


def test_a_merged_file_is_not_taken_for_a_rank_and_no_other_file_is_replaced(tmp_path, capsys):
    write_rank(tmp_path, 0)
    write_rank(tmp_path, 1)
    assert merge(tmp_path) == merge(tmp_path) and len(analyze(tmp_path).traces) == 2
    before = (tmp_path / 'rank0.json').read_bytes()
    for flag in ('--merge', '--html'):
        assert main(['analyze', str(tmp_path), flag, str(tmp_path / 'rank0.json')]) == 2
        assert 'rank0.json exists' in capsys.readouterr().err
    assert (tmp_path / 'rank0.json').read_bytes() == before


def test_collectives_that_are_not_the_same_ones_move_no_clock(tmp_path, capsys):
    for rank, starts_us in enumerate([(0, 100, 200, 300), (50, 280, 410, 900)]):
        events = [span('gloo:all_reduce', start_us, 20) for start_us in starts_us]
        write(tmp_path / f'{rank}.json', events, distributedInfo={'rank': rank})
    merge(tmp_path)
    assert 'Only 0 of its 4 collectives overlap' in capsys.readouterr().out


def test_a_name_that_is_no_valid_unicode_is_kept(tmp_path):
    write(tmp_path / 't.json', [span('half \ud800', 0, 5)])
    assert merge(tmp_path)[0][0]['name'] == 'half \ud800'


def test_a_window_that_lacks_a_rank_does_not_make_waiting_into_communication(tmp_path):
    for rank, first in ((0, 0), (1, 0), (0, 10)):
        events = []
        for step in range(first, first + 3):
            exchange = span('gloo:all_reduce', 100 * step + 40 + 58 * rank, 60 - 58 * rank, tid=2)
            events += [span(f'ProfilerStep#{step}', 100 * step, 100), exchange]
        write(tmp_path / f'{rank}_{first}.json', events, distributedInfo={'rank': rank})
    assert [finding.cause for finding in analyze(tmp_path).findings] == ['straggler']
