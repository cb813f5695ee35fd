"""How often a failed run names the right step, and the right sample, layer or line.

    python benchmarks/failures.py [NAME ...]

Each case of failure_cases/ trains in a process of its own. Three need transformers.
"""

import argparse
import json
import linecache
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from failure_cases import CASES

from runner_pkg import Runner
from runner_pkg.cli.trials.processes import Trial


def train(name, folder):
    (case,) = [each for each in CASES if each.name == name]
    (folder / 'data').mkdir()
    cfg = {**case.build(folder / 'data'), 'work_dir': str(folder / 'work')}
    with suppress(Exception):
        Runner.from_cfg(cfg).train()


def explanation(case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Trial(folder / 'output', train, case.name, folder).result(timeout_s=300)
        path = folder / 'work/failure.json'
        return json.loads(path.read_text()) if path.exists() else None


def checks(case, found):
    """Each thing that the case has a truth for, and whether it was named."""
    path, _, line = (found['where'] or ':0').rpartition(':')
    source = linecache.getline(path, int(line)).rstrip()
    results = {'cause': found['cause'] == case.cause, 'step': found['step'] in case.steps}
    if case.samples is not None:
        results['samples'] = found['samples'] == sorted(case.samples)
    if case.layer is not None:
        results['layer'] = found['layer'] == case.layer
    if case.marker is not None:
        results['line'] = source.endswith(f'# fault: {case.marker}')
    return results


def is_right(results):
    places = [results[key] for key in ('samples', 'layer', 'line') if key in results]
    return results['step'] and (any(places) if places else results['cause'])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*')
    parser.add_argument('--verbose', action='store_true', help='print each explanation')
    args = parser.parse_args()
    cases = [each for each in CASES if each.name in args.names or not args.names]
    right = wholly = 0
    for case in cases:
        found = explanation(case)
        results = checks(case, found) if found else {'step': False, 'cause': False}
        right, wholly = right + is_right(results), wholly + all(results.values())
        wrong = ', '.join(key for key, passed in results.items() if not passed)
        verdict = f'{"right" if is_right(results) else "MISSED"}{wrong and f" (not: {wrong})"}'
        print(f'{case.name:40}{case.cause:16}{verdict}', flush=True)
        if found and (wrong or args.verbose):
            print('   ', '\n      '.join([found['summary'], *found['details']]))
    print(f'The step, and a sample, layer or line: {right} of {len(cases)}.')
    print(f'The cause, the step, and every sample, layer and line: {wholly} of {len(cases)}.')


if __name__ == '__main__':
    main()
