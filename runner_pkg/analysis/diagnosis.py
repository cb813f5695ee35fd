"""From a run's timelines to where its time went, and what to do about it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from runner_pkg.analysis import (
    data_rules,
    flow_rules,
    line_rules,
    loop_rules,
    rank_rules,
    step_rules,
    time_rules,
    trends,
)
from runner_pkg.analysis.costly_lines import CostlyLine, costly_lines, summary_of
from runner_pkg.analysis.device_use import DeviceUse, device_use, rate
from runner_pkg.analysis.evidence import COMPUTE, Evidence
from runner_pkg.analysis.finding import Finding, counted, worth_listing
from runner_pkg.analysis.for_code import in_code
from runner_pkg.analysis.rules import RULES, apply_rules
from runner_pkg.analysis.run import Run
from runner_pkg.analysis.timeline import RankTimeline
from runner_pkg.files import OUR_JSON, make_way, write_json
from runner_pkg.timer import HOOK

# Importing these modules registers their rules.
_REGISTERED = data_rules, flow_rules, line_rules, loop_rules, rank_rules, step_rules, time_rules
FORMAT = 1
LEAST_STEPS = 4
CROWDED_SHARE = 0.25
# The causes by which a run keeps its own main thread waiting for a core.
_CROWDING_CAUSES = ('thread_contention', 'data_loading', 'checkpoint')
PHASES = (
    *('startup', 'loader_start', 'data_wait', 'forward', 'backward', 'optimizer'),
    *('validation', 'checkpoint', 'garbage_collection', 'waiting_for_ranks', 'other'),
)
_LABELS = {
    'startup': 'start-up',
    'checkpoint': 'checkpoints',
    'other': 'remainder',
    'loop_code': 'code between steps',
    'to_device': 'copy to device',
}


def label(phase: str) -> str:
    if phase.startswith(HOOK):
        return phase.removeprefix(HOOK)
    return _LABELS.get(phase, phase.replace('_', ' '))


def phases_of(timeline: RankTimeline, *, steady: bool = False) -> dict[str, float | None]:
    """Seconds for each phase. None means not measured, or that the phase never ran."""
    seconds = dict(timeline.steady if steady else timeline.train)
    if 'backward' not in timeline.totals and 'forward' in seconds:
        seconds['forward+backward'] = seconds.pop('forward')  # the model calls backward itself
    return {**dict.fromkeys(PHASES), **seconds}


@dataclass(frozen=True)
class LayerTime:
    name: str
    share: float
    step_s: float
    type: str = ''

    @property
    def title(self) -> str:
        return f'{self.name} ({self.type})' if self.type not in ('', self.name) else self.name


@dataclass(frozen=True)
class RankPhases:
    rank: int
    phases: dict[str, float | None]


@dataclass(frozen=True)
class Diagnosis:
    """`phases` are rank 0's, less profiled steps. Without start-up they add up to `train_s`."""

    state: str
    clock: str
    steps: int
    profiled_steps: int
    profiled_s: float
    train_s: float
    first_step_s: float
    phases: dict[str, float | None]
    findings: list[Finding]
    modules: list[LayerTime]
    trends: list[trends.Trend]
    ranks: list[RankPhases]
    not_measured: list[str]
    failed_rules: list[str]
    costly_lines: list[CostlyLine]
    device: DeviceUse
    examined: list[str]
    queued_share: float = 0.0  # of the time, for which the main thread waited for a core

    def save(self, *folders: Path) -> None:
        for folder in folders:
            make_way(folder / 'diagnosis.json', OUR_JSON)
            write_json(folder / 'diagnosis.json', self.to_json(), indent=True)

    def to_json(self) -> dict[str, Any]:
        return {'format': FORMAT, **asdict(self)}

    def lines(self) -> list[str]:
        if not self.steps or not self.train_s:
            profiled = ' outside a profiler' if self.profiled_steps else ''
            return [f'No step has run{profiled}, so there is no diagnosis.']
        shares = {
            label(name): seconds / self.train_s
            for name, seconds in self.phases.items()
            if seconds and name != 'startup'
        }
        largest = sorted(shares.items(), key=lambda item: -item[1])[:6]
        startup = self.phases['startup']
        lines = [
            f'{counted(self.steps, "step")} '
            f'in {self.train_s:.1f} s ({self.clock} clock)'
            + (f', after {startup:.1f} s of start-up' if startup else '')
            + (f', and {self.profiled_steps:,} profiled steps' if self.profiled_steps else '')
            + ':',
            '  ' + ', '.join(f'{name} {share:.0%}' for name, share in largest if share >= 0.005),
        ]
        for index, finding in enumerate(self.findings[:3]):
            is_another_fix = index and self.findings[index - 1].summary == finding.summary
            text = finding.lines()
            lines += text[1 + bool(finding.source) :] if is_another_fix else text
        lines += [trend.summary for trend in self.trends]
        if not self.findings:
            lines += self.all_clear()
        is_explained = any(each.cause in _CROWDING_CAUSES for each in self.findings)
        if self.queued_share >= CROWDED_SHARE and not is_explained:
            lines.append(
                f'The run waited for a free core for {self.queued_share:.0%} of the time. If other '
                'programs use this machine, that slows it and spoils these figures.'
            )
        lines += self.device.lines()
        if self.not_measured:
            lines.append(f'Not measured: {"; ".join(self.not_measured)}.')
        return lines

    def all_clear(self) -> list[str]:
        """With no finding: what was looked at, and where the time goes."""
        if self.steps < LEAST_STEPS:
            return ['That is too few steps to judge.']
        if not self.examined:
            return ['Nothing could be examined.']
        lines = [f'No bottleneck found in what was examined: {", ".join(self.examined)}.']
        model_s = sum(s or 0 for name, s in self.phases.items() if name.startswith(COMPUTE))
        if model_s < self.train_s / 2:
            lines[0] += ' One-off costs and small gains do not count.'
        lines += summary_of(self.costly_lines)
        if hot := [each for each in self.modules[:3] if each.share >= 0.01]:
            layers = ', '.join(f'{each.title} {each.share:.0%}' for each in hot)
            flops = self.device.flops_per_s
            speed = f' The model runs at {rate(flops)}.' if flops and not self.device.limit else ''
            lines.append(f'  The busiest layers: {layers}.{speed}')
        return lines


