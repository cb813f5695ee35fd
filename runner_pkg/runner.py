"""The Runner: what users and hooks call, and the life cycle of a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner_pkg.builders import hooks, services
from runner_pkg.builders.parts import Parts
from runner_pkg.distributed import wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.engine.stopping import Halt
from runner_pkg.engine.training import Training
from runner_pkg.errors import InputError, RunError
from runner_pkg.registry import RUNNERS
from runner_pkg.state import resuming, weights
from runner_pkg.state.saving import SaveRequest


@RUNNERS.register_module()
class Runner(Parts):
    """Trains, validates and tests one model.

    Keyword arguments are the config's top-level keys; `cfg` supplies those that are not given.
    Loaders, the optimizer and the schedulers are built on first use, so testing needs no
    training data, and `train()` builds all that it needs before the first step.
    """

    @classmethod
    def from_cfg(cls, cfg: Any) -> 'Runner':
        return cls(cfg=cfg)

    def register_hook(self, hook: Any, priority: str | int | None = None) -> Any:
        built = hooks.build_hook(hook, priority)
        self._dispatcher.register(built)
        return built

    def unregister_hook(self, hook: Any) -> None:
        self.hooks.remove(hook)
        self._dispatcher.rebuild()

    def register_custom_hooks(self, hooks: list[Any]) -> None:
        for hook in hooks:
            self.register_hook(hook)

    def halt(self, reason: str, *, save: bool = False) -> None:
        """End training cleanly after the current step."""
        self.stopper.request(Halt(reason, save=save))

    def request_save(self, request: SaveRequest) -> None:
        """Save in the background, once the hooks of this stage have run. Call it on every rank."""
        self._dispatcher.deferred.append(lambda: self.saver.save(request))
        if self._dispatcher.stage is None:
            self._dispatcher.run_deferred()

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        """Save now, and return when the file is safe. `by_epoch` is not needed to place it."""
        request = SaveRequest(
            os.path.join(out_dir, filename),
            latest=False,
            optimizer=save_optimizer and self.optim_wrapper is not None,
            schedulers=save_param_scheduler,
            background=False,
            meta=meta or {},
            backend_args=backend_args or file_client_args,
        )
        self.saver.save(request, together=wrappers.is_sharded(self.model))

    def load_checkpoint(
        self, filename: str | os.PathLike[str], map_location: Any = 'cpu', strict: bool = False
    ) -> dict[str, Any]:
        """Load weights alone. The file is read on the CPU, whatever `map_location` says."""
        source = os.fspath(filename)
        content = weights.read_on_all_ranks(source, trust=self.store.trust)
        self.call_hook('after_load_checkpoint', checkpoint=content)
        weights.load_matching(
            unwrap(self.model),
            content['state_dict'],
            source,
            self.logger,
            strict=strict,
            whole=self.phase == 'test',
        )
        self._has_loaded = True
        return content

    def resume(self, filename: str | os.PathLike[str]) -> None:
        """Go to where a checkpoint was made. `train()` goes on from there."""
        self._resume = os.fspath(filename)
        found = resuming.find(self.store, self._resume, self.logger.warning)
        assert found is not None
        resuming.restore(self, found, tell_hooks=False)

    def train(self) -> Any:
        for key in ('train_dataloader', 'train_cfg', 'optim_wrapper'):
            if self.settings.get(key) is None:
                raise self._missing(key, 'train()')
        self.training = Training(self)
        with self.training.holding_the_folder(), self._running('train'):
            self.training.run()
        return self.model

    def val(self) -> dict[str, Any]:
        return self._evaluate('val')

    def test(self) -> dict[str, Any]:
        return self._evaluate('test')

    def _evaluate(self, phase: str) -> dict[str, Any]:
        with self._running(phase), self.stopper.catching_signals():
            loop = getattr(self, f'{phase}_loop')
            if loop is None:
                raise self._missing(f'{phase}_dataloader', f'{phase}()')
            self.call_hook('before_run')
            if not self._has_loaded:
                found = self._resume and resuming.find(
                    self.store, self.resume_source(), self.logger.warning
                )
                if found or self._load_from:
                    self.load_checkpoint(found.path if found else self._load_from)
            metrics: dict[str, Any] = loop.run()
            self.call_hook('after_run')
        return metrics

    @contextmanager
    def _running(self, phase: str) -> Iterator[None]:
        """However the run ends: say where, tell the hooks, and close everything."""
        self.phase = phase
        self.timeline.switch(self.timeline.startup)
        services.make_current(self.logger, self.message_hub, self.default_scope)
        self._dispatcher.rebuild()
        self.logger.reopen()
        self.logger.debug('Hooks: %s', ', '.join(type(hook).__name__ for hook in self.hooks))
        try:
            yield
        except BaseException as error:
            failure = SystemExit(error.status) if isinstance(error, Halt) else error
            self._say_where(failure)
            self._dispatcher.fail(failure)
            if self.training:
                self.training.failed(failure)
            if failure is error:
                raise
            raise failure from None
        else:
            if self.stopper.wanted and self.stopper.wanted.signal:  # it came after the last step
                raise SystemExit(self.stopper.wanted.status)
        finally:
            self.stopper.reset()
            for stream in self.streams().values():
                stream.close(at_once=sys.exc_info()[0] is not None)
            self.training = self.monitor = None
            if 'visualizer' in vars(self):
                self.visualizer.close()
            self.logger.file.close()
            self.timeline.switch(self.timeline.idle)

    def _say_where(self, error: BaseException) -> None:
        if isinstance(error, InputError | RunError):
            self.logger.error(str(error), extra={'file_only': True})
        elif isinstance(error, Exception):
            rank = f' on rank {self.rank}' if self.world_size > 1 else ''
            where = f'Failed{rank} in {self.timeline.current.label} at iteration {self.iter}.'
            self.logger.error(where, exc_info=error, extra={'file_only': True})
            if hasattr(error, 'add_note'):
                error.add_note(where)
            else:
                self.logger.error(where)
