"""Following a loop that is not ours, another package's or mmengine's Runner's, by its stages."""

from typing import TYPE_CHECKING

from runner_pkg.loops.dispatch import Dispatcher, StageListener
from runner_pkg.loops.stopping import Halt
from runner_pkg.loops.train import between_steps
from runner_pkg.timer import Timeline

if TYPE_CHECKING:
    from runner_pkg.runner import Runner


class StageTimer(StageListener):
    """Switches the timeline, and counts steps and validations, as our loops would."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._phase_after = {
            'before_train': timeline.other,
            'before_train_epoch': timeline.data_wait,
            'before_train_iter': timeline.forward,
            'after_train_iter': timeline.data_wait,
            'after_train_epoch': timeline.other,
            'before_val': timeline.validation,
            'after_val': timeline.data_wait,
            'after_train': timeline.other,
        }

    def before(self, stage: str) -> None:
        if stage == 'after_train_iter':
            self._timeline.steps += 1
        elif stage == 'after_val':
            self._timeline.validations += 1
        if stage in self._phase_after:
            self._timeline.switch(self._timeline.other)

    def after(self, stage: str) -> None:
        if stage in self._phase_after:
            self._timeline.switch(self._phase_after[stage])


class ForeignLoopAdapter(StageTimer):
    """Does at the stages of another package's loop what our own does between them."""

    def __init__(self, runner: 'Runner', dispatcher: Dispatcher) -> None:
        super().__init__(runner.timeline)
        self._runner, self._dispatcher = runner, dispatcher

    def run(self) -> None:
        runner = self._runner
        self._dispatcher.listener = self
        try:
            runner.train_loop.run()
        except Halt as halt:
            self._dispatcher.listener = None
            runner.checkpointer.interruptions.save_on_stop(halt)
            runner.checkpointer.save_at_the_end()
            runner.call_hook('after_train')
        finally:
            self._dispatcher.listener = None

    def before(self, stage: str) -> None:
        super().before(stage)
        runner = self._runner
        if stage == 'before_val':
            runner.loops.foreign_val_due = True
        if stage in ('before_train_epoch', 'before_train_iter', 'before_val', 'after_train'):
            between_steps(runner, runner.iter)
        if stage == 'after_train':
            runner.checkpointer.save_at_the_end()

    def after(self, stage: str) -> None:
        runner, checkpointer = self._runner, self._runner.checkpointer
        if stage == 'before_train':
            checkpointer.finish_load()
            checkpointer.load_deferred(optimizers=False)
            runner.logbook.open()
            runner.call_hook('before_steps')
            if runner.loops.foreign_val_due:  # a stop cut it short
                runner.val_loop.run()
        elif stage == 'before_train_iter' and checkpointer.first_step.is_due:
            checkpointer.first_step.before_model()
        elif stage == 'after_train_iter' and checkpointer.first_step.is_due:
            checkpointer.first_step.after_hooks()
        elif stage == 'after_val':
            runner.loops.foreign_val_due = False
            checkpointer.update_sidecar(validated=True)
        super().after(stage)
