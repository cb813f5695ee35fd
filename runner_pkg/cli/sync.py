"""`runner-pkg sync`: send what a tracker's server could not take during the run."""

import argparse
import os
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner_pkg.analysis.report.console import say
from runner_pkg.errors import InputError, RunError
from runner_pkg.logs.redact import MASK, redact
from runner_pkg.logs.trackers.outbox import Outbox, Progress, Target
from runner_pkg.logs.trackers.sender import Sender

_DESTINATIONS = dict(tracking_uri='mlflow', experiment='mlflow', project='wandb', entity='wandb')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path, help='of a run with WandbHook or MLflowHook')
    parser.add_argument(
        '--set',
        metavar='KEY=TEXT',
        action='append',
        default=[],
        help='mend the destination, as tracking_uri or project, and send all from the start',
    )


def _redirect(outbox: Outbox, pairs: list[str]) -> None:
    target = outbox.target()
    given = {}
    for key, _, text in (each.partition('=') for each in pairs):
        if key not in _DESTINATIONS or not text:
            raise InputError(f'--set takes KEY=TEXT, for one of {", ".join(_DESTINATIONS)}.')
        if _DESTINATIONS[key] == target.tracker:
            given[key] = text
    if given:
        outbox.set_target(replace(target, options=redact({**target.options, **given})))
        outbox.set_progress(Progress())


def _with_secrets(target: Target) -> Target:
    """The stored options are masked, so a login comes from the tracker's own variables."""
    options = {key: each for key, each in target.options.items() if MASK not in str(each)}
    if 'tracking_uri' in target.options.keys() - options.keys() and not os.environ.get(
        'MLFLOW_TRACKING_URI'
    ):
        raise InputError(
            f'{target.options["tracking_uri"]} had a login, which was not stored. '
            'Give the whole address in MLFLOW_TRACKING_URI.'
        )
    return replace(target, options=options)


def _send(outbox: Outbox) -> None:
    target, heard, ended = _with_secrets(outbox.target()), {}, threading.Event()
    with suppress(OSError):
        os.chdir(target.cwd)
    ended.set()
    if not Sender(outbox, target, lambda topic, text: heard.update({topic: text})).run(ended):
        cause = heard.get('failing') or f'it cannot store {heard["unstored"]}'
        raise RunError(f'cannot send to {target.tracker} ({cause}). Nothing is lost.')
    say([f'Sent to {target.tracker}. {heard.get("url", "")}'.strip()])
    if 'refused' in heard:
        say([f'It has refused some records: {heard["refused"]}'])


def run(args: argparse.Namespace) -> int:
    outboxes = Outbox.all_in(args.work_dir.expanduser().absolute())
    if not outboxes:
        raise InputError(
            f'{args.work_dir} is not the work_dir of a run that had WandbHook or MLflowHook.'
        )
    for outbox in outboxes:
        _redirect(outbox, args.set)
    unsent = [each for each in outboxes if not (each.is_caught_up() and each.progress().closed)]
    for outbox in unsent:
        _send(outbox)
    if not unsent:
        say(['All was sent already.'])
    return 0
