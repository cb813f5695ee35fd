"""`runner-pkg analyze`: say where the time went in profiler traces."""

import argparse
import gzip
import json
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

from runner_pkg import files
from runner_pkg.analysis.report.console import say
from runner_pkg.analysis.report.markup import save
from runner_pkg.analysis.report.trace_page import render_page
from runner_pkg.analysis.traces import merge
from runner_pkg.analysis.traces.analyze import analyze, changes_between, traces_in
from runner_pkg.analysis.traces.render import render, render_changes
from runner_pkg.analysis.traces.scanner import MERGED_START
from runner_pkg.analysis.traces.source import TraceError, read_blocks
from runner_pkg.errors import InputError


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError('the path is empty')
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'path', metavar='PATH', type=_path, help='a trace (plain or gzip) or a folder of them'
    )
    parser.add_argument('--json', action='store_true', help='print the result as JSON')
    parser.add_argument('--html', metavar='FILE', type=_path, help='also write one offline page')
    parser.add_argument(
        '--vs', metavar='OLD', type=_path, help='say what has changed since this trace or folder'
    )
    parser.add_argument(
        '--merge',
        metavar='FILE',
        type=_path,
        help="also write all ranks' traces as one, on one clock (gzipped if it ends in .gz)",
    )


def run(args: argparse.Namespace) -> int:
    for flag, output in (('--html', args.html), ('--merge', args.merge)):
        if output and not output.exists():
            files.check_writable(output.parent, flag)
    if args.html and args.merge and args.html.resolve() == args.merge.resolve():
        raise InputError(f'--html and --merge would both write {args.html}. Give each a name.')
    if args.merge:
        _refuse_to_replace(args.merge)
    analysis = analyze(args.path)
    comparison = changes_between(args.path, args.vs) if args.vs else None
    content = analysis.to_json() | (asdict(comparison) if comparison else {})
    lines = render_changes(comparison) if comparison else render(analysis).split('\n')
    if args.html:
        save(render_page(args.path, analysis, comparison), args.html, '--html')
        lines.append(f'Page: {args.html}')
    if args.merge:
        clocks = _merge(args.path, args.merge)
        content['clocks'] = list(map(asdict, clocks))
        lines += [*filter(None, map(_about_the_clock, clocks)), f'Merged trace: {args.merge}']
    if args.json:
        # Unlike orjson, json escapes every control character, and all that is not ASCII.
        print(json.dumps(content, indent=2))
    else:
        say(lines)
    return 0


def _refuse_to_replace(output: Path) -> None:
    with suppress(TraceError):
        if not output.exists() or next(read_blocks(output, []), b'').startswith(MERGED_START):
            return
    if not output.is_file() or output.stat().st_size:
        raise InputError(f'{output} exists, and is no merged trace. Give --merge another name.')


def _merge(path: Path, output: Path) -> list[merge.Clock]:
    traces = sorted(
        map(merge.recorded, traces_in(path, [], origins=True)),
        key=lambda t: (t.rank or 0, t.first_ns),
    )
    clocks = merge.clocks_of(traces)
    output.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(output.resolve()) as file:
        is_packed = output.suffix.lower() == '.gz'
        with gzip.GzipFile('', 'wb', 3, file) if is_packed else nullcontext(file) as stream:
            stream.writelines(merge.merged(traces, clocks))
    lowest = min(clock.rank for clock in clocks)
    return [clock for clock in clocks if clock.rank != lowest]


def _about_the_clock(clock: merge.Clock) -> str:
    if not clock.collectives:
        return (
            f"Rank {clock.rank} keeps its machine's clock, since it has no collective in the same "
            'step as the lowest rank.'
        )
    if clock.shift_us:
        return (
            f"Rank {clock.rank}'s clock is moved by {clock.shift_us / 1e3:+,.3f}ms, so that its "
            f"{clock.collectives} collectives end with the lowest rank's."
        )
    if clock.overlapping < clock.collectives:
        return (
            f"Rank {clock.rank} keeps its machine's clock. Only {clock.overlapping} of its "
            f"{clock.collectives} collectives overlap the lowest rank's, and no shift mends that."
        )
    return ''
