"""Saying whether a resume is exact: by what was restored, and by the steps that run again."""

import math
from pathlib import Path
from typing import Any

import torch

from runner_pkg.data.batches import digest_of
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.distributed import comm, rng
from runner_pkg.distributed.device import Device
from runner_pkg.errors import ResumeWarning, StepError
from runner_pkg.logs.journal import NAME, Entry, Journal, JournalFile
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.recovery.base import RecoveryHook
from runner_pkg.recovery.journaling import DeviceReader, as_number, digest_of_start
from runner_pkg.runner import Runner
from runner_pkg.state.checkpointer import Resumed

_STEPS_WATCHED = 3  # after a resume, in which 'may not be bit-exact' can become 'is not'
# Steps that are quicker than this share one write to the journal, and one digest of a batch.
WRITE_EVERY_S = 0.02
# These many after a start or a save get their own all the same: a resume takes them first.
STEPS_WRITTEN_SINGLY = 32


def _entries_along(folder: Path, step: int) -> dict[int, Entry]:
    """Its own from `step` on; and those of the runs before it that it matched as far as it came."""
    entries: dict[int, Entry] = {}
    for earlier in reversed((RunInfo.read(folder) or RunInfo()).lineage(folder)):
        found, last = Journal.read(earlier, step - 1).entries, max(entries, default=None)
        if earlier != folder and not (last in found and found[last].loss == entries[last].loss):
            break
        entries = {**found, **entries}
    return entries


def _steps_done_before(resumed: Resumed, work_dir: Path) -> dict[int, Entry]:
    """The journal's steps after the checkpoint: of its run, or of those that resumed from it."""
    homes = (work_dir, *resumed.path.absolute().parents[:2])
    folders = [home / resumed.writer for home in homes if resumed.writer]
    entries = next(filter(None, (_entries_along(folder, resumed.step) for folder in folders)), {})
    for path in sorted(work_dir.glob(f'*/{NAME}')) if resumed.id else ():
        if (
            path.parent.name > resumed.writer
            and (other := Journal.read(path.parent, resumed.step)).origin == resumed.id
        ):
            entries = {**other.entries, **entries}
    return {step: entry for step, entry in entries.items() if step > resumed.step}


def _take_warnings(runner: Runner) -> list[ResumeWarning]:
    warnings, runner.checkpointer.resume_warnings = runner.checkpointer.resume_warnings, []
    return warnings


def _of_all_ranks(reasons: list[ResumeWarning]) -> list[ResumeWarning]:
    return list(dict.fromkeys(sum(comm.all_gather(reasons), [])))


