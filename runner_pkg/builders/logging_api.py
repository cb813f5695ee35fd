"""The Runner's methods for logging by name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from runner_pkg.errors import InputError
from runner_pkg.logs import logbook, media
from runner_pkg.logs.history import is_scalar
from runner_pkg.logs.names import logged_name
from runner_pkg.loops.evaluation import EvalLoop

if TYPE_CHECKING:
    from runner_pkg.runner import Runner


class LoggingAPI:
    """A mixin of the Runner. None of its methods waits for the device."""

    logbook: logbook.Logbook

    def log(self, name: str, number: Any) -> None:
        """Log a number, or a tensor that has one.

        Inside a training step or its hooks, a record gets the mean over its steps and ranks. Inside
        a batch of an evaluation, the mean over samples joins the metrics. At any other time, rank
        0's value is a record of its own.

        Example:
            >>> runner.log('weight_norm', model.head.weight.norm())
        """
        if not logbook.takes(name):
            return
        if not is_scalar(number):
            raise InputError(f"log: '{name}' must be a single number, not {number!r:.60}.")
        if isinstance(number, torch.Tensor):
            number = number.detach().reshape(())
        loops = cast('Runner', self).loops
        evaluations = (loop for loop in (loops.val, loops.test) if isinstance(loop, EvalLoop))
        evaluation = next((loop for loop in evaluations if loop.is_running), None)
        short = name.removeprefix(f'{evaluation.phase if evaluation else "train"}/')
        short = f'logged_{short}' if short in ('loss', 'lr') else short  # the runner logs those
        if evaluation and evaluation.batch is not None:
            evaluation.note(short, number)
        elif evaluation is None and self._is_in_a_step:
            cast('Runner', self).message_hub.update_scalar(f'train/{logged_name(short)}', number)
        else:
            own = (
                number.clone()
                if isinstance(number, torch.Tensor)
                else float(np.asarray(number).item())
            )
            self.logbook.add(None, name, own)

    def log_image(
        self, name: str, image: Any, value_range: tuple[float, float] | None = None
    ) -> None:
        """Log rank 0's image. Several make a grid.

        Args:
            name: Images of one name are a series over the steps.
            image: A tensor or an array of one image or a batch, a PIL image, a matplotlib figure,
                or a list of those.
            value_range: The values of black and white: by default 0 and 1, and for integers 255.
        """
        if logbook.takes(name):
            self.logbook.add('image', name, media.pixels_of(image, value_range))

    def log_text(self, name: str, text: str) -> None:
        """Log rank 0's text. It is shown as it is, and never as markup."""
        if not isinstance(text, str):
            raise InputError(f"log_text: '{name}' must be text, not a {type(text).__name__}.")
        if logbook.takes(name):
            self.logbook.add('text', name, text)

    def log_table(self, name: str, rows: Any, columns: Sequence[str] | None = None) -> None:
        """Log rank 0's table.

        Args:
            name: Tables of one name are a series over the steps.
            rows: A list of dicts, a dict of columns, a DataFrame, or a list of rows.
            columns: Their names, which a list of rows needs.
        """
        if logbook.takes(name):
            self.logbook.add('table', name, media.table_of(rows, columns))

    @property
    def _is_in_a_step(self) -> bool:
        return getattr(cast('Runner', self).loops.train, 'batch', None) is not None

    def _logged_place(self) -> tuple[int, int]:
        """The step and the epoch that an entry belongs to."""
        runner = cast('Runner', self)
        position = runner.loops.position(runner.checkpointer.stage)
        is_before_the_step = self._is_in_a_step and position.iter == runner.iter
        is_counted = runner.in_hook and runner.checkpointer.stage == 'after_train_iter'
        step = position.iter + (is_before_the_step and not is_counted)
        return step, position.epoch + (position.batch > 0 or self._is_in_a_step)
