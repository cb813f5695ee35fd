"""What a resume can restore only during the first step.

Hooks and models set much up on first use. If no file can make such a thing, as with a function on a
layer, they get the chance to do so again, and then the rest comes from the checkpoint. A fresh run
goes through the same moments, to learn which attributes its hooks set up and which its model does.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner_pkg.state.checkpointer import Checkpointer


class FirstStep:
    """While `is_due`, the loop calls these methods in their order."""

    def __init__(self, checkpointer: 'Checkpointer') -> None:
        self.is_due = False
        self._checkpointer = checkpointer

    def before_hooks(self) -> None:
        """Before any that may make a new change, which a later restore would overwrite."""
        checkpointer = self._checkpointer
        if checkpointer.has_deferred and not checkpointer.state.waits_for_hooks:
            checkpointer.load_deferred()

    def before_model(self) -> None:
        """The hooks of `before_train_iter` have had their chance to set things up again."""
        self._checkpointer.load_deferred()
        self._checkpointer.state.attributes.tracker.look()

    def after_model(self) -> None:
        """What has changed since `before_model` is the model's doing, and no hook's."""
        self._checkpointer.state.attributes.tracker.look()

    def after_hooks(self) -> None:
        self.is_due = False
        self._checkpointer.resume_warnings += self._checkpointer.state.attributes.after_first_step()
