"""One rank: a `runner-pkg` command in a forked process. The caller supplies `SPEC`."""

import multiprocessing
import os
import sys

from runner_pkg.cli import main

words, environment, output, folder = globals()['SPEC']
multiprocessing.set_start_method(None, force=True)  # as in a process that torchrun has started
os.chdir(folder)
os.environ.clear()
os.environ.update(environment)
sys.path.insert(0, os.path.dirname(__file__))
with open(output, 'ab') as file:
    os.dup2(file.fileno(), 1)
    os.dup2(file.fileno(), 2)
sys.exit(main(words))
