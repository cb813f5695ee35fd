"""One call of `train()`: getting ready, beginning, validating, stopping and ending."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner_pkg import compat
from runner_pkg.builders.model import apply_memory_options, initialise
from runner_pkg.compat import wrappers_of
from runner_pkg.config.text import RunConfig, copy_tree
from runner_pkg.config.values import seconds
from runner_pkg.devices import rng
from runner_pkg.distributed import comm, launch, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.engine import environment
from runner_pkg.engine.adapter import StageClock
from runner_pkg.engine.stopping import Halt
from runner_pkg.engine.watchdog import Watchdog
from runner_pkg.errors import RunError
from runner_pkg.filesystem import files
from runner_pkg.filesystem.lock import locked
from runner_pkg.logs import run_folder
from runner_pkg.logs.redact import redact
from runner_pkg.loops import TrainLoop, steps
from runner_pkg.profiling.requests import Requests
from runner_pkg.state import resuming, snapshot
from runner_pkg.state.finite import LossGuard
from runner_pkg.state.plain import Flattener, revive
from runner_pkg.state.saving import SaveRequest
from runner_pkg.timeline.monitor import Monitor
from runner_pkg.timeline.shadows import shadowed


class Training:
    def __init__(self, runner: Any) -> None:
        self.halt: Halt | None = None
        self._runner = runner
        self._work_dir = Path(runner.work_dir)
        self._generators: dict[str, Any] | None = None
        self._stack = ExitStack()
        self._began_ns = time.time_ns()

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        """Outlasts the run's clean-up, so that no second run starts while a file is written."""
        with ExitStack() as stack:
            folders = self._runner.store.folders if comm.rank() == 0 else []
            for folder in folders:
                files.check_writable(folder, 'checkpoints')
            if not all([stack.enter_context(locked(folder)) for folder in folders]):
                self._runner.logger.warning(
                    f'{self._work_dir} cannot be locked against a second run.'
                )
            yield

    def run(self) -> None:
        runner = self._runner
        # mmengine's order, which decides who draws which random numbers.
        loop, *_ = runner.train_loop, runner.optim_wrapper, runner.param_schedulers, runner.val_loop
        with runner.stopper.catching_signals(), self._stack:
            runner.call_hook('before_run')
            if self._load():
                self._prepare(loop)
                loop.run()
                runner.monitor.finish('stopped' if self.halt else 'finished')
            runner.call_hook('after_run')
            runner.saver.writer.wait()

    def _load(self) -> bool:
        """Initialise, load or resume. False means that the run was already finished."""
        runner, source = self._runner, self._runner.resume_source()
        model = unwrap(runner.model)
        trained = runner.iter > 0 and not isinstance(runner._resume, str)  # a second `train()`
        if trained:
            return True
        if not (runner._has_loaded or wrappers.is_sharded(model)):
            with runner.logger.file_only():
                if initialise(model):
                    wrappers.broadcast_state(model)
        apply_memory_options(model, runner.settings)
        if runner.rank and not runner._randomness_cfg.get('diff_rank_seed'):
            # Equal seeds built equal weights and data. From here each rank has its own noise.
            torch.manual_seed(rng.derive(runner.seed, 'device', runner.rank)[0])
            rng.seed_host(runner.seed, 'rank', runner.rank)
        found = resuming.find(runner.store, source, runner.logger.warning) if source else None
        runner._resume = bool(found)
        if found:
            resumed = resuming.restore(runner, found)
            runner._has_loaded = True
            if resumed.finished:
                runner.logger.info(
                    f'This run finished at step {runner.iter}, so there is nothing to do. '
                    'Raise max_epochs or max_iters to train on.'
                )
                return False
            self._generators = resumed.rng
        else:
            if source:
                runner.logger.info(f'No checkpoint in {self._work_dir}: starting afresh.')
            if runner._load_from and not runner._has_loaded:
                runner.load_checkpoint(runner._load_from)
            runner._has_loaded = True
        self._tidy(found, named=isinstance(source, str))
        return True

    def _tidy(self, found: Any, *, named: bool) -> None:
        """Move aside what this run would overwrite, or a resume would mistake for its own."""
        runner = self._runner
        inside = found and runner.store.holds(found.path)
        # Rank 0 goes first, so that on a shared disk the other machines find nothing left.
        for turn in (comm.rank() == 0, comm.rank() > 0 and launch.local_rank() == 0):
            if turn:
                with suppress(FileNotFoundError):  # another machine has just done the same
                    runner.store.clear_temporary()
                    if not found or named:
                        name = f'before_{runner.timestamp}'
                        moved = runner.store.set_aside(name, after=found if inside else None)
                        if moved:
                            runner.logger.warning(
                                f'Older checkpoints were set aside in {moved[0].parent}. To go on '
                                'from one of them, use --resume with its path.'
                            )
            comm.all_gather(None)
        launch.note_agent(self._work_dir)

    def _prepare(self, loop: Any) -> None:
        runner, get, enter = self._runner, self._runner.settings.get, self._stack.enter_context
        run_folder.describe(runner)
        if get('visualizer'):
            runner.visualizer.add_config(RunConfig(redact(copy_tree(runner.cfg)), cfg_text=' '))
        flatten = Flattener()
        flatten(snapshot.hook_states(runner))
        if flatten.dropped:
            raise RunError(
                f'state_dict() must give tensors and plain values, not {flatten.dropped[0]}.'
            )
        parts = wrappers_of(runner.optim_wrapper)
        for wrapper in parts:
            compat.count_from(wrapper, runner.iter, runner.max_iters)
        compiled = bool(get('compile'))
        step = steps.train_step(runner, get('compile'))
        enter(
            shadowed(
                runner.optim_wrapper,
                runner.timeline,
                ddp=wrappers.is_ddp(runner.model),
                compiled=compiled,
            )
        )
        enter(runner.timeline.watching_garbage())
        enter(environment.garbage_settings(get('env_cfg') or {}))
        if get('check_finite', True):
            scaled = any(getattr(getattr(w, 'loss_scaler', None), '_enabled', False) for w in parts)
            history = runner.message_hub.history('train/loss')
            offset = runner.iter - history.seen
            LossGuard(history, lambda: offset + history.seen, scaled, runner.stopper.fail)
        runner.monitor = Monitor(
            runner, runner.timeline, probes=get('probes', True), compiled=compiled
        )
        runner.monitor.chores += [
            runner.logger.catch_up,
            runner.saver.writer.check,
            Requests(runner, self._began_ns).poll,
        ]
        if get('max_time'):
            deadline = runner.began_at + seconds('max_time', get('max_time'))
            runner.monitor.chores.append(lambda: self._mind_the_time(deadline))
        limit = get('watchdog')
        if limit is not False:
            limit_s = None if limit is None or limit is True else seconds('watchdog', limit)
            enter(Watchdog(runner, limit_s).watching())
        if isinstance(loop, TrainLoop):
            loop.step = step
        else:
            self._follow(loop)
        count = sum(parameter.numel() for parameter in runner.model.parameters())
        ranks = f' x {runner.world_size}' if runner.world_size > 1 else ''
        runner.logger.info(
            f'Training {runner.model_name} ({count:,} parameters) on {runner.device}{ranks} for '
            f'{runner.max_iters:,} steps, with seed {runner.seed}. Logs: {runner.log_dir}'
        )

    def _follow(self, loop: Any) -> None:
        """A loop from another package calls the stages itself, so they are where we come in."""
        runner, dispatch = self._runner, self._runner.call_hook
        clock = StageClock(runner.monitor, dispatch)

        def call_hook(stage: str, **kwargs: Any) -> None:
            if stage == 'after_train':
                runner.saver.writer.wait()
            if stage == 'before_train_iter' and runner.iter >= runner.stopper.check_at:
                try:
                    runner.stopper.check(runner.iter)
                except Halt as halt:
                    self.halted(halt)
                    raise SystemExit(0) from None
            clock.call(stage, **kwargs)

        runner.call_hook = call_hook
        self._stack.callback(setattr, runner, 'call_hook', dispatch)

    def _mind_the_time(self, deadline: float) -> None:
        runner = self._runner
        if runner.timeline.since >= deadline:
            runner.halt(f'max_time={runner.settings["max_time"]} is reached', save=True)

    def begin(self) -> None:
        runner = self._runner
        runner.monitor.begin()
        runner.call_hook('before_train')
        if self._generators:
            rng.restore(self._generators, runner.device)
        if any(getattr(hook, 'background', False) for hook in runner.hooks):
            runner.monitor.after_first_step.append(runner.saver.prepare)

    def validate(self) -> None:
        runner = self._runner
        generators = rng.capture(runner.device)
        before = Flattener()(snapshot.hook_states(runner))
        stream = runner.streams().get('val')
        seed_drawn = stream and stream.seed_drawn
        try:
            with runner.timeline.billing(runner.timeline.validation):
                runner.val_loop.run()
        except Halt:  # what is saved must be as it was before this validation, which is still due
            rng.restore(generators, runner.device)
            snapshot.set_hook_states(runner, revive(before))
            if stream:
                stream.seed_drawn = seed_drawn
            raise
        runner.monitor.validations += 1
        runner.train_loop.val_due = False
        runner.saver.amend()

    def halted(self, halt: Halt) -> None:
        runner = self._runner
        self.halt = halt
        runner.timeline.switch(runner.timeline.other)
        saved = self._save_here() if halt.save else None
        advice = f' Saved {saved}; --resume goes on from it.' if saved else ''
        say = runner.logger.warning if halt.signal else runner.logger.info
        say(f'Stopped after step {runner.iter}: {halt.reason}.{advice}')
        if halt.signal:
            raise halt

    def _save_here(self) -> str:
        runner, saver = self._runner, self._runner.saver
        saver.amend()
        here = runner.position()
        if not saver.latest or replace(saver.latest.position, stopped=here.stopped) != here:
            keeper = next((hook for hook in runner.hooks if hasattr(hook, 'save_now')), None)
            if keeper:
                keeper.save_now(runner)
            else:
                saver.save(SaveRequest(str(self._work_dir / f'iter_{runner.iter}.pth')))
        saver.writer.wait()
        return str(saver.latest.path)

    def end(self) -> None:
        runner, saver = self._runner, self._runner.saver
        runner.message_hub.history('train/loss').settle()
        runner.stopper.close()
        runner.stopper.refuse_if_failed(together=True)
        if not self.halt and runner.by_epoch:
            saver.amend()
        early = runner.train_loop.stop_training and not self.halt
        if early and any(getattr(hook, 'save_last', False) for hook in runner.hooks):
            self._save_here()
        with runner.timeline.billing(runner.timeline.checkpoint):
            saver.writer.wait()
        runner.call_hook('after_train')
        if not self.halt:
            saver.mark_finished()

    def failed(self, error: BaseException) -> None:
        """No exchange between ranks may happen here: the others may be gone."""
        runner = self._runner
        if 'saver' in vars(runner):
            try:
                runner.saver.writer.wait()
            except RunError as also:
                runner.logger.error(str(also))
        if runner.monitor:
            with suppress(OSError):
                runner.monitor.finish('stopped' if self.halt else 'failed', together=False)
