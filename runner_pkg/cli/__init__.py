"""The `runner-pkg` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from runner_pkg import __version__
from runner_pkg.errors import InputError, RunError
from runner_pkg.logs.redact import redact_text

COMMANDS = {
    'init': 'write a small starter project',
    'train': 'train from a config',
    'test': 'evaluate a checkpoint',
    'predict': "write a checkpoint's outputs for unlabelled data",
    'explain': 'replay a run that failed or diverged, and say why it did',
    'diagnose': 'run any training script, and say why it is slow',
    'profile': 'ask a running job to profile its next steps',
    'time': 'time the model and the loader apart',
    'verify': 'measure whether a changed script is faster, and trains the same',
    'tune': 'try the suggested speed-ups and keep those that win',
    'report': "write a run's diagnosis, or the curves of many runs, as one HTML file",
    'compare': 'show what changed between two runs',
    'runs': 'list many runs, with their settings and metrics',
    'sync': 'send to W&B or MLflow what a run could not',
    'analyze': 'summarise, compare or merge profiler traces',
    'drill': 'prove that a config resumes bit for bit',
    'merge': 'merge a sharded checkpoint into one ordinary file',
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives status 2, and a run that cannot go on status 1."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog='runner-pkg')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + '.')
        # Only the chosen command is imported: most of the others would load torch.
        if words[:1] == [name]:
            module = import_module(f'{__name__}.{name}')
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        return int(args.run(args))
    except (InputError, RunError) as error:
        lines = [f'error: {error}', *getattr(error, '__notes__', ())]
        print(redact_text('\n'.join(lines)), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        if _reader_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f'error: {error.filename or "A write failed"}: {error.strerror}.', file=sys.stderr)
        return 1


def _reader_left() -> bool:
    """Whether standard output is a pipe that nobody reads any more, as after `| head`."""
    try:
        print(flush=True)
    except BrokenPipeError:
        return True
    return False