def _examined(first: RankTimeline) -> list[str]:
    inside, data = first.inside, first.data
    seen = {
        'the phases': True,
        'their lines': bool(inside.stacks),
        "loader workers' lines": bool(data and data.stacks),
        'the calls of a step': inside.step is not None,
        'the optimizer': inside.optimizer is not None,
    }
    return [name for name, was_seen in seen.items() if was_seen]


def diagnose(run: Run) -> Diagnosis:
    first = run.ranks[0]
    evidence = Evidence(run.ranks)
    unseen = list(first.unseen)
    device_untimed = first.device != 'cpu' and first.clock == 'host'
    if device_untimed:
        unseen.append(f'time on the {first.device} device, so there are no findings')
    if first.facts.sharded:
        unseen.append('communication, which FSDP spreads through forward and backward')
    if len(run.ranks) < first.world_size:
        unseen.append(f'{first.world_size - len(run.ranks)} ranks, whose files are elsewhere')
    judged = not device_untimed and first.steps >= LEAST_STEPS
    findings, failed_rules = apply_rules(evidence) if judged else ([], [])
    # `report` imports none of the user's code, so it takes what their rules found in the run.
    saved = [each for each in run.saved_findings() if not each.rule.startswith('runner_pkg.')]
    findings += [each for each in saved if each.rule and each.rule not in RULES]
    if first.facts.script:
        findings = list(map(in_code, findings))
    elif not first.facts.has_config_file:
        findings = [replace(finding, has_config_file=False) for finding in findings]
    train_s = evidence.train_s
    classes, memory = first.inside.classes, first.data.worker_memory if first.data else []
    found = trends.find(first.series, first.inside.holders)
    found += trends.of_workers(memory, first.inside.copied_by_workers)
    phases = phases_of(first)
    phases['startup'] = first.totals.get('startup')
    layers = sorted(first.layers.items(), key=lambda item: -item[1])[:20]
    # Probed steps run a little slower, so layers share out the time that the model really took.
    model_s = sum(first.steady.get(name, 0.0) for name in ('forward', 'backward'))
    scale = min(first.steps, model_s / (sum(first.layers.values()) or 1)) / (train_s or 1)
    return Diagnosis(
        state=run.state,
        clock=first.clock,
        steps=first.steps,
        profiled_steps=first.profiled_steps,
        profiled_s=first.profiled_s,
        train_s=train_s,
        first_step_s=train_s - sum(first.steady.values()),
        phases=phases,
        findings=worth_listing(findings),
        modules=[LayerTime(name, s * scale, s, classes.get(name, '')) for name, s in layers],
        trends=[each for each in found if not device_untimed or each.kind != 'step_time'],
        ranks=[RankPhases(each.rank, phases_of(each)) for each in run.ranks],
        not_measured=unseen,
        failed_rules=failed_rules,
        costly_lines=costly_lines(evidence) if judged else [],
        device=device_use(evidence) if judged else DeviceUse(),
        examined=_examined(first) if judged else [],
        queued_share=min(1.0, first.usage.queued_s / (first.usage.wall_s or 1)),
    )
