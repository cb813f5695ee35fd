"""`runner-pkg profile`"""

import argparse
import time
from pathlib import Path
from typing import Any

from runner_pkg import files
from runner_pkg.cli.options import positive
from runner_pkg.errors import InputError, RunError
from runner_pkg.logs.lock import is_running
from runner_pkg.profiling import requests

FLAGS = ('record_shapes', 'profile_memory', 'with_stack', 'with_modules')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path, help='the work_dir of a job that is training')
    parser.add_argument('--steps', type=positive, default=5, help='how many (default: 5)')
    parser.add_argument('--wait', action='store_true', help='wait, and print the table')
    for flag in FLAGS:
        parser.add_argument(
            f'--{flag.replace("_", "-")}', action='store_true', help=f"as ProfilerHook's {flag}"
        )


def run(args: argparse.Namespace) -> int:
    work_dir = args.work_dir
    if not is_running(work_dir):
        raise InputError(f'No job is training in {work_dir}. Give the work_dir of one that is.')
    asked = requests.ask(work_dir, args.steps, {flag: getattr(args, flag) for flag in FLAGS})
    print(f'Asked for {args.steps} steps. The job will log a table, and the path of the trace.')
    while args.wait:
        running = is_running(work_dir)
        reply = files.read_json(requests.reply_path(work_dir)) or {}
        if reply.get('id', 0) >= asked:
            return _show(reply)
        if not running:
            raise RunError('The job has ended. Whatever it recorded is named in its log.')
        time.sleep(0.1)
    return 0


def _show(reply: dict[str, Any]) -> int:
    from runner_pkg.analysis.traces.summary import BUSIEST, summarize

    if not reply.get('files'):
        raise RunError(reply.get('error', "No trace was saved; the job's log says why."))
    print(summarize(reply['files'][0], sort_by=BUSIEST, row_limit=12))
    print(f'Trace: {reply["files"][0]}')
    return 0
