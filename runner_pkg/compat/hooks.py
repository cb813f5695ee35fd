"""State that mmengine's own hooks have, but do not offer."""

from typing import Any

import torch
from mmengine.hooks import EarlyStoppingHook, EMAHook, Hook


def hook_state(hook: Hook) -> Any:
    """A hook's state, or None. EarlyStoppingHook has some but does not offer it."""
    if hasattr(hook, 'state_dict'):
        return hook.state_dict()
    if isinstance(hook, EarlyStoppingHook):
        return {'wait_count': hook.wait_count, 'best_score': hook.best_score}
    return None


def set_hook_state(hook: Hook, state: Any) -> None:
    if hasattr(hook, 'load_state_dict'):
        hook.load_state_dict(state)
    elif isinstance(hook, EarlyStoppingHook):
        vars(hook).update(state)


def undo_evaluation(hook: Hook) -> None:
    """EMAHook swaps its weights in for a validation, and back only if that runs to its end."""
    if isinstance(hook, EMAHook):
        with torch.no_grad():
            hook._swap_ema_parameters()


def has_resolved_out_dir(hook: Hook) -> bool:
    """In `before_train`, mmengine's CheckpointHook replaces `out_dir` by the folder in it."""
    return hasattr(hook, 'file_backend')
