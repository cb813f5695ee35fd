"""What a resume can restore only during the first step.

Hooks and models set much up on first use, such as a new layer or another parameter group. They get
the chance to do so again, and then the rest comes from the checkpoint. A fresh run goes through the
same moments, to learn which attributes its hooks set up and which its model does.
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
        """A hook that sets each group's rate must find the groups that training has added."""
        state = self._checkpointer.state
        if state.can_regroup_now:
            self._checkpointer.resume_warnings += state.optimizers.load_deferred()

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
