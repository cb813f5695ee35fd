"""Whether two trainings are the same, from the gaps between their steps.

How large rounding can get depends on the model, so it is measured: A follows its own recording,
with its weights moved by a few last bits. A gap that this explains is rounding.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from runner_pkg.cli.harness.plan import FLOAT32_EPSILON, Gap, Observed
from runner_pkg.cli.harness.runs import Finished, Harness, Job, TrialFailed
from runner_pkg.errors import a_few

# What is rounding in float32 with no more proof, as a share of the value's size.
TOLERANCES = {'loss': 1e-5, 'gradient': 1e-4, 'update': 5e-5, 'buffer': 1e-4, 'batch': 1e-4}
JITTER = 16 * FLOAT32_EPSILON
TIMES_THE_NOISE, ONLY_NOISE = 2, 0.1
MOST_NOISE = 0.05  # of the loss, beyond which nothing could be told from rounding
_ORDER = ('loss', 'gradient', 'buffer', 'update')
_Key = tuple[int, str, str]


@dataclass(frozen=True)
class Difference:
    """`size` is the norm of the difference, and `relative` that over the norm of A's value."""

    step: int
    what: str
    name: str
    size: float | None
    relative: float | None
    note: str | None = None

    def __str__(self) -> str:
        thing = 'the loss' if self.what == 'loss' else f'the {self.what}'
        thing += '' if self.what == 'loss' or not self.name else f' of {self.name}'
        thing = thing.replace('the batch of ', '')
        if self.size is None:
            return f'{thing} at step {self.step}: {self.note}'
        share = f', or {self.relative:.2g} of its size' if self.relative else ''
        note = f'; {self.note}' if self.note else ''
        return f'{thing} at step {self.step}, by {self.size:.3g}{share}{note}'


@dataclass(frozen=True)
class Verdict:
    verdict: str  # 'identical', 'close', 'different' or 'unknown'
    reason: str
    first_difference: Difference | None = None

    @property
    def is_the_same(self) -> bool:
        return self.verdict in ('identical', 'close')


def _difference(gap: Gap) -> Difference:
    what = {'buffer': 'update', 'input': 'batch'}.get(gap.what, gap.what)
    relative = gap.error / gap.size if gap.error and gap.size else None
    return Difference(gap.step, what, gap.name, gap.error, relative, gap.note or None)


def _key(gap: Gap) -> _Key:
    return gap.step, gap.what, gap.name


def _deciding(gaps: Iterable[Gap]) -> list[Gap]:
    found = [gap for gap in gaps if gap.what in _ORDER]
    return sorted(found, key=lambda gap: (gap.step, _ORDER.index(gap.what)))


class _Noise:
    """The gaps of A against itself: at the same step, and in a usual one."""

    def __init__(self, gaps: Iterable[Gap] = (), steps: int = 1) -> None:
        self._at: defaultdict[_Key, float] = defaultdict(float)
        for gap in gaps:
            if gap.what != 'update':  # which follows from the same numbers in both runs
                self._at[_key(gap)] = max(self._at[_key(gap)], gap.error or 0.0)
        self._usual = {
            (what, name): median(self._at[step, what, name] for step in range(1, steps + 1))
            for what, name in {key[1:] for key in self._at}
        }

    def of(self, gap: Gap) -> float:
        return max(self._at[_key(gap)], self._usual.get((gap.what, gap.name), 0.0))


