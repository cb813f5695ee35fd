import re

from runner_pkg.analysis.traces.activity import activities_us
from runner_pkg.analysis.traces.memory import memory_usage
from runner_pkg.analysis.traces.parts import steps_of
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.cli import main
from tests.analysis.traces.test_changes import steps
from tests.traces import span, write

MARKUP = '</code><script>alert(1)</script>'


def allocation(at_us, size, total, address):
    args = {'Bytes': size, 'Total Allocated': total, 'Addr': address, 'Device Type': 1}
    return dict(ph='i', name='[memory]', pid=1, tid=1, ts=at_us, args=args)


ALLOCATIONS = [allocation(815, 64, 1064, 8), allocation(3000, -64, 1000, 8)]


def page_of(path, *words):
    assert main(['analyze', str(path), '--html', str(path.parent / 'page.html'), *words]) == 0
    return (path.parent / 'page.html').read_text(encoding='utf-8')


def test_the_page_has_each_pane_and_loads_nothing(tmp_path):
    for rank in range(2):
        write(tmp_path / f'job/{rank}.json', steps() + ALLOCATIONS, distributedInfo={'rank': rank})
    page = page_of(tmp_path / 'job')
    of_a_rank = [
        'A profiled step',
        'Phases',
        'Operators',
        'Kernels',
        'Layers in the trace',
        'Memory',
    ]
    assert re.findall('<h2>(.*?)</h2>', page) == ['Findings', 'Ranks', *of_a_rank * 2, 'Timeline']
    assert re.findall(r'(?:src|href)="(.*?)"', page) == ['https://ui.perfetto.dev']


def test_names_stay_text(tmp_path):
    more = [span(MARKUP, 4000, 500, cat) for cat in ('cpu_op', 'user_annotation', 'kernel')]
    more.append(span(f'module: {MARKUP * 5}', 3990, 600))
    old = write(tmp_path / 'old.json', steps())
    page = page_of(write(tmp_path / '<i>.json', steps(more=more)), '--vs', str(old))
    assert page.count('<script>') == 1 and '<i>' not in page
    assert page.count('&lt;script&gt;alert(1)') > 6


def test_the_activities_add_up_to_each_step(tmp_path):
    trace = read_trace(write(tmp_path / 't.json', steps()))
    times_us = {name: us.tolist() for name, us in activities_us(trace, steps_of(trace)).items()}
    assert times_us == {
        'compute kernels': [300] * 5,
        'runtime calls': [20] * 5,
        'operators on the host': [890] * 5,
        'Python and the rest': [3790] * 5,
    }


def test_a_device_keeps_its_allocators_total_with_or_without_a_census(tmp_path):
    weights = dict(role='weights', name='w', device=0, address=1, size_bytes=900)
    args = {'format': 1, 'tensors': [weights | dict(seen_ns=5000, freed_ns=None)]}
    census = dict(ph='M', name='named tensors', pid=1, tid=1, args=args)
    foreign, ours = (
        memory_usage(read_trace(write(tmp_path / 't.json', events), origins=True))[0].peak
        for events in (steps() + ALLOCATIONS, steps() + ALLOCATIONS + [census])
    )
    assert foreign.by_role == {'allocated': 1064}
    assert [(t.layer, t.operator, t.size_bytes) for t in foreign.tensors] == [
        ('head', 'aten::linear', 64)
    ]
    held = {role: size for role, size in ours.by_role.items() if size}
    assert held == {'weights': 900, 'activations': 64, 'other': 100}


def test_a_block_whose_release_is_not_recorded_ends_when_its_memory_is_used_again(tmp_path):
    events = [allocation(100, 40, 40, 1020), allocation(200, 8, 48, 2000)]
    events += [allocation(300, 60, 108, 1000), allocation(400, 30, 138, 1100)]
    trace = read_trace(write(tmp_path / 't.json', steps() + events), origins=True)
    assert sum(group.size_bytes for group in memory_usage(trace)[0].peak.tensors) == 8 + 60 + 30
