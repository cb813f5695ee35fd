"""Whether `runner-pkg verify` passes right changes, refuses wrong ones, and claims no false gain.

python benchmarks/verify.py changes    # the verdict on each change in changes/
python benchmarks/verify.py itself     # the whole command on a script against itself
"""

import argparse
import json
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from runner_pkg.cli.harness.plan import OUTPUT
from runner_pkg.cli.harness.runs import open_harness
from runner_pkg.cli.harness.script import run_script
from runner_pkg.cli.harness.verdict import Judge
from runner_pkg.cli.trials.processes import Trial

SCRIPTS = [str(path) for path in sorted(Path(__file__).with_name('changes').glob('*.py'))]


@dataclass
class Forked:
    """A script in a process that has torch already, which only saves time."""

    words: list

    def run(self, plan, timeout_s):
        return Trial(plan.path(OUTPUT), run_script, plan, self.words).result(timeout_s)


def judge_changes(only):
    passed = {'RIGHT': [], 'WRONG': []}
    for script in SCRIPTS:
        names = runpy.run_path(script)
        with open_harness() as harness:
            judge = Judge(harness, Forked([script]), None, 10)
            for kind, results in passed.items():
                for change in (name for name in names[kind] if name in (only or [name])):
                    found = judge.verdict_on(Forked([script, change]))
                    results.append(found.is_the_same)
                    print(f'{kind.lower()} {change}: {found.verdict}. {found.reason}', flush=True)
    for kind, results in passed.items():
        print(f'{sum(results)} of {len(results)} {kind.lower()} changes pass.')


def time_against_itself(times):
    claims = 0
    for _ in range(times):
        command = [sys.executable, '-m', 'runner_pkg', 'verify', SCRIPTS[0], SCRIPTS[0], '--json']
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        low, high = found['speedup_range']
        claims += low > 1
        print(f'{found["verdict"]}: {found["speedup"]:.2f} ({low:.2f} to {high:.2f})', flush=True)
    print(f'{claims} of {times} claim a gain.')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('part', choices=('changes', 'itself'))
    parser.add_argument('--only', nargs='+', help='names of changes')
    parser.add_argument('--times', type=int, default=20)
    args = parser.parse_args()
    if args.part == 'changes':
        judge_changes(args.only)
    else:
        time_against_itself(args.times)
