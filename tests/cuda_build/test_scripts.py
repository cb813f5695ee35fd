"""`runner-pkg diagnose` under Lightning and transformers' Trainer, on the fake clock."""

import json
import os
import subprocess
import sys

import pytest

from tests import kit

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]
CASES = kit.ROOT / 'benchmarks/slowdowns'


def diagnosed(folder, case):
    script = CASES / f'{case}.py'
    command = [sys.executable, '-m', 'tests.clock', 'diagnose', '--work-dir', 'out', script]
    environment = {**os.environ, 'PYTHONPATH': f'{kit.ROOT}:{CASES}'}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    found = json.loads((folder / 'out/diagnosis.json').read_text())
    assert not found['failed_rules']
    return found


def test_padding_is_found_under_transformers_trainer(tmp_path):
    found = diagnosed(tmp_path, 'fitted/eval_lengths')
    assert 'padding' in [each['cause'] for each in found['findings']]


def test_steps_and_lines_are_seen_under_lightning(tmp_path):
    """Its logging costs only real time, so benchmarks/diagnosis.py checks that finding."""
    found = diagnosed(tmp_path, 'fitted/scalar_logging')
    assert found['steps'] == 500
    assert any('self.lstm(sequences)' in each['code'] for each in found['costly_lines'])
