"""The figures that rules reason from."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from statistics import median_low
from typing import Any

from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.lines import Lines, LoopAt, call_of, depth_of, is_on, line_of, scaled_to
from runner_pkg.analysis.timeline import Call, RankTimeline, Site, Stack

WAITING = 'waiting_for_ranks'
# Work that one rank does for all, or that all must finish before any goes on.
SHARED = ('checkpoint', 'validation')
COMPUTE = ('forward', 'backward', 'optimizer')
LEAST_SAVING_S = 0.05
PAGES_PER_MB, FAULT_S = 256, 4e-6  # a fault takes no longer, even in a virtual machine


def own_work(seconds: Mapping[str, float]) -> dict[str, float]:
    """The phases of one rank that no other rank decides."""
    return {name: s for name, s in seconds.items() if name not in (WAITING, *SHARED)}


class Evidence:
    """What a run has recorded, as a rule gets it.

    `steady` leaves out the first step, which is one-off. `train_s` is the whole, first included.
    With many ranks `steady` is what a typical rank spends. What one rank spends beyond that is the
    straggler rule's.
    """

    def __init__(self, ranks: list[RankTimeline]) -> None:
        self.ranks, self.first = ranks, ranks[0]
        self.facts, self.inside = self.first.facts, self.first.inside
        self.lines = Lines(self.inside.stacks)
        self.steps: int = self.first.steps - 1
        self.train_s: float = sum(self.first.train.values())
        self.on_cpu: bool = self.first.device == 'cpu'
        self.cores: float = self.facts.cores / self.facts.local_ranks
        self.steady: dict[str, float] = {}
        for name in dict.fromkeys(name for rank in ranks for name in rank.steady):
            each = [rank.steady.get(name, 0.0) for rank in ranks]
            self.steady[name] = max(each) if name in SHARED else median_low(each)

    def seconds(self, *names: str) -> float:
        """The steady time of these phases together."""
        return sum(self.steady.get(name, 0.0) for name in names)

    def stacks(self, phase: str) -> list[Stack]:
        """The sampled ones, whose seconds add up to the host's time in that phase."""
        steady = self.on_cpu and phase != 'startup'
        seconds = (self.steady if steady else self.first.totals).get(phase, 0.0)
        seconds -= min(seconds, self.first.one_off.get(phase, 0.0))
        sampled = [each for each in self.inside.stacks if each.phase == phase]
        # On a device only the samples say how much of the host's time was not the first step's.
        return scaled_to(seconds, sampled) if steady or phase == 'startup' else sampled

    @property
    def batch_size(self) -> int | None:
        return self.facts.batch_size or (self.inside.step.batch_size if self.inside.step else None)

    @property
    def stepping_s(self) -> float:
        """The steady time, less validation and checkpoints."""
        return sum(seconds for name, seconds in self.steady.items() if name not in SHARED)

    @property
    def busy_s(self) -> float:
        """How much of `stepping_s` the device worked."""
        return min(self.stepping_s, self.inside.step.busy_s * self.steps if self.inside.step else 0)

    def with_the_first(self, steady_s: float) -> float:
        """A cost over the steady steps, plus what the first step paid of it too."""
        first_step_s = self.train_s - sum(self.first.steady.values())
        return steady_s + max(0.0, min(first_step_s, steady_s / self.steps))

    def exposed_s(self, host_s: float) -> float:
        """What the run would gain from that much less on the host, where a device may hide it."""
        if self.on_cpu:
            return host_s
        return min(host_s, self.stepping_s - self.busy_s) if self.inside.step else 0.0

    @cached_property
    def waiting_lines(self) -> set[tuple[str, int]]:
        """The lines that wait for the device, and so seem to take its time."""
        calls = self.inside.step.calls if self.inside.step else []
        sites = [each.site for each in calls if each.wait]
        sites += [s.site for s in self.inside.stacks if s.site.call.endswith('synchronize')]
        return {(line.file, line.line) for site in sites if (line := line_of(site))}

    def waits_for_device(self, site: Site) -> bool:
        line = line_of(site)
        return line is not None and (line.file, line.line) in self.waiting_lines

    @property
    def queued_s(self) -> float:
        """What the model lost to waiting for a core.

        Only the main thread is seen to queue. It also waits whenever another of the model's does.
        """
        threads = self.facts.threads if self.on_cpu else 1
        return self.first.usage.queued_s * (2 - 1 / threads)

    @property
    def faulting_s(self) -> float:
        """What the steps lost to being given memory again that they had just freed."""
        usage, series = self.first.usage, self.first.series
        if not (self.on_cpu and self.facts.frees_memory and series):
            return 0.0
        kept_mb = max(sample.memory_mb for sample in series) - series[0].memory_mb
        # After each fork, all that the process writes to is copied once.
        forks = (self.first.passes or 0) if self.first.first_steps_s else 0
        faults = usage.page_faults - (kept_mb + forks * series[-1].memory_mb) * PAGES_PER_MB
        threads = max(1.0, usage.process_cpu_s / (usage.wall_s or 1))
        # A loader's faults may be of files that it maps, which no setting spares.
        if (data := self.first.data) and data.batches and not self.facts.workers:
            faults -= 1.2 * data.page_faults / data.batches * self.steps
        return max(0.0, min(usage.system_s, faults * FAULT_S)) / threads

    def forward_s(self, calls: Iterable[Call]) -> float:
        """What these calls of the watched step took in the whole run."""
        return sum(each.forward_s for each in calls) * self._steps_like_the_watched('forward')

    def backward_s(self, calls: Iterable[Call]) -> float:
        return sum(each.backward_s for each in calls) * self._steps_like_the_watched('backward')

    def whole_run_s(self, forward_s: float, backward_s: float) -> float:
        """What so many seconds of the watched step come to in all steps."""
        # Other steps may well have been slower than the watched one, as by page faults.
        forward, backward = (self._steps_like_the_watched(p, 1.5) for p in ('forward', 'backward'))
        return forward_s * forward + backward_s * backward

    def validation_s(self, lines: Iterable[tuple[str, int]]) -> float:
        """What these lines take of it. On a device, samples do not show that."""
        wanted = set(lines) if self.on_cpu else set()
        return sum(each.seconds for each in self.stacks('validation') if is_on(each.site, wanted))

    def carried_by(self, at: LoopAt) -> str | None:
        """What a turn of that loop takes from the one before: '' for nothing, None if not known."""
        step = self.inside.step
        sites = [stack.site for stack in self.inside.stacks]
        sites += [call.site for call in (step.calls if step else ())]
        below = (f for site in sites if (depth := depth_of(at, site)) for f in site.frames[depth:])
        found = at.loop.carried or next((frame.keeps for frame in below if frame.keeps), '')
        if not found and step and (at.file, at.loop.first) in step.recurrences:
            return 'a tensor'
        return found or at.loop.carried

    def if_mended(self, spent_s: float, left: float) -> tuple[float, float, float]:
        """The low, likely and high saving from changing code, which usually leaves `left` of it.

        A change may do half as well, or remove it all. The larger it is, the more of the rest goes
        with it: cold caches, freeing its memory and collecting its objects.
        """
        likely_s = (1 - left) * spent_s
        most_s = min(spent_s, 2 * likely_s)
        share = min(1.0, most_s / self.train_s)
        rest_s = (1 - share) * self.train_s
        return 0.5 * likely_s, likely_s, most_s + (0.15 + 0.6 * share**2) * rest_s

    def _steps_like_the_watched(self, phase: str, most: float = 1.0) -> float:
        """A watched step runs slower on the CPU, so there it only gives shares."""
        watched_s = getattr(self.inside.step, f'{phase}_s', 0.0)
        if not (watched_s and self.on_cpu):
            return self.steps
        return float(min(most * self.steps, self.seconds(phase) / watched_s))

    def finding(
        self,
        cause: str,
        where: str,
        spent_s: float,
        saving_s: tuple[float, float, float],
        summary: str,
        fix: str,
        options: Mapping[str, Any] | None = None,
        *,
        at: Site | None = None,
        changes_results: bool = False,
        whole_s: float | None = None,
    ) -> list[Finding]:
        """`saving_s` is the low, likely and high estimate. `summary` follows the share, which is of
        `whole_s`, or else of `train_s`."""
        if saving_s[1] < LEAST_SAVING_S:
            return []
        whole_s = whole_s or self.train_s
        low, likely, high = (whole_s / max(whole_s - s, 0.01 * whole_s) for s in saving_s)
        share = min(1.0, spent_s / whole_s)
        text = f'{share:.0%} of the time {summary}'
        found = Finding(cause, where, share, likely, (low, high), text, fix, dict(options or {}))
        found = replace(found, changes_results=changes_results)
        if at is None:
            return [found]
        found = replace(found, call=call_of(at) or None)
        if line := line_of(at):
            found = replace(found, file=line.file, line=line.line, code=line.code)
        return [found]


def about(seconds: float, doubt: float = 0.1) -> tuple[float, float, float]:
    """A low, likely and high estimate of a saving of `seconds`."""
    return seconds * (1 - doubt), seconds, seconds * (1 + doubt / 4)
