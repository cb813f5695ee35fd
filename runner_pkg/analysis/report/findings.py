"""A finding on a page."""

from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.report.markup import Html, tag


def card(finding: Finding) -> Html:
    low, high = finding.speedup_range
    gain = tag('b', f'{finding.speedup:.2f}×'), f'expected, {low:.2f} to {high:.2f}'
    source = [tag('pre', finding.source)] if finding.source else []
    text = [tag('h3', finding.summary), *source, tag('p', finding.advice)]
    if finding.cfg_options:
        text.append(tag('pre', finding.flags))
    return tag('article', tag('div', *gain, class_='gain'), tag('div', *text))
