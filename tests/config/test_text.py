from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_pkg import load_config
from runner_pkg.config.text import copy_tree, to_python
from runner_pkg.config.values import seconds
from runner_pkg.logs.redact import redact, redact_command

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
)
LEAVES |= st.sampled_from([torch.optim.SGD, torch.float16, Path('a'), '{{ fileDirname }}'])
KEYS = st.sampled_from(['a', 'type', 'class', 'a.b', 'é'])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(KEYS, v), max_leaves=10
)


@settings(max_examples=60)
@given(VALUES)
def test_a_saved_config_loads_back_equal(tmp_path_factory, value):
    path = tmp_path_factory.mktemp('text') / 'config.py'
    path.write_text(to_python({'setting': [value]}), 'utf-8')
    assert copy_tree(load_config(path)) == {'setting': [value]}


@pytest.mark.parametrize(
    'text, expected', [('3h50m', 13800), ('90s', 90), ('01:00:30', 3630), (2.5, 2.5)]
)
def test_durations(text, expected):
    assert seconds('max_time', text) == expected


def test_secrets_are_masked_and_settings_are_not():
    given = {
        'hub': {'hf_token': 'x', 'pad_token': '<pad>', 'max_tokens': 5},
        'url': 's3://a:b@c/d?X-Amz-Signature=e',
    }
    masked = {
        'hub': {'hf_token': '***', 'pad_token': '<pad>', 'max_tokens': 5},
        'url': 's3://***@c/d?X-Amz-Signature=***',
    }
    assert redact(given) == masked
    assert redact_command(['--password', 'x', 'a.api_key=y z', 'lr=1']) == [
        '--password',
        '***',
        'a.api_key=***',
        'lr=1',
    ]
