"""torch's stack of function modes, which a `with` block can only leave in order."""

from torch import overrides
from torch.overrides import TorchFunctionMode

from runner_pkg.compat import private


def _stack() -> list[TorchFunctionMode]:
    modes: list[TorchFunctionMode] = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return modes


def remove(mode: TorchFunctionMode) -> bool:
    """From any depth. False if it was not there."""
    modes = _stack() if private.MODES else []
    if mode not in modes:
        return False
    for _ in modes:
        overrides._pop_mode()  # type: ignore[no-untyped-call]
    for each in modes:
        if each is not mode:
            overrides._push_mode(each)  # type: ignore[no-untyped-call]
    return True
