"""`runner-pkg report`: print a run's diagnosis, or a table of many runs, and write a page."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from runner_pkg.analysis.diagnosis import diagnose
from runner_pkg.analysis.many.search import FoundRun, find_runs
from runner_pkg.analysis.report.console import reading, say
from runner_pkg.analysis.report.many import render_many
from runner_pkg.analysis.report.markup import save
from runner_pkg.analysis.report.page import render
from runner_pkg.analysis.restarts import whole_run
from runner_pkg.analysis.run import Run, is_work_dir
from runner_pkg.cli.runs import add_sorting, table_of
from runner_pkg.logs.failure import Failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'work_dir', type=Path, help='a work_dir, one run folder in it, or a folder of runs'
    )
    parser.add_argument(
        'more', metavar='DIR', type=Path, nargs='*', default=[], help='more runs to draw'
    )
    parser.add_argument(
        '-o', '--output', type=Path, metavar='FILE', help='default: WORK_DIR/report.html'
    )
    parser.add_argument('--json', action='store_true', help='print the diagnosis as JSON')
    add_sorting(parser)


def run(args: argparse.Namespace) -> int:
    folder = args.work_dir.expanduser()
    is_one = not (args.more or args.sort) and (is_work_dir(folder) or not folder.is_dir())
    runs = [] if is_one else find_runs(each.expanduser() for each in (folder, *args.more))
    if len(runs) > 1 or args.sort:
        page = _of_many(runs, args)
    else:
        page = _of_one(runs[0].last.folder if runs else folder, args)
    output = (args.output or (Path() if args.more else folder) / 'report.html').expanduser()
    save(page, output, '-o')
    if not args.json:
        say([f'Report: {output}'])
    return 0


def _of_many(runs: list[FoundRun], args: argparse.Namespace) -> str:
    table = table_of(runs, args)
    if args.json:
        print(json.dumps(table.to_json(), indent=2))
    else:
        say(table.lines())
    return render_many(table, {each.name: each for each in runs})


def _of_one(folder: Path, args: argparse.Namespace) -> str:
    with reading(folder):
        saved = Run.at(folder)
        found, whole, failure = diagnose(saved), whole_run(saved), Failure.read(saved.folder)
        lines, page = [*found.lines(), *found.failed_rules, *whole.lines()], render(saved, found)
    # The summary comes first, so that a folder which cannot be written to still gives it.
    if args.json:
        more = {'whole_run': asdict(whole)} if whole.lines() else {}
        more.update({'failure': asdict(failure)} if failure else {})
        print(json.dumps({**found.to_json(), **more}, indent=2))
    else:
        state = [] if found.state == 'finished' else [f'State: {found.state}.']
        say([*state, *(failure.lines() if failure else ()), *lines])
    return page
