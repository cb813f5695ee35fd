"""The page: a heading, the findings, and then the evidence."""

from runner_pkg.analysis.diagnosis import LEAST_STEPS, Diagnosis
from runner_pkg.analysis.report import lines, times
from runner_pkg.analysis.report.curves import curves
from runner_pkg.analysis.report.failure import failure
from runner_pkg.analysis.report.findings import card
from runner_pkg.analysis.report.markup import Html, document, duration, heading, note, section, tag
from runner_pkg.analysis.report.media import samples
from runner_pkg.analysis.report.newest_trace import trace_sections
from runner_pkg.analysis.report.restarts import restarts
from runner_pkg.analysis.restarts import whole_run
from runner_pkg.analysis.run import Run
from runner_pkg.logs.failure import Failure


def render(run: Run, found: Diagnosis, failed: Failure | None = None) -> str:
    """`failed` stands in for the failure that the run has saved."""
    name = _name_of(run)
    return document(
        name,
        _heading(name, run, found),
        failure(failed or Failure.read(run.folder)),
        _findings(found),
        Html('') if run.ranks[0].facts.script else curves(run.records()),
        restarts(whole_run(run)),
        times.phases(found),
        lines.costly(found),
        lines.device(found),
        times.over_the_run(run),
        samples(run.media()),
        times.layers(found),
        times.ranks(run),
        *trace_sections(run.folder, script=run.ranks[0].facts.script),
    )


def _name_of(run: Run) -> str:
    """Its work_dir, and its experiment or config where that is called otherwise."""
    folder = run.folder.resolve()
    given = run.info.name.removesuffix(folder.name).rstrip('_') if run.info else ''
    return ': '.join(dict.fromkeys(filter(None, [folder.parent.name, given])))


def _heading(name: str, run: Run, found: Diagnosis) -> Html:
    first, startup_s = run.ranks[0], found.phases['startup']
    figures = {
        'Steps': f'{found.steps + found.profiled_steps:,}',
        'Training': duration(found.train_s) if found.steps else 'not measured',
        'Per step': duration(found.train_s / found.steps) if found.steps else 'not measured',
        'Start-up': duration(startup_s) if startup_s else 'not measured',
        'Processes': f'{first.world_size:,} on {first.device}',
    }
    return heading(figures, name, tag('span', found.state, class_='state', data_state=found.state))


def _findings(found: Diagnosis) -> Html:
    cards = [card(finding) for finding in found.findings]
    cards += [tag('article', tag('h3', trend.summary)) for trend in found.trends]
    if not found.steps:
        cards.append(note(found.lines()[0]))
    elif found.steps < LEAST_STEPS:
        cards.append(note('The run has too few steps to judge.'))
    elif not found.findings:
        clear = 'healthy' if found.examined and not found.trends else ''
        cards.insert(0, tag('article', tag('h3', found.all_clear()[0]), class_=clear))
    if found.not_measured:
        cards.append(note(f'Not measured: {"; ".join(found.not_measured)}.'))
    return section('Findings', *cards, *map(note, found.failed_rules))
