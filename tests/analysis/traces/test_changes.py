import json
import subprocess
import sys

import pytest

from runner_pkg.analysis.traces.parts import parts_of
from runner_pkg.analysis.traces.reader import read_trace
from runner_pkg.cli import main
from tests.traces import span, write


def step(number, *, head_us=100, kernel_us=300, backward_us=200, more=(), slowness=1):
    """Two layers. The head launches a kernel, and its backward runs on another thread."""
    sequence = {'Sequence_number': number}
    events = [
        span(f'ProfilerStep#{number}', 0, 4400 + head_us + kernel_us + backward_us),
        span('forward', 10, 900 + head_us),
        span('module: body', 20, 700),
        *(span(f'aten::op{n}', 30 + 110 * n, 100, 'cpu_op') for n in range(6)),
        span('module: head', 800, 20 + head_us),
        span('aten::linear', 810, head_us, 'cpu_op', **sequence),
        span('cudaLaunchKernel', 820, 10, 'cuda_runtime', correlation=number + 1),
        span('gemm', 2100, kernel_us, 'kernel', pid=0, tid=7, correlation=number + 1),
        span('cudaStreamSynchronize', 2090, kernel_us + 10, 'cuda_runtime'),
        span('backward', 3000, backward_us + 20),
        span('AddmmBackward0', 3010, backward_us, 'cpu_op', tid=2, Fwd_thread_id=1, **sequence),
        *more,
    ]
    return [
        {**e, 'ts': e['ts'] * slowness + 10_000 * number, 'dur': e.get('dur', 0) * slowness}
        for e in events
    ]


def steps(**changes):
    return [event for number in range(5) for event in step(number, **changes)]


@pytest.fixture
def changes(tmp_path, capsys):
    def changes(new, old=None):
        paths = write(tmp_path / 'new.json', new), write(tmp_path / 'old.json', old or steps())
        assert main(['analyze', str(paths[0]), '--vs', str(paths[1]), '--json']) == 0
        found = json.loads(capsys.readouterr().out)['changes']
        return [(change['kind'], change['name'], change['change_us']) for change in found]

    return changes


def test_own_time_goes_to_whoever_works(tmp_path):
    parts = parts_of(read_trace(write(tmp_path / 't.json', steps()), origins=True))
    own = {(p.kind, p.name): (p.host_us.mean(), p.device_us.mean()) for p in parts}
    assert own['layer', 'head'] == (120 + 200, 300)
    assert own['operator', 'aten::linear'] == (100, 300)
    assert own['phase', 'backward'] == (20, 0)
    assert own['phase', 'forward'] == (1000 - 700 - 120, 0)
    assert own['phase', 'waiting for the device'] == (10, 0)


def test_a_slower_kernel_shows_in_its_layer_and_operator_and_not_in_the_wait(changes):
    found = changes(steps(kernel_us=700))
    assert set(found[:3]) == {
        ('kernel', 'gemm', 400),
        ('layer', 'head', 400),
        ('operator', 'aten::linear', 400),
    }


def test_a_slower_backward_belongs_to_the_layer_of_its_forward(changes):
    assert set(changes(steps(backward_us=900))) == {
        ('layer', 'head', 700),
        ('operator', 'AddmmBackward0', 700),
        ('phase', 'backward', 0),
    }


def test_one_more_call_is_a_change_however_short(changes):
    found = changes(steps(more=[span('aten::op0', 700, 2, 'cpu_op')]))
    assert found[0] == ('operator', 'aten::op0', 2) and ('layer', 'body', 0) in found


def test_what_is_gone_comes_with_a_negative_change(changes):
    old = steps(more=[span('aten::sort', 4000, 500, 'cpu_op')])
    assert ('operator', 'aten::sort', -500) in changes(steps(), old)[:2]


def test_noise_is_no_change(changes):
    assert changes(steps()) == []
    assert changes(steps()[: -len(step(4))] + step(4, head_us=1000)) == []
    assert changes([*steps(), span('aten::item', 4000, 500, 'cpu_op')]) == []
    assert changes([*steps(), span('ProfilerStep#5', 50_000, 10)]) == []
    on_host = [event for event in steps() if event['cat'] != 'kernel']
    busy_machine = [event for event in steps(slowness=1.5) if event['cat'] != 'kernel']
    assert changes(busy_machine, on_host) == []


def test_time_in_page_faults_is_no_change(changes):
    counter = [
        dict(ph='C', name='page faults', pid=1, ts=at_us + 10_000 * n)
        | dict(args={'CPU time so far (us)': 700 * (n + is_over)})
        for n in range(5)
        for at_us, is_over in ((820, 0), (1600, 1))
    ]
    assert changes(steps(head_us=800)) and changes(steps(head_us=800) + counter) == []


def test_the_latest_trace_of_a_folder_is_compared_and_torch_is_not_imported(tmp_path):
    write(tmp_path / 'new/a.json', steps(head_us=900), baseTimeNanoseconds=2 * 10**18)
    write(tmp_path / 'new/b.json', steps(), baseTimeNanoseconds=10**18)
    old = write(tmp_path / 'old.json', steps())
    code = (
        'import sys; from runner_pkg.cli import main; main(sys.argv[1:]); '
        "assert 'torch' not in sys.modules"
    )
    outputs = '--html', tmp_path / 'page.html', '--merge', tmp_path / 'all.json'
    command = [sys.executable, '-c', code, 'analyze', tmp_path / 'new', '--vs', old, *outputs]
    assert '+0.80ms' in subprocess.check_output(command, text=True)


def test_an_inserted_layer_does_not_shift_the_others_that_torch_numbers(changes):
    def layers(*lengths_us):
        starts = [100 + 3000 * n for n in range(len(lengths_us))]
        return [
            {**event, 'ts': event['ts'] + 20_000 * number}
            for number in range(5)
            for n, (start, length) in enumerate(zip(starts, lengths_us, strict=True))
            for event in (
                span(f'nn.Module: Linear_{n}', start, length, 'python_function'),
                span('aten::linear', start + 5, 10, 'cpu_op'),
                *([] if n else [span(f'ProfilerStep#{number}', 0, 10_000)]),
            )
        ]

    found = changes(layers(30, 100, 2000), layers(100, 2000))
    assert [change for change in found if change[0] == 'layer'] == [('layer', 'Linear_*', 30)]


def test_a_trace_that_is_cut_short_is_not_compared(tmp_path, capsys):
    whole, cut = write(tmp_path / 'new.json', steps()), tmp_path / 'old.json'
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    assert main(['analyze', str(whole), '--vs', str(cut)]) == 2
    assert 'old.json: is cut short' in capsys.readouterr().err


def test_an_empty_path_and_one_name_for_two_outputs_are_refused(tmp_path, capsys):
    trace, output = str(write(tmp_path / 'new.json', steps())), tmp_path / 'out'
    assert main(['analyze', trace, '--html', str(output), '--merge', str(output)]) == 2
    assert not output.exists()
    with pytest.raises(SystemExit):
        main(['analyze', trace, '--vs', ''])
    assert 'the path is empty' in capsys.readouterr().err
