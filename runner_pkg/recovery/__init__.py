"""The hooks that notice what goes wrong in a run, explain it, and go on past it.

The Runner has each as a built-in hook, by the key of the config that `from_setting` takes. They use
only what any hook may: see docs/reference/extending.md.
"""

from runner_pkg.recovery.check_finite import CheckFiniteHook
from runner_pkg.recovery.explain import ExplainHook
from runner_pkg.recovery.resume_check import ResumeCheckHook
from runner_pkg.recovery.skip_bad import SkipBadHook
from runner_pkg.recovery.time_limits import MaxTimeHook, RequeueHook
from runner_pkg.recovery.watchdog import WatchdogHook
from runner_pkg.recovery.work_dir import WorkDirHook

__all__ = [
    'CheckFiniteHook',
    'ExplainHook',
    'MaxTimeHook',
    'RequeueHook',
    'ResumeCheckHook',
    'SkipBadHook',
    'WatchdogHook',
    'WorkDirHook',
]
