"""Write the pages of docs/reference/ that come from the code. A test keeps them current.

python tools/reference.py
"""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from runner_pkg import Runner, hooks
from runner_pkg.analysis.rules import RULES
from runner_pkg.cli import COMMANDS
from runner_pkg.config.sections import SECTIONS

FOLDER = Path(__file__).parents[1] / 'docs/reference'

# By the names that users import them under, each with the members to show.
API = {
    'runner_pkg:Runner': (
        'from_cfg current train val test predict halt log log_image log_text log_table '
        'register_hook unregister_hook call_hook register_state request_save save_checkpoint '
        'load_checkpoint resume model loss optim_wrapper param_schedulers train_loop val_loop '
        'test_loop visualizer iter epoch max_iters max_epochs by_epoch history'
    ),
    'runner_pkg:load_config': '',
    'runner_pkg:diagnose': '',
    'runner_pkg:ConfigError': '',
    'runner_pkg.hooks:Hook': '',
    'runner_pkg.loops:PlainStep': 'losses train update evaluate on_device',
    'runner_pkg.loops:ModelStep': '',
    'runner_pkg.loops:Evaluated': '',
    'runner_pkg.evaluation:Accuracy': '',
    'runner_pkg.evaluation:TopN': '',
    'runner_pkg.evaluation:TorchMetric': '',
    'runner_pkg.logs.sinks:Sink': 'open rewind write write_number write_media flush close',
    'runner_pkg.state.saving:SaveRequest': '',
    'runner_pkg.analysis:rule': '',
    'runner_pkg.analysis:about': '',
    'runner_pkg.analysis:Evidence': 'seconds stacks finding',
    'runner_pkg.analysis.traces.analyze:analyze': '',
    'runner_pkg.analysis.traces.summary:summarize': '',
    'runner_pkg.testing:RunnerTestCase': 'build_runner setup_dist_env clear_work_dir',
}
# Each format, the page that explains it, and the types of its records, outermost first.
FORMATS = {
    'Checkpoints': (
        'checkpoints.md#what-a-checkpoint-holds',
        'state.layout:Checkpoint Meta OurEntry',
    ),
    '`run.json`': ('logging.md#the-run-folder', 'logs.run_info:RunInfo'),
    '`diagnosis.json`': (
        'diagnosis.md#diagnosisjson',
        'analysis.diagnosis:Diagnosis Finding CostlyLine LayerTime RankPhases',
    ),
    '`failure.json`': ('failures.md#failurejson', 'logs.failure:Failure'),
    '`timeline/rankN.json`': ('diagnosis.md#the-timeline', 'analysis.timeline:RankTimeline Sample'),
    '`analyze --json`': (
        'profiling.md#figures-of-a-trace',
        'analysis.traces.analyze:Analysis Breakdown',
    ),
    '`analyze --vs --json`': (
        'profiling.md#comparing-two-traces',
        'analysis.traces.changes:Change Figures Pair',
    ),
}


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ['---'] * len(titles), *rows]
    return '\n'.join(
        f'| {" | ".join(cell.replace("|", chr(92) + "|") for cell in line)} |' for line in lines
    )


def definition_of(thing: Any) -> Any:
    """Its source as a tree, so that types read as they were written, in every Python."""
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def parts_of(thing: Any) -> tuple[list[str], dict[str, str]]:
    """The paragraphs of a docstring, and the text of its sections, such as Args."""
    text, *rest = re.split(r'\n\n(Args|Returns|Raises|Example):\n', inspect.cleandoc(thing.__doc__))
    sections = dict(zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True))
    return [' '.join(paragraph.split()) for paragraph in text.split('\n\n')], sections


def entries_in(section: str) -> list[tuple[list[str], str]]:
    entries = (' '.join(entry.split()).split(': ', 1) for entry in re.split(r'\n(?=\S)', section))
    return [(names.split(', '), text) for names, text in entries]


def defaults_of(thing: Any) -> dict[str, str]:
    """Each argument as `name`, or as `name=default`."""
    shown = {}
    for name, parameter in inspect.signature(thing).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            shown[name] = f'**{name}'
        elif (
            default is parameter.empty or dataclasses.is_dataclass(default) or '<' in repr(default)
        ):
            shown[name] = name
        else:
            shown[name] = f'{name}={default!r}'
    return shown


def described(thing: Any, *, with_arguments: bool = True) -> Iterator[str]:
    paragraphs, sections = parts_of(thing)
    yield from paragraphs
    if 'Args' in sections and with_arguments:
        defaults = defaults_of(thing)
        rows = (
            [', '.join(f'`{defaults[name]}`' for name in names), text]
            for names, text in entries_in(sections['Args'])
        )
        yield table(('Argument', 'Meaning'), rows)
    if 'Returns' in sections:
        yield f'**Returns:** {" ".join(sections["Returns"].split())}'
    for (error,), text in entries_in(sections['Raises']) if 'Raises' in sections else ():
        yield f'**Raises** `{error}`: {text}'
    if 'Example' in sections:
        yield '```python\n{}\n```'.format(re.sub(r'(?m)^(>>>|\.\.\.) ?', '', sections['Example']))


def signature_of(function: Any) -> str:
    tree = definition_of(function)
    arguments = re.sub(r'^(self|cls)(, )?', '', ast.unparse(tree.args))
    return f'`{tree.name}({arguments}) -> {ast.unparse(tree.returns)}`'


