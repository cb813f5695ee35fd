"""`--profile`: a few steady steps under torch's profiler, and then under Python's."""

import math
import os
from pathlib import Path

from runner_pkg.cli.trials.sandbox import PROFILERS, StopAt, sandboxed, trial_runner
from runner_pkg.compat.optim import accumulation, wrappers_of
from runner_pkg.config.text import RunConfig
from runner_pkg.distributed.device import Device
from runner_pkg.errors import InputError
from runner_pkg.hooks import CProfileHook, ProfilerHook

WARM_UP, STEPS = 10, 5
_WRITERS = ('CheckpointHook', 'TopKCheckpointHook', 'ExportHook')


def quick_profile(cfg: RunConfig) -> None:
    work_dir = cfg.get('work_dir') or os.path.join('work_dirs', Path(cfg.filename).stem)
    trial = sandboxed(cfg, Path(work_dir, 'profile'), without=(*PROFILERS, *_WRITERS))
    runner = trial_runner(trial)
    runner.val_loop = None
    if runner.max_iters < 2:
        raise InputError('--profile needs a run of at least 2 steps.')
    wrappers = [] if runner.optim_wrapper is None else wrappers_of(runner.optim_wrapper)
    # Whole windows of accumulation, so that each profile has the update in its true share.
    window = max(map(accumulation, wrappers), default=1)
    wanted = max(1, min(STEPS, runner.max_iters // 3))
    steps = min(math.ceil(wanted / window) * window, runner.max_iters // 2)
    start = min(WARM_UP, runner.max_iters - 2 * steps)
    operators = ProfilerHook(
        by_epoch=False,
        start=start,
        profile_times=steps,
        activity_with_cuda=Device(runner.device).is_gpu,
    )
    functions = CProfileHook(start=start + steps, profile_times=steps)
    for hook in (operators, functions, StopAt(start + 2 * steps, 'the profile is complete')):
        runner.register_hook(hook)
    runner.train()
    if runner.rank == 0:
        for path in operators.saved:
            print(f'Trace (open it in Perfetto, or with runner-pkg analyze): {path}')
        print(f'Python profile (open it with pstats or snakeviz): {functions.path}')
