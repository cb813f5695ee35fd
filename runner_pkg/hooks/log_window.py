"""The steps since a hook's last record, and their means. It reads the hub of either runner."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from runner_pkg.compat.optim import accumulation, has_pending_gradients, wrappers_of
from runner_pkg.data.batches import count_samples
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm
from runner_pkg.distributed.device import Device
from runner_pkg.hooks.base import RunnerLike
from runner_pkg.logs.history import History
from runner_pkg.logs.message_hub import SKIPPED, UPDATES, WEIGHTS
from runner_pkg.logs.names import is_rate
from runner_pkg.logs.sinks.base import Kind, Record

_OF_EVERY_STEP = ('time', 'data_time')  # a skipped step has no other values
_SAMPLES, _TAKEN = '/samples', '/steps'  # they travel between ranks with the values
_BY_UPDATE, _PARTS, _LOSS = '/update/', ('steps', 'weight', 'sum'), 'train/loss'


class LogWindow:
    """It holds the steps after `start`. Each method that reads values waits for the device, and
    unless it says otherwise all ranks must call it at the same step."""

    def __init__(self, runner: RunnerLike, start: int, owner: object) -> None:
        self.start = start
        self.rare_counts: dict[str, int] = {}  # of values that only some of its steps had
        peers = [hook for hook in getattr(runner, 'hooks', ()) if type(hook) is type(owner)]
        self._name = f'{type(owner).__name__}{peers.index(owner) if owner in peers else ""}'
        self.steps_with_values = 0.0  # in the last window that was taken, on a mean rank
        self._runner, self._hub, self._device = runner, runner.message_hub, Device.of(runner.model)
        # Our loops count samples as they load. Under any other, `count` must see each batch.
        self._loader: ResumableLoader | None = getattr(runner.train_loop, 'loader', None)
        self.must_count = not isinstance(self._loader, ResumableLoader)
        self._counted = self._steps_counted = 0
        self._counts_before = self._counts()

    def count(self, batch: Any) -> None:
        self._counted += count_samples(batch) or 0
        self._steps_counted += 1

    def _counts(self) -> tuple[int, int]:
        """Samples and batches, since this process began."""
        if self._loader is None or self.must_count:
            return self._counted, self._steps_counted
        return self._loader.samples_read, self._loader.batches_read

    def steps_taken(self, steps: int) -> int:
        """How many of the last `steps` steps were not skipped, and so have values."""
        last = self._hub.get_info('iter', 0) + 1
        return steps - sum(step > last - steps for step in self._hub.get_info(SKIPPED, ()))

    def means(self, steps: int, *, all_ranks: bool = True) -> dict[str, float]:
        """Of each `train/` scalar over the last `steps` steps; of a rate, its newest value."""
        values = self._own_means(steps, {})
        return _weighed(comm.mean_over_ranks(values) if all_ranks and _is_shared() else values)

    def _histories(self) -> Iterator[tuple[str, Any]]:
        for key, history in self._hub.log_scalars.items():
            if key.startswith('train/') and history:
                yield key.removeprefix('train/'), history

    def _own_means(self, steps: int, counts: Mapping[str, int]) -> dict[str, float]:
        """`counts` say how many values to take, where that is not one for each step."""
        values, taken = {}, self.steps_taken(steps)
        for name, history in self._histories():
            if is_rate(name):
                values[name] = float(history.current())
            elif window := counts.get(name, steps if name in _OF_EVERY_STEP else taken):
                values[name] = float(history.mean(window))
        if 'loss' in values and 'loss' not in counts and WEIGHTS in self._hub.log_scalars:
            values.update(self._sums_by_update(taken))
        return values

    def _sums_by_update(self, steps: int) -> dict[str, float]:
        """For each update of the last steps: its batches, their weight, and their loss times that.

        An update that is still accumulating counts in a later record, unless it is the only one.
        """
        wrapper = wrappers_of(self._runner.optim_wrapper)[0]
        reach = steps + accumulation(wrapper)
        columns = [self._hub.log_scalars[key].last(reach) for key in (UPDATES, WEIGHTS, _LOSS)]
        sums: dict[str, float] = defaultdict(float)
        if len(columns[0]) < steps:  # a checkpoint may have no weights for the first of them
            return sums
        updates = set(columns[0][-steps:])
        if len(updates) > 1 and has_pending_gradients(wrapper):
            updates.remove(columns[0][-1])
        for update, weight, loss in zip(*map(reversed, columns), strict=False):
            amounts = (1, weight, weight and loss * weight) if update in updates else ()
            for part, amount in zip(_PARTS, amounts, strict=False):
                sums[f'{_BY_UPDATE}{part}/{update:.0f}'] += amount
        return sums

    def _new_counts(self, steps: int) -> dict[str, int]:
        """Of the scalars that have not had one value for each step since the last record."""
        counts, taken = {}, self.steps_taken(steps)
        for name, history in self._histories():
            if isinstance(history, History) and not (is_rate(name) or name in _OF_EVERY_STEP):
                history.read()
                unmarked = max(0, history.seen - taken) if self.start else 0
                count = history.seen - history.marks.get(self._name, unmarked)
                history.marks[self._name] = history.seen
                if count != taken:
                    counts[name] = count
        return counts

    def take(self, done: int) -> Record:
        """The record of the steps up to `done`, after which the next window begins."""
        start, self.rare_counts = self.start, self._new_counts(max(1, done - self.start))
        self.start = done
        (samples_before, before), (samples, batches) = self._counts_before, self._counts()
        self._counts_before = samples, batches
        values = self._own_means(max(1, done - start), self.rare_counts)
        values[_SAMPLES] = (samples - samples_before) / max(1, batches - before)
        values[_TAKEN] = self.steps_taken(done - start)
        values = _weighed(comm.mean_over_ranks(values) if _is_shared() else values)
        self.steps_with_values = values.pop(_TAKEN)
        return self.record('train', done, values, values.pop(_SAMPLES) * comm.world_size())

    def record(self, kind: Kind, done: int, values: dict[str, float], samples: float) -> Record:
        """`samples` are those of a mean step, on all ranks."""
        step_s = values.get('time')
        return Record(
            kind,
            done,
            self._runner.epoch + 1,
            values,
            samples_per_s=samples / step_s if samples and step_s else None,
            memory_mb=self._device.peak_mb(),
            eta_s=self._hub.get_info('eta'),
        )


def _is_shared() -> bool:
    return comm.world_size() > 1


def _weighed(values: dict[str, float]) -> dict[str, float]:
    """The loss is the mean of what the updates have minimised, over all their batches and ranks."""
    sums = {key: values.pop(key) for key in list(values) if key.startswith(_BY_UPDATE)}
    total = count = 0.0
    for update in dict.fromkeys(key.rpartition('/')[2] for key in sums):
        steps, weight, loss = (sums[f'{_BY_UPDATE}{part}/{update}'] for part in _PARTS)
        if weight:
            total, count = total + steps * loss / weight, count + steps
    return {**values, 'loss': total / count} if count else values
