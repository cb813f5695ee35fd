"""Saving a run that a signal, a halt or an error has cut short.

A checkpoint must stand for a step boundary. So what a validation or a failed load has half done is
undone first.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError, StepError
from runner_pkg.loops.stopping import Halt, Refusal
from runner_pkg.state.undoing import StageUndo, setting_up_again

if TYPE_CHECKING:
    from runner_pkg.state.checkpointer import Checkpointer


class Interruptions:
    def __init__(self, checkpointer: 'Checkpointer') -> None:
        self.may_cut_a_validation_short = True
        self._checkpointer = checkpointer
        self._before_epoch: StageUndo | None = None
        self._whole_after: BaseException | None = None  # an error whose effects are undone

    @contextmanager
    def beginning_an_epoch(self, *, again: bool) -> Iterator[None]:
        """Around `before_train_epoch`, which after a resume inside an epoch runs `again`."""
        checkpointer = self._checkpointer
        if again:
            if checkpointer.state.optimizers.waits_for_parameters_alone:
                checkpointer.first_step.before_hooks()
            with setting_up_again(checkpointer.state, checkpointer.loops):
                yield
            checkpointer.first_step.before_hooks()
            return
        checkpointer.first_step.before_hooks()
        if self._would_save_after_an_error():  # of the epoch's first batch
            self._before_epoch = StageUndo(checkpointer.state, ('before_train_epoch',))
        yield

    def note_first_batch(self) -> None:
        self._before_epoch = None

    @contextmanager
    def undoing_if_cut_short(self) -> Iterator[None]:
        """Around a validation. What a stop or an error saves must be as it was before it."""
        checkpointer = self._checkpointer
        timeline = checkpointer.context.timeline
        if not getattr(checkpointer.loops.train, 'validates_inside_an_epoch', False):
            checkpointer.first_step.before_hooks()  # no epoch's hooks will be called again
        checkpointer.load_deferred(optimizers=False)
        with timeline.during(timeline.validation):
            before = StageUndo(checkpointer.state)
        self.may_cut_a_validation_short = before.is_whole
        try:
            with timeline.during(timeline.validation):
                yield
        except Halt:
            before.undo()
            raise
        except Exception as error:
            if before.is_whole and self._would_save_after_an_error():
                with suppress(RuntimeError):  # the device may have failed
                    before.undo()
                    self._whole_after = error
            raise
        finally:
            self.may_cut_a_validation_short = True

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Around the steps. A stop unwinds to here, and only one by a signal goes further."""
        checkpointer = self._checkpointer
        try:
            yield
        except Halt as halt:
            self.save_on_stop(halt)
        except Exception as error:
            stop = checkpointer.stopper.wanted
            if stop and stop.signal and comm.world_size() == 1 and self._can_be_undone(error):
                self._undo(error)  # the signal has killed a worker that was only starting
                self.save_on_stop(stop)
            self._save_if_whole_after(error)
            raise
        finally:
            self._before_epoch = self._whole_after = None
        checkpointer.save_at_the_end()

    def _would_save_after_an_error(self) -> bool:
        """Among many ranks, the others have gone on into the next step by then."""
        checkpointer = self._checkpointer
        is_unsaved = checkpointer.has_unsaved_steps and not checkpointer.is_paused
        return is_unsaved and comm.world_size() == 1 and bool(checkpointer.policies())

    def _can_be_undone(self, error: Exception) -> bool:
        """Whether it is the training loader's, or a validation's."""
        checkpointer = self._checkpointer
        loader = checkpointer.loops.loaders().get('train')
        is_of_loader = loader is not None and loader.error is error
        return not isinstance(error, StepError) and (is_of_loader or self._whole_after is error)

    def _undo(self, error: Exception) -> None:
        checkpointer = self._checkpointer
        loader = checkpointer.loops.loaders().get('train')
        checkpointer.requests.clear()  # their stage never ended
        if loader and loader.error is error:
            loader.undo_failed_load()
            if self._before_epoch:
                self._before_epoch.undo()

    def _save_if_whole_after(self, error: Exception) -> None:
        checkpointer = self._checkpointer
        logger = checkpointer.context.logger
        if not (self._can_be_undone(error) and self._would_save_after_an_error()):
            return
        try:
            self._undo(error)
            path = checkpointer.save_here()
        except Exception as also:  # the user must see the first error
            logger.error(f'Could not save after the error: {also}', extra={'file_only': True})
        else:
            logger.add_to(error, f'Saved {path}; --resume goes on from it.')
            logger.info(f'Saved {path} before the error ends the run.')

    def save_on_stop(self, halt: Halt) -> None:
        """After a signal, `max_time` or `runner.halt`."""
        checkpointer = self._checkpointer
        logger, timeline = checkpointer.context.logger, checkpointer.context.timeline
        checkpointer.stopper.halted = halt
        timeline.switch(timeline.other)
        halt.checkpoint = checkpointer.save_here() if halt.save else None
        advice = f' Saved {halt.checkpoint}; --resume goes on from it.' if halt.save else ''
        if isinstance(halt, Refusal):
            raise ConfigError(f'{halt.reason}{advice}')
        say = logger.warning if halt.signal else logger.info
        say(f'Stopped after step {checkpointer.loops.iter}: {halt.reason}.{advice}')
        checkpointer.state.generators.hold()  # so that another `train()` goes on exactly from here
        for loader in checkpointer.loops.loaders().values():
            if loader.batch:
                loader.suspend()
        if halt.signal:
            raise halt
