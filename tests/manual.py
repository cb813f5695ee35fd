"""The manual's examples, as a reader would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests import kit
from tests.services.servers import free_ports

DOCS = kit.ROOT / 'docs'
RELEASED = sorted((kit.ROOT / 'tests/fixtures').glob('manual_*'))


def code_in(page):
    return re.findall(r'```(?:python|sh)\n.*?```', page.read_text(), re.S)


def editions_of(name):
    """Today's page, and each released one of that name that has an example which is gone."""
    today = {code for page in DOCS.rglob('*.md') for code in code_in(page)}
    released = [manual / Path(name).name for manual in RELEASED]
    changed = [page for page in released if page.exists() and set(code_in(page)) - today]
    return [DOCS / name, *changed]


def write_examples(page, folder):
    """Each block of code that begins with a file's name. `page` is a path, or a name in docs/."""
    text = (DOCS / page).read_text()
    for name, code in re.findall(r'```(?:python|yaml)\n# (\S+)\n(.*?)```', text, re.S):
        (folder / name).write_text(code)


def run_opening(page, folder, **variables):
    """Runs the first block of commands, which must come before any section. Returns its output."""
    write_examples(page, folder)
    opening = (DOCS / page).read_text().partition('\n## ')[0]
    commands = re.search(r'```sh\n(.*?)```', opening, re.S)[1]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])
    environment = {
        **os.environ,
        **variables,
        'PATH': path,
        'PET_MASTER_PORT': str(free_ports(1)[0]),
    }
    done = subprocess.run(
        ['bash', '-ec', commands],
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