class ResumeCheckHook(RecoveryHook):
    """Writes each step's loss to the journal, and compares it if the step has been taken before.

    Only rank 0 does. A difference on another rank reaches it with the next update.
    """

    def __init__(self) -> None:
        self._file: JournalFile | None = None
        self._reader: DeviceReader | None = None
        self._has_begun = False
        self._write_at, self._write_singly_until = 0.0, 0

    def before_train(self, runner: Runner) -> None:
        self._logger, self._device = runner.logger, Device(runner.device)
        self._resumed = runner.checkpointer.resumed
        self._expected: dict[int, Entry] = {}
        self._matched: list[int] = []
        self._if_random: list[ResumeWarning] = []
        self._generators, self._subject = '', 'This resume'
        self._has_begun = self._differs = False
        self._steps_to_watch = _STEPS_WATCHED if self._resumed else 0

    def before_steps(self, runner: Runner) -> None:
        reasons = _take_warnings(runner)
        self._write_singly_until = runner.iter + STEPS_WRITTEN_SINGLY
        if self._has_begun:
            self._went_back(runner, _of_all_ranks(reasons))
            return
        self._has_begun, resumed, origin = True, self._resumed, ''
        if resumed:
            reasons = _of_all_ranks(reasons)
            self._say(reasons)
            self._if_random = [reason for reason in reasons if reason.if_random]
        if runner.rank or 'train' not in runner.loops.loaders():  # another package's loop has none
            return
        if resumed and not self._differs:
            self._expected = _steps_done_before(resumed, Path(runner.work_dir))
            origin = '' if reasons or resumed.config_changed else resumed.id
        self._file = JournalFile(Path(runner.log_dir), origin)
        if not self._device.is_host:
            self._reader = DeviceReader(self._note_and_write)

    def _went_back(self, runner: Runner, reasons: list[ResumeWarning]) -> None:
        """Steps come again as they were up to the one that the rewind was for, and then differ."""
        self._subject, self._matched, self._steps_to_watch = 'Going back', [], _STEPS_WATCHED
        self._say(reasons)
        if self._file is None:
            return
        self._expected = {}
        if self._reader:
            self._reader.close()
            self._reader = DeviceReader(self._note_and_write)
        self._file.flush()
        for step, entry in Journal.read(Path(runner.log_dir)).entries.items():
            if step > runner.restore_points.rewound_to:
                self._file.erase(step)
            elif step > runner.iter and not self._differs:
                self._expected[step] = entry
        self._file.flush()

    def _say(self, reasons: list[ResumeWarning]) -> None:
        if not reasons:
            return
        is_sure = any(reason.certain for reason in reasons)
        self._differs |= is_sure
        verdict = 'is not bit-exact' if is_sure else 'may not be bit-exact'
        texts = '; '.join(reason.text for reason in reasons)
        self._logger.warning(f'{self._subject} {verdict}: {texts}.')

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._steps_to_watch:
            self._steps_to_watch -= 1
            self._say(_take_warnings(runner))
            self._confirm_warnings(runner.loops.loaders().get('train'))
        if runner.stopper.failure:  # this step will be taken back
            self._expected = {}
        if self._file is None or not outputs:  # a skipped step has none
            return
        step, loss, now = runner.iter + 1, runner.step.loss_in(outputs), runner.timeline.since
        is_due = now >= self._write_at or step <= self._write_singly_until
        batch = digest_of_start(data_batch) if is_due or self._expected else 0
        if is_due:
            self._write_at = now + WRITE_EVERY_S
        if self._reader:
            self._reader.add(step, loss, batch, now)
        elif is_due:
            self._note_and_write(step, as_number(loss), batch)
        else:
            self._note(step, as_number(loss), batch)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._write_singly_until = checkpoint['meta']['iter'] + STEPS_WRITTEN_SINGLY

    def on_bad_step(self, runner: Runner, error: StepError) -> None:
        """Later hooks read the journal to see where the loss began to rise."""
        if self._file and not self._reader:
            self._file.flush()

    def _confirm_warnings(self, loader: ResumableLoader | None) -> None:
        if self._differs or loader is None:
            return
        before = self._generators
        self._generators = digest_of(rng.capture(self._device.place)) if self._if_random else ''
        # The first batch of a pass proves nothing: a loader draws a seed as it starts, used or not.
        if before and before != self._generators and loader.batch > 1:
            texts = (f'{each.text}, and the run draws random numbers' for each in self._if_random)
            self._say([ResumeWarning(text) for text in texts])

    def _note(self, step: int, loss: float, batch: int) -> None:
        if file := self._file:
            file.add(step, loss, batch)
        if self._expected and (before := self._expected.pop(step, None)):
            self._compare(before, Entry(step, loss, batch))

    def _note_and_write(self, step: int, loss: float, batch: int) -> None:
        self._note(step, loss, batch)
        if file := self._file:
            file.flush()

    def _compare(self, before: Entry, now: Entry) -> None:
        """The loss decides, since a batch may hold bytes that nothing reads."""
        has_loss = not (math.isnan(before.loss) and math.isnan(now.loss))
        is_another_batch = before.batch not in (0, now.batch)
        if before.loss == now.loss if has_loss else not is_another_batch:
            self._matched += [now.step] if has_loss or before.batch else []
            if not self._expected:
                self._say_what_matched()
            return
        what = (
            f'the loss was {before.loss!r} and is {now.loss!r}' if has_loss else 'there is no loss'
        )
        if is_another_batch:
            what = f'the batch is another, and {what}'
        elif not self._device.is_host and not torch.are_deterministic_algorithms_enabled():
            what += "; the device's kernels need randomness.deterministic=True"
        changed = (
            '; the config has changed' if self._resumed and self._resumed.config_changed else ''
        )
        self._expected, self._matched = {}, []
        text = f'it first differs from the earlier run at step {now.step}, where {what}{changed}'
        self._say([ResumeWarning(text)])

    def _say_what_matched(self) -> None:
        steps, self._matched = self._matched, []
        if steps and not self._differs:
            which = f'Steps {steps[0]} to {steps[-1]}' if steps[1:] else f'Step {steps[0]}'
            self._logger.info(f'{which} ran again, and matched the earlier run bit for bit.')

    def after_train(self, runner: Runner) -> None:
        self._say(_take_warnings(runner))
        self._close()

    def on_exception(self, runner: Runner, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._reader:
            self._reader.close()
        if self._file:
            self._file.close()
            self._say_what_matched()
        self._reader = self._file = None
