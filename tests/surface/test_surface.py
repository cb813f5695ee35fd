"""A program that was written against a release keeps working."""

import json

import pytest

from tests import kit
from tests.surface import describe

RELEASES = sorted((kit.ROOT / 'tests/fixtures/surface').glob('*.json'))
POSITIONAL = ('POSITIONAL_ONLY', 'POSITIONAL_OR_KEYWORD')


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def broken_calls(old, new):
    """What stops a call that fitted the arguments `old` from meaning the same under `new`."""
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    problems = []
    for index, (name, kind, default) in enumerate(old):
        if name not in now:
            problems.append(f'{name} is gone')
        elif kind in POSITIONAL and now[name][:2] != (index, kind):
            problems.append(f'{name} has moved')
        elif default not in (None, now[name][2]):
            problems.append(f'{name} has another default')
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith('VAR_'):
            problems.append(f'{name} is new and required')
    return problems


@pytest.mark.parametrize(
    'changed, problems',
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a: None, ['b is gone']),
        (lambda a, *, b=1: None, ['b has moved']),
        (lambda a, b=2: None, ['b has another default']),
        (lambda a, b=1, *, c: None, ['c is new and required']),
    ],
)
def test_the_comparison_sees_each_kind_of_break(changed, problems):
    old = describe.arguments(lambda a, b=1: None)
    assert broken_calls(old, describe.arguments(changed)) == problems


def test_each_name_is_there_and_takes_its_arguments(released):
    problems = {
        path: broken_calls(old, describe.arguments(describe.resolve(path)))
        for path, old in released['names'].items()
    }
    assert {path: found for path, found in problems.items() if found} == {}


def test_each_registered_type_is_there_and_takes_its_arguments(released):
    now = describe.registered_types()
    problems = {name: broken_calls(old, now[name]) for name, old in released['types'].items()}
    assert {name: found for name, found in problems.items() if found} == {}


def test_the_runner_and_its_loops_have_their_attributes(released, tmp_path):
    for name, holder in describe.holders(describe.built_runner(tmp_path)).items():
        assert [each for each in released['attributes'][name] if not hasattr(holder, each)] == []


def test_each_config_key_takes_the_kinds_of_value_that_it_took(released):
    now = describe.config_keys()
    for key, kinds in released['config_keys'].items():
        assert 'object' in now[key] or set(kinds) <= set(now[key]), key


def test_each_command_takes_its_flags(released):
    for command, old in released['flags'].items():
        now = describe.flags(command)
        for name, flag in old.items():
            assert set(flag['choices']) <= set(now[name]['choices']), (command, name)
            assert {**now[name], 'choices': flag['choices']} == flag, (command, name)
        assert [name for name in now.keys() - old.keys() if now[name]['required']] == []
