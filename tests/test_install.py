import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests import kit

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.mark.parametrize('route', ['wheel', 'git'])
def test_an_install_outside_the_checkout_trains_a_starter_project(tmp_path, route):
    source = tmp_path / 'source'
    run('git', 'clone', '-q', kit.ROOT, source)
    target = f'git+{source.as_uri()}'
    if route == 'wheel':
        run(sys.executable, '-m', 'build', '--wheel', '-o', tmp_path / 'dist', source)
        (target,) = (tmp_path / 'dist').glob('*.whl')
    run(sys.executable, '-m', 'venv', tmp_path / 'env')
    python, command = tmp_path / 'env/bin/python', tmp_path / 'env/bin/runner-pkg'
    # A fresh environment, so that a dependency missing from setup.py shows.
    run(
        python,
        '-m',
        'pip',
        'install',
        '-q',
        '--no-compile',
        '-c',
        source / 'constraints.txt',
        target,
    )
    shutil.rmtree(source)
    location = run(python, '-c', 'import runner_pkg; print(runner_pkg.__file__)', cwd=tmp_path)
    assert (
        location.startswith(str(tmp_path / 'env')) and sysconfig.get_path('purelib') not in location
    )
    run(command, 'init', 'demo', cwd=tmp_path)
    run(command, 'train', 'demo/config.py', '--work-dir', 'out', cwd=tmp_path)
    run(command, 'report', 'out', cwd=tmp_path)
    assert kit.records(tmp_path / 'out', 'val')[-1]['accuracy/top1'] > 95
    assert (tmp_path / 'out/report.html').stat().st_size
    shutil.rmtree(tmp_path / 'env')
