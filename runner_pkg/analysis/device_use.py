"""How well a run uses its device, and the findings about waits for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from runner_pkg.analysis.evidence import COMPUTE, Evidence
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.lines import line_of, place_of
from runner_pkg.analysis.rules import rule
from runner_pkg.analysis.timeline import LOOP_CODE, Site

DEVICE_IS_THE_LIMIT = 0.7
WAIT_SHARE = 0.1


@dataclass(frozen=True)
class Wait:
    """`kind` is 'sync' or 'copy'. `step_s` is how long the host waits there in a step."""

    kind: str
    where: str
    code: str
    calls: int
    step_s: float


@dataclass(frozen=True)
class DeviceUse:
    """`busy` is the share of the time for which the device worked. On the CPU only `flops_per_s`
    is known."""

    flops_per_s: float | None = None
    limit: str | None = None
    busy: float | None = None
    free_mb: float | None = None
    waits: tuple[Wait, ...] = ()
    unused: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        if self.busy is None:
            return []
        figures = [f'it worked {self.busy:.0%} of the time']
        figures += [f'at {rate(self.flops_per_s)}'] if self.flops_per_s else []
        figures += [f'with {self.free_mb:,.0f} MB free'] if self.free_mb is not None else []
        lead = (
            'The device is the limit' if self.limit == 'device' else 'The host holds the device up'
        )
        lines = [f'{lead}: {", ".join(figures)}.']
        for wait in self.waits[:5]:
            code = f': {wait.code}' if wait.code not in ('', wait.where) else ''
            what = 'A sync' if wait.kind == 'sync' else 'A blocking copy'
            lines.append(f'  {what}, {wait.calls:,} a step, in {wait.where}{code}')
        if self.waits[5:]:
            lines.append(f'  And {len(self.waits) - 5} more, which the JSON lists.')
        return [*lines, f'  Not used: {", ".join(self.unused)}.'] if self.unused else lines


def rate(flops_per_s: float) -> str:
    large = flops_per_s >= 1e12
    return f'{flops_per_s / 1e12:.3g} TFLOP/s' if large else f'{flops_per_s / 1e9:.3g} GFLOP/s'


def _waits(run: Evidence) -> list[tuple[Wait, Site]]:
    """Longest first. A watched step cannot see `synchronize`, so that comes from the samples."""
    step, found = run.inside.step, defaultdict(list)
    seen = [(c.wait, c.site, c.calls, c.host_s) for c in (step.calls if step else ()) if c.wait]
    for stack in (each for phase in (*COMPUTE, LOOP_CODE) for each in run.stacks(phase)):
        if stack.site.call.endswith('synchronize') and stack.site.frames:
            seen.append(('sync', stack.site, 1, stack.seconds / run.steps))
    for kind, site, calls, seconds in seen:
        line = line_of(site)
        if where := place_of(line) if line else site.call:
            found[kind, where, line.code if line else ''].append((site, calls, seconds))
    waits = [
        (Wait(*key, max(n for _, n, _ in each), sum(s for _, _, s in each)), each[0][0])
        for key, each in found.items()
    ]
    return sorted(waits, key=lambda pair: -pair[0].step_s)


def device_use(run: Evidence) -> DeviceUse:
    step, device = run.inside.step, run.inside.device
    if not (step and run.stepping_s):
        return DeviceUse()
    flops_per_s = step.flops * run.steps / run.stepping_s or None
    if run.on_cpu:
        return DeviceUse(flops_per_s)
    busy = run.busy_s / run.stepping_s
    total_s = sum(step.by_dtype.values())
    in_float32 = step.by_dtype.get('float32', 0.0) >= total_s / 2 and not (
        step.by_dtype.keys() & {'float16', 'bfloat16'}
    )
    unused = {
        'mixed precision': in_float32,
        'TF32': in_float32 and device is not None and device.tf32 is False,
        'pinned memory': run.facts.pinned is False,
        'room for a batch twice as large': bool(
            device and device.free_mb and device.peak_mb and device.free_mb > 1.25 * device.peak_mb
        ),
    }
    return DeviceUse(
        flops_per_s,
        limit='device' if busy >= DEVICE_IS_THE_LIMIT else 'host',
        busy=busy,
        free_mb=device.free_mb if device else None,
        waits=tuple(wait for wait, _ in _waits(run)),
        unused=tuple(name for name, is_unused in unused.items() if is_unused),
    )


@rule
def waits_for_the_device(run: Evidence) -> Iterator[Finding]:
    """`device_sync`, `blocking_copy`: the device stands idle for 10% of the time, because the host
    has waited for it, in a sync or in a copy from pageable memory.

    While the host waits it queues nothing, so afterwards the device waits for the host. With no
    wait at all, a step would take as long as the slower of the two.
    """
    waits = [] if run.on_cpu else _waits(run)
    if not waits:
        return
    waited_s = sum(wait.step_s for wait, _ in waits) * run.steps
    spent_s = run.exposed_s(waited_s)
    if spent_s >= WAIT_SHARE * run.train_s:
        cause, summary, fix = words_for([wait for wait, _ in waits])
        saving_s, (wait, site) = (0.5 * spent_s, 0.95 * spent_s, spent_s), waits[0]
        yield from run.finding(cause, wait.where, spent_s, saving_s, summary, fix, at=site)


def words_for(waits: Sequence[Wait]) -> tuple[str, str, str]:
    """The cause, summary and fix of a finding. The first wait is the longest."""
    cause, what = 'device_sync', 'a sync'
    fix = 'Keep the value on the device, and read it once in many steps.'
    if waits[0].kind == 'copy':
        cause, what = 'blocking_copy', 'a blocking copy'
        fix = 'Copy from pinned memory with non_blocking=True, or make the tensor on the device.'
    more = f' The gain needs all {len(waits)} waits gone.' if waits[1:] else ''
    summary = f'the device stands idle, since {what} in {waits[0].where} holds the host back.'
    return cause, summary, fix + more
