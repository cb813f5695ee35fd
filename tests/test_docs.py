import inspect
import re
import subprocess
import sys

import pytest

from runner_pkg import hooks
from runner_pkg.config.keys import KEYS
from tests import kit

DOCS = kit.ROOT / 'docs'


@pytest.mark.parametrize('name', sorted(set(hooks.__all__) - {'Hook'}))
def test_the_table_of_hooks_has_each_argument_and_its_default(name):
    (row,) = re.findall(rf'^\| `{name}` .*', (DOCS / 'hooks.md').read_text(), re.MULTILINE)
    parameters = inspect.signature(getattr(hooks, name)).parameters.values()
    shown = [p.name if p.default is p.empty else f'{p.name}={p.default!r}' for p in parameters]
    assert re.findall('`(.+?)`', row.split('|')[4]) == shown


def test_each_config_key_is_documented():
    text = (DOCS / 'configs.md').read_text() + (DOCS / 'mmengine.md').read_text()
    assert [key for key in KEYS if key.replace('test_', 'val_') not in text] == []


def test_links_lead_somewhere():
    for page in [kit.ROOT / 'README.md', *DOCS.glob('*.md')]:
        for target, anchor in re.findall(r'\]\(([\w./-]*)#?([\w-]*)\)', page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            headings = re.findall('^#+ (.*)', path.read_text(), re.MULTILINE) if anchor else ['']
            assert anchor in [each.lower().replace(' ', '-') for each in headings], (page, anchor)


def test_the_example_hook_passes_the_example_test(tmp_path):
    page = (DOCS / 'writing-hooks.md').read_text()
    for name, code in re.findall(r'```python\n# (\S+)\n(.*?)```', page, re.DOTALL):
        (tmp_path / name).write_text(code)
    command = [sys.executable, '-m', 'unittest', 'test_my_hooks']
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and 'Ran 1 test' in result.stderr
