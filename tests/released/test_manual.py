"""The names that the released manual shows still work. tests/test_docs.py runs its examples."""

import ast
import inspect
import re
from functools import reduce
from pkgutil import resolve_name

import pytest

from runner_pkg import Runner, hooks, registry
from tests import kit
from tests.manual import RELEASED

TEXT = '\n'.join(page.read_text() for manual in RELEASED for page in sorted(manual.iterdir()))
IMPORTS = sorted(set(re.findall(r'^from runner_pkg\S* import .*', TEXT, re.MULTILINE)))
PATHS = sorted(set(re.findall(r"[`'](runner_pkg\.[\w.]+)[`']", TEXT)))
ATTRIBUTES = sorted(set(re.findall(r'`((?:runner|self|step)\.[\w.]+)`', TEXT)))
HOOK_ROWS = re.findall(r'^\| `(\w+Hook)` \| \| \|(.*)\|$', TEXT, re.MULTILINE)


@pytest.mark.parametrize('line', IMPORTS)
def test_each_import_works(line):
    (statement,) = ast.parse(line).body
    module = resolve_name(statement.module)
    assert [name.name for name in statement.names if not hasattr(module, name.name)] == []


@pytest.mark.parametrize('path', PATHS)
def test_each_dotted_name_is_a_registered_type_or_can_be_imported(path):
    kinds = (registry.HOOKS, registry.METRICS)
    assert any(registry.lookup(kind, path) for kind in kinds) or resolve_name(path)


def test_the_runner_and_the_step_have_each_attribute(tmp_path):
    runner = Runner.from_cfg(kit.config(tmp_path))
    assert runner.optim_wrapper and len(ATTRIBUTES) > 15
    owners = {'runner': runner, 'self': runner.train_loop.step, 'step': runner.train_loop.step}
    for path in ATTRIBUTES:
        owner, *names = path.split('.')
        reduce(getattr, names, owners[owner])


@pytest.mark.parametrize('name, arguments', HOOK_ROWS, ids=[name for name, _ in HOOK_ROWS])
def test_each_hook_takes_its_arguments_in_their_order_and_with_their_defaults(name, arguments):
    parameters = inspect.signature(getattr(hooks, name)).parameters.values()
    now = [p.name if p.default is p.empty else f'{p.name}={p.default!r}' for p in parameters]
    released = re.findall('`(.+?)`', arguments)
    assert now[: len(released)] == released