def api() -> Iterator[str]:
    yield '# Python API'
    yield (
        'The hooks have [their own page](hooks.md), and so do the [arguments of `Runner`](keys.md).'
    )
    for path, members in API.items():
        thing, (module, name) = resolve_name(path), path.split(':')
        yield f'## {name}'
        yield f'`from {module} import {name}`'
        if not inspect.isclass(thing):
            yield signature_of(thing)
        yield from described(thing, with_arguments=thing is not Runner)
        for member in members.split():
            value = inspect.getattr_static(thing, member)
            getter = getattr(value, 'fget', None) or getattr(value, 'func', None)
            yield f'### {name}.{member}'
            if getter is None:
                yield signature_of(getattr(thing, member))
            yield from described(getter or getattr(thing, member))


def keys() -> Iterator[str]:
    yield '# Config keys'
    yield (
        'Each is a top-level name in a config file, and an argument of '
        '[`Runner`](api.md#runner). An object may stand for any `dict(type=...)`. '
        '[Configs](configs.md) has the rules for files.'
    )
    rows = (
        [', '.join(f'`{name}`' for name in names), text]
        for names, text in entries_in(parts_of(Runner)[1]['Args'])
        if names != ['cfg']
    )
    yield table(('Key', 'Meaning'), rows)
    for key, section in SECTIONS.items():
        yield f'## {key}'
        yield from described(section)


def hook_classes() -> Iterator[str]:
    yield '# Hooks'
    yield (
        "Name one in `custom_hooks`, as in `dict(type='EMAHook', momentum=0.001)`. Each also "
        'takes a `priority`. [Configs](configs.md#hooks) has the rules that they share.'
    )
    for name in sorted(set(hooks.__all__) - {'Hook'}, key=str.lower):
        hook = getattr(hooks, name)
        yield f'## {name}'
        yield from described(hook)
        yield f'Its priority is `{hook.priority}`.'


def commands() -> Iterator[str]:
    yield '# Commands'
    yield (
        '`python -m runner_pkg` is the same program as `runner-pkg`. The exit status is 0 for '
        'success, 1 for a failed run, 2 for bad input, and 128 plus the number of a signal.'
    )
    for name, summary in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f'runner_pkg.cli.{name}').add_arguments(parser)
        yield f'## runner-pkg {name}'
        yield f'{summary[0].upper()}{summary[1:]}.'
        shown = (action for action in parser._actions if action.help != argparse.SUPPRESS)
        yield table(('Argument', 'Meaning'), map(_argument_row, shown))


def _argument_row(action: argparse.Action) -> list[str]:
    value = str(action.metavar or action.dest.upper())
    if action.choices:
        value = '|'.join(map(str, action.choices))
    forms: dict[object, str] = {
        0: '',
        '?': f'[{value}]',
        '*': f'[{value} ...]',
        '+': f'{value} ...',
    }
    words = f'{", ".join(action.option_strings)} {forms.get(action.nargs, value)}'.strip()
    return [f'`{words}`', (action.help or '') % vars(action)]


def findings() -> Iterator[str]:
    import_module('runner_pkg.analysis.diagnosis')  # which registers the rules
    yield '# Findings'
    yield (
        'These are the values of `cause` in a diagnosis, and when each is listed. A setting '
        'that a finding suggests is in its `cfg_options`. [The '
        'diagnosis](diagnosis.md#findings) says how gains are estimated, and '
        '[profiling](profiling.md#findings-in-a-trace) has the findings in a trace.'
    )
    ours = (rule for name, rule in RULES.items() if name.startswith('runner_pkg.'))
    entries = (text.split(': ', 1) for rule in ours for text in parts_of(rule)[0] if text[0] == '`')
    rows = ([causes, text[0].upper() + text[1:]] for causes, text in entries)
    yield table(('`cause`', 'Listed when'), sorted(rows, key=lambda row: row[0]))


def formats() -> Iterator[str]:
    yield '# File formats'
    yield (
        'These are the fields of the files and of the JSON that commands print. Each has a '
        'version, in `format`. A later release opens what an earlier one has stored, and may '
        'add keys.'
    )
    for title, (page, types) in FORMATS.items():
        module, names = types.split(':')
        yield f'## {title}'
        yield f'[What the values mean]({page}).'
        for name in names.split():
            record = resolve_name(f'runner_pkg.{module}:{name}')
            fields = (
                node for node in definition_of(record).body if isinstance(node, ast.AnnAssign)
            )
            rows = (
                [f'`{ast.unparse(f.target)}`', f'`{ast.unparse(f.annotation)}`'] for f in fields
            )
            yield table((f'In `{name}`', 'Type'), rows)


def pages() -> dict[Path, str]:
    makers = {
        'api': api,
        'keys': keys,
        'hooks': hook_classes,
        'commands': commands,
        'findings': findings,
        'formats': formats,
    }
    remark = '<!-- Made from the code by `make reference`. Edit the docstrings, not this file. -->'
    return {
        FOLDER / f'{name}.md': '\n\n'.join([*make(), remark]) + '\n'
        for name, make in makers.items()
    }


if __name__ == '__main__':
    for path, text in pages().items():
        path.write_text(text, encoding='utf-8')
