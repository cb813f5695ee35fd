import gzip
import json
import subprocess
import sys

import pytest

from runner_pkg.cli import main


def trace(kernel='gemm', rank=0):
    spans = [('ProfilerStep#1', 'cpu_op', 0, 100), ('data_wait', 'cpu_op', 0, 60)]
    spans += [(kernel, 'kernel', 60, 10), (kernel, 'kernel', 80, 20)]
    events = [
        dict(ph='X', name=name, cat=cat, pid=1, tid=1, ts=ts, dur=dur)
        for name, cat, ts, dur in spans
    ]
    return json.dumps({'distributedInfo': {'rank': rank}, 'traceEvents': events}).encode()


def test_a_folder_gives_its_traces_by_rank_and_names_the_bad_ones(tmp_path, capsys):
    (tmp_path / 'A.JSON.GZ').write_bytes(gzip.compress(trace(rank=10)))
    (tmp_path / 'b.json').write_bytes(trace(rank=2))
    (tmp_path / 'diagnosis.json').write_text('{"format": 1}')
    (tmp_path / 'empty.pt.trace.json').touch()
    assert main(['analyze', str(tmp_path), '--json']) == 0
    result = json.loads(capsys.readouterr().out)
    assert result['format'] == 1
    assert [entry['rank'] for entry in result['traces']] == [2, 10]
    assert result['traces'][0]['device']['idle_us'] == 10
    assert result['traces'][0]['top_kernels'] == [{'name': 'gemm', 'total_us': 30, 'calls': 2}]
    assert [finding['cause'] for finding in result['findings']] == ['data_loading']
    (skipped,) = result['skipped']
    assert skipped.endswith('empty.pt.trace.json: not a profiler trace: it is empty.')


def test_the_text_gives_the_breakdown_the_damage_and_the_finding(tmp_path, capsys):
    (tmp_path / 'trace.json').write_bytes(trace()[:-2])
    assert main(['analyze', str(tmp_path / 'trace.json')]) == 0
    text = capsys.readouterr().out
    for part in ('cut short', 'Steps: 1', '25.0% idle', 'gemm', '60% of the time', 'Expected: '):
        assert part in text


@pytest.mark.parametrize('flags', [[], ['--json']])
def test_control_characters_never_reach_the_terminal(tmp_path, capsys, flags):
    (tmp_path / 'a\x1b[2J.json').write_bytes(trace('\x1b]0;title\x07\x9b\u202e\r'))
    assert main(['analyze', str(tmp_path), *flags]) == 0
    text = capsys.readouterr().out
    assert 'title' in text and text.replace('\n', '').isprintable()


@pytest.mark.parametrize(
    ('name', 'reason'),
    [('absent.json', 'No such file'), ('notes.txt', 'not a profiler trace'), ('', 'no trace')],
)
def test_a_path_with_no_trace_gets_one_line(tmp_path, capsys, name, reason):
    (tmp_path / 'notes.txt').write_text('hello')
    assert main(['analyze', str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / name) in line and reason in line


def test_neither_torch_nor_mmengine_is_imported(tmp_path):
    (tmp_path / 'trace.json').write_bytes(trace())
    script = (
        'import sys; from runner_pkg.cli import main; main(sys.argv[1:]);'
        'print(sorted({"torch", "mmengine"} & set(sys.modules)))'
    )
    command = [sys.executable, '-c', script, 'analyze', str(tmp_path)]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == '[]'
