"""`runner-pkg explain`: a failed run is built again from its saved config, and replayed."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from mmengine.registry import DefaultScope

from runner_pkg.analysis.loss_spike import loss_spike_in
from runner_pkg.analysis.run import Run
from runner_pkg.builders import hooks
from runner_pkg.builders.check import scope_of
from runner_pkg.builders.loops import counts_epochs
from runner_pkg.cli.trials.sandbox import PROFILERS, sandboxed, trial_runner
from runner_pkg.config.load import load_config
from runner_pkg.config.text import RunConfig, copy_tree, loads_back
from runner_pkg.distributed import comm, kernels
from runner_pkg.errors import InputError, RunError
from runner_pkg.logs.failure import Failure
from runner_pkg.logs.journal import losses_in
from runner_pkg.logs.run_info import RunInfo
from runner_pkg.recovery.explain import ExplainPastHook
from runner_pkg.state.catalog import Catalog
from runner_pkg.state.policy import catalog_of, policies_of, writes_checkpoints


def explain(path: Path, *, trust: bool) -> Failure | None:
    """It rewrites the run's failure.json. Ranks other than 0 get None."""
    folder = Run.at(path).folder.resolve()
    info = RunInfo.read(folder)
    if info is None or not (folder / 'config.py').exists():
        raise InputError(f'{folder} lacks run.json or config.py, which a replay needs.')
    if not loads_back((folder / 'config.py').read_text(encoding='utf-8-sig')):
        raise InputError(
            f'{folder / "config.py"} cannot build that run, which was given Python objects. Run '
            "your script with explain='30m', and it is replayed when it fails."
        )
    losses = losses_in(info.lineage(folder))
    past = _what_to_explain(folder, losses)
    if info.world_size > 1 and past.cause in ('loading', 'worker_killed', 'out_of_memory', 'error'):
        return past  # it would end one rank, and leave the others waiting
    ranks = int(os.environ.get('WORLD_SIZE') or os.environ.get('SLURM_NTASKS') or 1)
    if ranks == 1 < info.world_size:
        return _on_ranks(folder, info.world_size, trust)
    if ranks != info.world_size:
        raise InputError(f'{folder} ran on {info.world_size} ranks, and this job has {ranks}.')
    with redirect_stdout(sys.stderr):
        failure = _replay(folder, info, past, losses, trust)
    if comm.rank():
        return None
    failure = replace(failure, run=folder.name, skip=past.skip).masked()
    try:
        failure.write(folder.parent)
    except OSError as error:
        return failure.adding(f'failure.json could not be written: {error.strerror}.')
    return failure


def _what_to_explain(folder: Path, losses: dict[int, float]) -> Failure:
    past = Failure.read(folder)
    if past is not None:
        is_numeric = past.cause.startswith(('nan', 'diverged'))
        said = [each for each in past.details if 'replay' not in each.lower()]
        return replace(past, details=[] if is_numeric else said)
    if loss_spike := loss_spike_in(losses):
        summary = f'The loss took off at step {loss_spike}.'
        return Failure(cause='diverged', step=loss_spike, summary=summary)
    raise InputError(f'{folder} has no failure on record, and its loss did not take off.')


def _replay(
    folder: Path, info: RunInfo, past: Failure, losses: dict[int, float], trust: bool
) -> Failure:
    kernels.report_faults_at_once()
    cfg = load_config(folder / 'config.py')
    cfg.trust_checkpoint = trust or bool(cfg.get('trust_checkpoint'))
    with tempfile.TemporaryDirectory(prefix='runner_pkg_explain_') as scratch:
        trial = sandboxed(cfg, Path(scratch), (*PROFILERS, 'ExportHook', 'ProgressBarHook'))
        trial.randomness = {**(cfg.get('randomness') or {}), 'seed': info.seed}
        trial.update(probes=False, log_level='ERROR', explain=False, watchdog=False, skip_bad=None)
        trial.skip = past.skip or cfg.get('skip')
        if 'SLURM_NTASKS' not in os.environ:
            trial.launcher = 'none'
        runner = trial_runner(trial)
        hook = ExplainPastHook(past, losses, _catalog(cfg, folder.parent, Path(scratch)))
        runner.register_hook(hook)
        runner.train()
        return hook.failure


def _catalog(cfg: RunConfig, work_dir: Path, scratch: Path) -> Catalog:
    """The run's checkpoints. Those in a bucket are downloaded to `scratch`."""
    with DefaultScope.overwrite_default_scope(scope_of(cfg)):
        every = hooks.configured(copy_tree(cfg), counts_epochs(cfg.get('train_cfg')))
        configs = {k: v for k, v in every.items() if writes_checkpoints(hooks.class_of(v))}
        savers = hooks.build_hooks(configs, cfg.filename).values()
    catalog = catalog_of(policies_of(savers, work_dir), work_dir, trust=cfg.trust_checkpoint)
    return replace(catalog, folders=[scratch, *catalog.folders])


def _on_ranks(folder: Path, ranks: int, trust: bool) -> Failure | None:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    launch = [f'--nproc-per-node={ranks}', '--master-addr=127.0.0.1', f'--master-port={port}']
    words = ['-m', 'runner_pkg', 'explain', str(folder), *(['--trust-checkpoint'] if trust else [])]
    command = [sys.executable, '-m', 'torch.distributed.run', *launch, *words]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise RunError(
            f'The replay failed on {ranks} ranks of this machine. For a run of several machines, '
            'start `-m runner_pkg explain` with the launcher that started it.'
        )
    return Failure.read(folder)
