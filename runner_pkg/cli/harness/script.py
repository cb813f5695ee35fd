"""The process of a script's run: `python -m runner_pkg.cli.harness.script PLAN WORDS...`"""

import os
import random
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from runner_pkg.cli.harness.plan import SANDBOX_VARIABLE, Plan
from runner_pkg.profiling.scripts.running import EnoughSteps, after_import, run_as_python_would

SEED = 0
PATIENCE_S = 30  # for a script that catches its end, or waits for threads of its own


def _stop() -> None:
    timer = threading.Timer(PATIENCE_S, os._exit, [0])
    timer.daemon = True
    timer.start()
    raise EnoughSteps


def run_script(plan: Plan, words: Sequence[str]) -> None:
    os.environ[SANDBOX_VARIABLE] = str(plan.path('work_dir'))
    random.seed(SEED)
    with suppress(EnoughSteps), ExitStack() as stack:

        def listen() -> None:
            import torch

            from runner_pkg.cli.harness.observer import Observer
            from runner_pkg.cli.harness.script_options import applying

            torch.manual_seed(SEED)
            observer = Observer(plan, _stop)
            stack.enter_context(observer.listening())
            if plan.diagnoses or plan.options:
                stack.enter_context(applying(plan, observer))

        def seed_numpy() -> None:
            sys.modules['numpy.random'].seed(SEED)

        if plan.diagnoses:
            from runner_pkg.profiling.scripts.session import diagnose

            stack.enter_context(diagnose(plan.path('diagnosis')))
        stack.enter_context(after_import('numpy.random', seed_numpy))
        stack.enter_context(after_import('torch', listen))
        run_as_python_would(words)


if __name__ == '__main__':
    # Under its own name, since the script takes the place of this module.
    from runner_pkg.cli.harness import script

    script.run_script(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Plan), sys.argv[2:])
