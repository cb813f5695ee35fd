"""Listening to torch while a script trains, and keeping its timeline. It imports no mmengine."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from runner_pkg.analysis.timeline import RunSetup
from runner_pkg.compat import heap
from runner_pkg.compat.autograd import wrapping_backward
from runner_pkg.compat.collectives import before_ddp_waits, rendezvous_store
from runner_pkg.compat.dynamo import never_compiled
from runner_pkg.compat.loader_events import around_loaders, iterating_with
from runner_pkg.data import workers
from runner_pkg.data.probe import END
from runner_pkg.distributed import comm
from runner_pkg.distributed.cores import cores_of, own_share
from runner_pkg.logs.run_folder import claim_timestamp
from runner_pkg.profiling.data_probe import MAX_PADDINGS, BatchCostProbe
from runner_pkg.profiling.loader_facts import loader_facts
from runner_pkg.profiling.monitor import Monitor
from runner_pkg.profiling.probes import ProbeTargets
from runner_pkg.profiling.sampler import RunSampler
from runner_pkg.profiling.scripts.loop import Feed, ScriptLoop
from runner_pkg.profiling.scripts.running import EnoughSteps
from runner_pkg.profiling.scripts.search import leaves_of, models_and_optimizers
from runner_pkg.profiling.step_facts import trained_by
from runner_pkg.timer import Timeline


class Watch:
    """`monitor` exists once the first backward has run."""

    def __init__(
        self, timeline: Timeline, sampler: RunSampler, work_dir: Path, steps: int | None
    ) -> None:
        self.monitor: Monitor | None = None
        self._timeline, self._sampler, self._work_dir = timeline, sampler, work_dir
        self._last_step = steps
        self._loop = ScriptLoop(timeline, self)
        self._owner = os.getpid(), threading.get_ident()
        self._feeds: dict[int, Feed] = {}  # by the id of a loader
        self._iterators: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._found: list[weakref.ref[nn.Module]] = []  # a script may build one model after another
        self._validation: list[BatchCostProbe] = []
        self._fetching: Feed | None = None
        self._in_backward = self._is_ddp = self._began_in_training = False
        self._updates = 0
        self._leaves: set[int] = set()  # of the first backward

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(around_loaders(self._start, self._fetch, self._index))
            stack.enter_context(wrapping_backward(self._timed))
            stack.enter_context(register_optimizer_step_pre_hook(never_compiled(self._updating)))
            stack.enter_context(register_optimizer_step_post_hook(never_compiled(self._updated)))
            stack.enter_context(self._timeline.watching_garbage())
            yield

    def _is_the_loop(self) -> bool:
        """Not a forked process, another thread, or a call inside one that is being timed."""
        busy = self._fetching is not None or self._in_backward
        return not busy and (os.getpid(), threading.get_ident()) == self._owner

    # Loaders

    def _start(self, original: Callable[[], Any], loader: Any) -> Any:
        if not self._is_the_loop():
            return original()
        feed = self._feed_of(loader)
        self._loop.begin_pass(feed)
        timed = feed.facts['workers'] and hasattr(loader, '__dict__')
        collate = (
            {'collate_fn': workers.Collate(loader.collate_fn, id(feed.probe))} if timed else {}
        )
        self._fetching = feed
        try:
            with iterating_with(loader, **collate):
                iterator = original()
        finally:
            self._fetching = None
        with suppress(TypeError):  # not one of torch's
            self._iterators[iterator] = feed
        return iterator

    def _feed_of(self, loader: Any) -> Feed:
        """A new loader in each epoch goes on as the one before it."""
        feed, trained = self._feeds.get(id(loader)), self._loop.feed
        if feed is None or feed.loader() is not loader:
            feed = Feed(loader_facts(loader), weakref.ref(loader))
            feed.probe.timing_wanted = True
            if trained and trained.facts == feed.facts and trained.loader() is None:
                feed, trained.loader = trained, feed.loader
            self._feeds = {key: each for key, each in self._feeds.items() if each.loader()}
            self._feeds[id(loader)], workers.probes_by_id[id(feed.probe)] = feed, feed.probe
        return feed

    def _fetch(self, original: Callable[[], Any], iterator: Any) -> Any:
        feed = self._iterators.get(iterator) if self._is_the_loop() else None
        if feed is None:
            return original()
        self._loop.before_batch(feed)
        if feed.validating and self.monitor and not self._validation:
            self._validation, feed.probe.paddings_wanted = [feed.probe], MAX_PADDINGS
        self._fetching = feed
        try:
            batch = feed.probe.next_of(iter(original, END))
        finally:
            self._fetching = None
        if batch is END:
            self._loop.end_pass(feed)
            raise StopIteration
        self._loop.after_batch(feed)
        return batch

    def _index(self, indices: Any) -> Any:
        if (feed := self._fetching) is None or (os.getpid(), threading.get_ident()) != self._owner:
            return indices
        number, feed.asked = feed.asked, feed.asked + 1
        return workers.IndicesWithSeed(
            indices, None, None if feed.validating else feed.probe.timer_for(number)
        )

    # Backward and optimizers

    def _timed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not self._is_the_loop():
                return original(*args, **kwargs)
            self._stop_if_enough()
            if not self._loop.is_training:
                self._leaves = {*map(id, leaves_of(args[0] if args else kwargs.get('tensors')))}
            self._loop.before_backward()
            if self._is_ddp and args and getattr(args[0], 'requires_grad', False):
                before_ddp_waits(args[0], lambda: self._timeline.switch(self._timeline.ranks))
            self._in_backward = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_backward = False
            self._loop.after_backward()
            return result

        return never_compiled(backward)

    def _updating(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_the_loop():
            self._optimizers[optimizer], self._loop.has_optimizer = None, True
            self._loop.before_update()

    def _updated(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_the_loop():
            self._updates += 1
            if self.monitor and self.monitor.probes:
                self.monitor.probes.step_probe.note_update(optimizer)
            self._loop.after_update(is_first=optimizer is next(iter(self._optimizers), None))

    # What the loop asks

    def _has_left_training(self) -> bool:
        """A model may be trained in eval mode, as it was at its first backward."""
        model = self._found[0]() if self._found else None
        return model is not None and self._began_in_training and not model.training

    def is_evaluating(self) -> bool:
        return self._has_left_training() or not torch.is_grad_enabled()

    def begin_training(self) -> None:
        try:
            self._begin()
        except Exception as error:  # which must not end the script
            self.monitor = None
            warnings.warn(f'runner_pkg cannot watch this script: {error!r}', stacklevel=1)

    def _begin(self) -> None:
        timeline, feed = self._timeline, self._loop.feed
        with timeline.during(timeline.profiling):
            models, optimizers = models_and_optimizers(
                {*self._leaves, *trained_by([*self._optimizers])}
            )
        models = models or [nn.Module()]
        self._loop.has_optimizer = bool(self._optimizers or optimizers)
        self._sampler.is_evaluating = self._has_left_training
        self._found, self._began_in_training = list(map(weakref.ref, models)), models[0].training
        parallel = nn.parallel.DistributedDataParallel
        self._is_ddp = any(isinstance(m, parallel) for e in models for m in e.modules())
        probe = feed.probe if feed else None
        self.monitor = Monitor(timeline, self._folder(), warnings.warn, sampler=self._sampler)
        facts = RunSetup(
            cores=cores_of([own_share()]),
            local_ranks=int(os.environ.get('LOCAL_WORLD_SIZE', 1)),
            threads=torch.get_num_threads(),
            sharded=any(hasattr(each, 'set_requires_gradient_sync') for each in models),
            checkpoint_hook='',
            script=True,
            frees_memory=heap.can_be_tuned(),
            loader_in_config=feed is not None,
            **(feed.facts if feed else {}),
        )
        if feed is None:
            self.monitor.unseen.append('data loading apart from forward, with no DataLoader')
        targets = ProbeTargets(
            models=lambda: [model for each in self._found if (model := each()) is not None],
            optimizers=lambda: list(self._optimizers),
            dataset=lambda: getattr(feed and feed.loader(), 'dataset', None),
            validation=lambda: self._validation,
        )
        self.monitor.begin(targets, facts, 0, probe)

    def _folder(self) -> Path:
        """Ranks agree on it through their store: an exchange could meet one of the script's."""
        self._work_dir.mkdir(parents=True, exist_ok=True)
        name = claim_timestamp(self._work_dir) if comm.rank() == 0 else ''
        if comm.world_size() > 1:
            store, attempt = rendezvous_store(), os.environ.get('TORCHELASTIC_RESTART_COUNT')
            if name:
                store.set(f'runner_pkg/folder/{attempt}', name)
            name = store.get(f'runner_pkg/folder/{attempt}').decode()
        return self._work_dir / name

    def before_step(self) -> None:
        self._stop_if_enough()
        if self.monitor and self._timeline.take_tick():
            steps, updates = self._timeline.steps, self._updates or self._timeline.steps
            accumulation = max(1, round(steps / max(1, updates)))
            self.monitor.facts = replace(self.monitor.facts, accumulation=accumulation)
            self.monitor.tick()

    def _stop_if_enough(self) -> None:
        if self._last_step is not None and self._timeline.steps >= self._last_step:
            raise EnoughSteps

    def finish(self, state: str) -> Monitor | None:
        if self.monitor:
            self._loop.end()
            self.monitor.finish(state, together=False)
        return self.monitor
