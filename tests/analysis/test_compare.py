import json

import pytest

from runner_pkg.cli import main

STRIDE = 10


@pytest.fixture
def make(tmp_path):
    """A run whose data wait swings by `swing_ms` about its mean, in stretches of 40 steps."""

    def make(name, data_ms=10.0, *, swing_ms=0.1, samples=32, config='lr = 0.1', **extra_ms):
        steps = samples * STRIDE
        series, data_s = [[1, 0, 0.0, 0.0, 100, 0]], 0.0
        for sample in range(samples):
            data_s += STRIDE * (data_ms + swing_ms * (-1) ** (sample // 4)) / 1e3
            done = STRIDE * (sample + 1)
            series.append([done + 1, done, data_s + done * 0.01, data_s, 100, 0])
        per_step_ms = {'forward': 4, 'backward': 6, **extra_ms}
        spent = {'data_wait': data_s, **{k: ms * steps / 1e3 for k, ms in per_step_ms.items()}}
        timeline = {'format': 1, 'rank': 0, 'state': 'finished', 'steps': steps + 1, 'facts': {}}
        timeline |= {'series': series, 'totals': spent, 'train': spent, 'steady': spent}
        (tmp_path / name / 'timeline').mkdir(parents=True)
        (tmp_path / name / 'timeline/rank0.json').write_text(json.dumps(timeline))
        if config:
            (tmp_path / name / 'run.json').write_text(json.dumps({'config': config}))
        return str(tmp_path / name)

    return make


def test_it_names_the_setting_and_the_phase_that_changed(make, capsys):
    assert main(['compare', make('a'), make('b', 15, config='lr = 0.2'), '--json']) == 0
    result = json.loads(capsys.readouterr().out)
    assert result['format'] == 1
    assert result['config'] == [{'key': 'lr', 'a': '0.1', 'b': '0.2'}]
    assert result['total']['change'] == pytest.approx(0.25)
    assert [each['name'] for each in result['phases'] if each['beyond_noise']] == ['data_wait']


@pytest.mark.parametrize(
    ('b', 'status'),
    [
        pytest.param({'data_ms': 12}, 1, id='slower'),
        pytest.param({'validation': 5}, 1, id='slower between steps'),
        pytest.param({'data_ms': 10.8}, 0, id='within the limit'),
        pytest.param({'data_ms': 12, 'swing_ms': 8}, 0, id='within the noise'),
        pytest.param({'data_ms': 5}, 0, id='faster'),
        pytest.param({'data_ms': 20, 'samples': 2}, 2, id='too short to judge'),
    ],
)
def test_the_gate_fails_only_beyond_both_limit_and_noise(make, b, status):
    assert main(['compare', make('a'), make('b', **b), '--fail-slower', '5%']) == status


def test_what_is_missing_is_not_shown_as_zero_or_as_equal(make, capsys):
    assert main(['compare', make('a', config=None), make('b', **{'hook:My\x1bHook': 3})]) == 0
    printed = capsys.readouterr().out
    assert 'Config: not known' in printed
    (row,) = (line for line in printed.splitlines() if line.startswith('My\\x1bHook'))
    assert 'did not run' in row and row.endswith('slower')


def test_a_run_with_no_steps_gets_one_line(make, capsys):
    assert main(['compare', make('a'), make('b', samples=0)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith('b: the run has too few steps to compare.')


def test_a_limit_needs_its_percent_sign(make, capsys):
    with pytest.raises(SystemExit):
        main(['compare', make('a'), make('b'), '--fail-slower', '0.05'])
    assert 'Write it as 5%' in capsys.readouterr().err