class Judge:
    """Holds trainings against one recording of A."""

    def __init__(
        self,
        harness: Harness,
        job: Job,
        steps: int | None,
        seconds: float,
        *,
        without_autocast: bool = False,
    ) -> None:
        self._harness, self._job, self._without_autocast = harness, job, without_autocast
        self._run = partial(harness.run, without_autocast=without_autocast)
        limit = {'steps': steps} if steps else {'seconds': seconds}
        self._recording = self._run('A', job, records=True, **limit)
        self.observed: Observed = self._recording.observed
        self._again: Finished | None = None
        self._jittered: Finished | None = None

    def _follow(self, name: str, job: Job, *, jitters: bool = False) -> Finished:
        """If A came to its own end, one step more shows whether the other does."""
        steps = self.observed.steps + (not self.observed.was_stopped)
        jitter = max(JITTER, self.observed.epsilon / 4) * jitters
        follows = str(self._recording.folder)
        return self._run(name, job, steps=steps, follows=follows, jitter=jitter)

    def _is_beyond(self, gap: Gap, noise: _Noise) -> bool:
        tolerance = TOLERANCES.get(gap.what, TOLERANCES['batch'])
        if gap.what != 'update' and self.observed.epsilon > FLOAT32_EPSILON:
            tolerance = max(tolerance, 2 * self.observed.epsilon)
        allowed = tolerance * gap.size + gap.floor + TIMES_THE_NOISE * noise.of(gap)
        if gap.what == 'gradient' and noise.of(gap) > ONLY_NOISE * gap.size:
            # It should be zero, as for a bias before a BatchNorm, so its size is no measure.
            allowed += tolerance * gap.floor / FLOAT32_EPSILON
        return gap.error is None or gap.error > allowed

    def _beyond(self, run: Finished, noise: _Noise) -> list[Gap]:
        return [gap for gap in _deciding(run.gaps) if self._is_beyond(gap, noise)]

    def _other_length(self, run: Finished) -> Gap | None:
        mine, theirs = self.observed.steps, run.observed.steps
        if mine == theirs:
            return None
        note = f'{"A" if mine < theirs else "B"} has ended, and the other goes on'
        return Gap(min(mine, theirs) + 1, 'update', '', None, note=note)

    def verdict_on(self, job: Job) -> Verdict:
        run = self._follow('B', job)
        if run.observed.mismatch:
            return Verdict('unknown', run.observed.mismatch)
        suspects, other_length = self._beyond(run, _Noise()), self._other_length(run)
        if (suspects or other_length) and (doubt := self._why_a_cannot_be_followed()):
            return Verdict('unknown', doubt)
        if suspects and not self._is_plain(suspects[0]):
            self._jittered = self._jittered or self._follow('A', self._job, jitters=True)
            if self._is_too_sensitive(self._jittered):
                return Verdict('unknown', "Rounding moves A's own loss too far to judge by.")
            assert self._again is not None
            noise = _Noise([*self._again.gaps, *self._jittered.gaps], self.observed.steps)
            suspects = self._that_recur(job, self._beyond(run, noise), noise)
        if suspects or other_length:
            return self._different(run, next(iter(suspects), other_length))
        gaps, steps = _deciding(run.gaps), f'all {self.observed.steps:,} steps'
        if not gaps:
            return Verdict('identical', f'Losses, gradients and updates are bit-equal in {steps}.')
        reason = f'Losses, gradients and updates differ only by rounding in {steps}.'
        close = Verdict('close', reason, _difference(gaps[0]))
        return close if self.observed.epsilon == FLOAT32_EPSILON else self._in_float32(job, close)

    def _in_float32(self, job: Job, close: Verdict) -> Verdict:
        """Half precision rounds by about 1%, which would hide a small mistake."""
        with suppress(TrialFailed):  # as for lack of memory
            if not self._without_autocast:
                judge = Judge(
                    self._harness, self._job, self.observed.steps, 0, without_autocast=True
                )
                if judge.observed.epsilon == FLOAT32_EPSILON:
                    found = judge.verdict_on(job)
                    reason = f'{found.reason} That is with autocast turned off in both.'
                    return close if found.is_the_same else replace(found, reason=reason)
        rounding = (
            f'That is the rounding of {self.observed.precision}, which can hide a few percent.'
        )
        return replace(close, reason=f'{close.reason} {rounding}')

    def _is_plain(self, gap: Gap) -> bool:
        """Whether no rounding could explain it."""
        is_far = gap.what == 'loss' and (gap.error or 0) > 4 * MOST_NOISE * gap.size > 0.01
        return gap.what == 'update' or gap.error is None or is_far

    def _that_recur(self, job: Job, suspects: list[Gap], noise: _Noise) -> list[Gap]:
        """Where a ReLU's input or a maximum is within rounding of a tie, one step can differ by far
        more than the others. From weights that are moved a little, that step no longer does."""
        steps = {gap.step for gap in suspects}
        if not suspects or 2 * len(steps) > max(4, self.observed.steps):
            return suspects
        again = {_key(gap) for gap in self._beyond(self._follow('B', job, jitters=True), noise)}
        return [gap for gap in suspects if gap.what == 'update' or _key(gap) in again]

    def _why_a_cannot_be_followed(self) -> str:
        """Kernels that add in any order are no reason, since they differ only by rounding."""
        run = self._again = self._again or self._follow('A', self._job)
        found = [gap for gap in self._beyond(run, _Noise()) if gap.what != 'gradient']
        if not (gap := next(iter(found), self._other_length(run))) and not run.observed.mismatch:
            return ''
        where = f' It first differs in {self._first(run, gap)}.' if gap else ''
        return (
            f'A does not repeat itself from the same seed.{where} Look for a generator with a seed '
            'of its own, such as np.random.default_rng(), or for a file that an earlier run left.'
        )

    def _is_too_sensitive(self, run: Finished) -> bool:
        losses = [gap for gap in run.gaps if gap.what == 'loss']
        far = [gap for gap in losses if gap.error is None or gap.error > MOST_NOISE * gap.size]
        return 2 * len(far) > self.observed.steps

    def _first(self, run: Finished, gap: Gap) -> Difference:
        """The batch, if that has just begun to differ. One that was always padded or scaled in
        another way, with no effect, is not to blame."""
        batches = [each for each in run.gaps if each.what in ('batch', 'input')]
        first = next((each for each in batches if self._is_beyond(each, _Noise())), None)
        is_to_blame = gap.what != 'update' and first and 0 <= gap.step - first.step <= 1
        return _difference(first if first and is_to_blame else gap)

    def _different(self, run: Finished, gap: Gap | None) -> Verdict:
        assert gap is not None
        first, observed = self._first(run, gap), run.observed
        reason = f'They first differ in {first}.'
        if gap.step == 1 and observed.other_weights:
            reason += f' They begin with other values of {a_few(observed.other_weights)}.'
        elif observed.epsilon > self.observed.epsilon:
            reason += f' B computes in {observed.precision}, and A in {self.observed.precision}.'
        elif first.size and any(x.what == 'random' and x.step <= gap.step for x in run.gaps):
            reason += (
                ' By then they have drawn other random numbers. If that is meant, compare them '
                'with the randomness turned off.'
            )
        return Verdict('different', reason, first)
