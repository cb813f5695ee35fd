"""mmengine's data preprocessor, whose copy of a batch blocks the host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from mmengine.structures import BaseDataElement

from runner_pkg.compat.patching import wrapping


@contextmanager
def casting_with(
    move: Callable[[Any, torch.device], Any], timing: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """On the class, because a hook may copy or pickle the model meanwhile."""

    def around(stock: Callable[..., Any]) -> Callable[..., Any]:
        def cast_data(self: BaseDataPreprocessor, data: Any) -> Any:
            is_leaf = isinstance(data, torch.Tensor | BaseDataElement)
            with timing():  # the outermost call takes it for the whole batch
                return move(data, self.device) if is_leaf else stock(self, data)

        return cast_data

    with wrapping(BaseDataPreprocessor, 'cast_data', around):
        yield
