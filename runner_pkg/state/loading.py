"""How a run starts: initialise the model, then load weights or go back to a checkpoint."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner_pkg.compat.hooks import averages_from_the_model
from runner_pkg.compat.modules import with_layer_versions
from runner_pkg.config.diff import config_changes, describe_changes
from runner_pkg.config.sections import LoadKeys
from runner_pkg.distributed import comm, fsdp, launch, rng, wrappers
from runner_pkg.errors import CheckpointError, InputError, ResumeWarning, a_few
from runner_pkg.logs.redact import redact_text
from runner_pkg.loops.loss import load_loss_state, loss_parameters, loss_state
from runner_pkg.loops.preparation import apply_memory_options, initialise
from runner_pkg.loops.train import Position
from runner_pkg.state import frozen, reshaping, weights
from runner_pkg.state.catalog import Found
from runner_pkg.state.checkpointer import Checkpointer, Latest, Resumed
from runner_pkg.state.migration import migrated
from runner_pkg.state.parts.base import Saved
from runner_pkg.state.plain import revive
from runner_pkg.state.reopening import going_on_from
from runner_pkg.state.sources import fetch, set_aside
from runner_pkg.state.start_plan import StartPlan, StartRequest, set_old_files_aside
from runner_pkg.state.store import is_remote


class CheckpointLoader:
    """`load_weights` is the runner's `load_checkpoint`, which a subclass may override."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        request: StartRequest,
        load_weights: Callable[[str], object],
    ) -> None:
        self.request = request
        self.resumes = bool(request.resume)  # mmengine's hooks read it as `runner._resume`
        self._checkpointer, self._load_weights = checkpointer, load_weights
        self._context, self._state = checkpointer.context, checkpointer.state
        self._loops, self._train_module = checkpointer.loops, checkpointer.state.train_module
        self._has_started = False
        self._takes_optimizer = self._takes_schedulers = True
        self._loaded_from: str | None = None
        # Files that are being read for frozen weights. Two that name each other must not loop.
        self._open_bases: set[str] = set()

    def ask(self, *, resume: object, load_from: object) -> None:
        """Start in another way than the config says."""
        self.request = StartRequest.of(resume, load_from, restarted=self.request.restarted)
        self.resumes = bool(resume)

    @contextmanager
    def _shown_to_hooks(self, *, as_a_resume: bool) -> Iterator[None]:
        before, self.resumes = self.resumes, as_a_resume
        try:
            yield
        finally:
            self.resumes = before

    def _plan(self) -> StartPlan:
        return self.request.decide(self._checkpointer.catalog(), self._context.logger.warning)

    def load_for_training(self) -> bool:
        """False means that the run was finished already. A second `train()` just goes on."""
        checkpointer = self._checkpointer
        checkpointer.resumed, checkpointer.resume_warnings = None, []
        if not (self._has_started or self._start()):
            return False
        self._state.refuse_what_cannot_be_saved()
        checkpointer.note_initial_state()
        checkpointer.count_updates_from_here()
        self._state.before_hooks()
        return True

    def _start(self) -> bool:
        """Start afresh, from weights or from a checkpoint, and say whether steps are left."""
        logger = self._context.logger
        self._prepare_the_model()
        if comm.rank() == 0:
            self._checkpointer.catalog().send_what_was_left()
        comm.all_gather(None)  # a barrier
        plan = self._plan()
        self.resumes = plan.checkpoint is not None
        finished = False
        if plan.checkpoint:
            finished = self._restore(plan.checkpoint, tell_hooks=True)
        else:
            if plan.sought_newest:
                self._say_that_there_is_none()
            _ = self._state.model.as_built  # cached now, before a load can reshape the model
            if plan.weights and not self._train_module.weights_loaded:
                # A job that is started again may have set its own `load_from` aside.
                self._load_weights(set_aside(plan.weights) if plan.sought_newest else plan.weights)
        self._train_module.weights_loaded = True
        if finished:
            logger.info(
                f'This run finished after step {self._loops.iter}, so there is nothing to do. '
                'Raise max_epochs or max_iters to train on.'
            )
        else:
            resumed = self._checkpointer.resumed
            is_exact = not (
                resumed is None or resumed.config_changed or self._checkpointer.resume_warnings
            )
            set_old_files_aside(self._context, self._checkpointer.catalog(), plan, is_exact)
            launch.note_agent(self._context.folder.work_dir)
            if not plan.checkpoint:
                self._note_frozen()
        self._has_started = True
        return not finished

    def _say_that_there_is_none(self) -> None:
        catalog, logger = self._checkpointer.catalog(), self._context.logger
        text = f'No checkpoint in {catalog.home}: starting afresh.'
        if aside := catalog.last_set_aside() if comm.rank() == 0 else None:
            logger.warning(
                f'{text} An earlier run was set aside; to go on with it, use --resume {aside}'
            )
        else:
            logger.info(text)

    def load_for_evaluation(self) -> None:
        """OpenMMLab's test scripts set `load_from`, and leave a `resume=True` in the config."""
        request = self.request
        if not self._train_module.weights_loaded:
            is_named = not request.resume or (request.resume is True and request.load_from)
            plan = StartPlan(weights=request.load_from) if is_named else self._plan()
            source = str(plan.checkpoint.path) if plan.checkpoint else plan.weights
            if source:
                self._load_weights(source)

    def load_now(self) -> None:
        """For `Runner.load_or_resume`: load or resume at once, and not only in `train()`."""
        if self._train_module.weights_loaded:
            return
        found = self._plan().checkpoint if self._loops.train is not None else None
        if found:
            self._restore(found, tell_hooks=False)
            self._train_module.weights_loaded = True
        else:
            self.load_for_evaluation()

    def resume_now(self, name: str, optimizer: bool, schedulers: bool) -> None:
        """`train()` restores it again, once hooks are ready for `after_load_checkpoint`."""
        self.request = StartRequest(name, self.request.load_from)
        self.resumes, self._has_started = True, False
        self._takes_optimizer, self._takes_schedulers = optimizer, schedulers
        found = self._plan().checkpoint
        assert found is not None
        self._restore(found, tell_hooks=False)
        self._train_module.weights_loaded = True

    def _without_unwanted_parts(self, saved: Saved) -> Saved:
        """`Runner.resume` can be told to leave out the optimizer or the schedulers."""
        content, shared = saved.content.copy(), saved.shared.copy()
        if not self._takes_optimizer:
            content.pop('optimizer', None)
            shared.update({'groups': []} if shared else {})
        if not self._takes_schedulers:
            content.pop('param_schedulers', None)
            shared.update(self._state.schedule.entries_as_built() if shared else {})
        return replace(saved, content=content, shared=shared)

    def go_back(self, found: Found, *, tell_hooks: bool) -> None:
        """Restore a checkpoint in the middle of a run."""
        state, checkpointer = self._state, self._checkpointer
        state.reset()
        with self._shown_to_hooks(as_a_resume=True):
            saved = self._unpack(found, tell_hooks=tell_hooks)
        checkpointer.resume_warnings += state.restore(saved)
        checkpointer.resume_warnings += self._loops.move_to(Position(**saved.shared['position']))
        checkpointer.go_back_to(self._loops.iter)
        checkpointer.count_updates_from_here()
        self._train_module.set_training()
        checkpointer.finish_load()
        checkpointer.load_deferred()

    def _prepare_the_model(self) -> None:
        context, train_module = self._context, self._train_module
        if not (train_module.weights_loaded or fsdp.is_sharded(train_module.module)):
            with context.logger.file_only():
                if initialise(train_module.module):
                    wrappers.broadcast_state(train_module.module)
        apply_memory_options(train_module.module, context.settings)
        if comm.rank() and not context.settings.randomness.diff_rank_seed:
            # Equal seeds built equal weights and data. From here each rank has its own noise.
            torch.manual_seed(rng.derive(context.seed, 'device', comm.rank())[0])
            rng.seed_host(context.seed, 'rank', comm.rank())

    def _note_frozen(self) -> None:
        """With `save_frozen=False`, find the weights that checkpoints can leave out."""
        left_out, source = self._checkpointer.frozen, self._loaded_from
        if left_out.saved:
            return
        if source:  # a file of this work_dir has just been set aside
            source = (
                redact_text(source)
                if is_remote(source)
                else os.path.abspath(fetch(set_aside(source)))
            )
        left_out.find_in(self._train_module.module, source)

    def _put_back_frozen(self, content: Mapping[str, Any], path: object, spare: str | None) -> None:
        """Complete a file that was saved with `save_frozen=False`.

        The weights come from the model as built, or else from that run's `load_from`. If that is
        not on the disk, as when it was a URL or has moved, `spare` is read in its place.
        """
        left_out = content.get('runner_pkg', {}).get('left_out')
        if not left_out:
            return
        module, base = self._train_module.module, left_out['load_from']
        if base and spare and not comm.broadcast(os.path.exists(base)):
            base = spare
        differing = frozen.put_back(content, left_out, module)
        if comm.any_rank([bool(differing)])[0] and base and base not in self._open_bases:
            # Hooks must see a load of weights, as in the run that loaded this file, not a resume.
            self._open_bases.add(base)
            try:
                with self._shown_to_hooks(as_a_resume=False):
                    self.read_weights(set_aside(base), strict=False, phase='train')
            except InputError as error:
                raise InputError(f'{path} needs the frozen weights of its {error}') from None
            finally:
                self._open_bases.remove(base)
            differing = frozen.put_back(content, left_out, module)
        if differing := next(filter(None, comm.all_gather(differing)), []):
            origin = f'{redact_text(base)} as it was' if base else 'the same pretrained weights'
            raise CheckpointError(
                f'{path} was saved without its frozen weights, and this model has others: '
                f'{a_few(differing)}. Build it as that run did: from {origin}, in the same dtype, '
                f'and with randomness.seed={content["meta"]["seed"]}.'
            )

    def read_weights(
        self,
        source: str,
        *,
        strict: bool,
        phase: str | None,
        renames: Sequence[tuple[str, str]] = (),
    ) -> dict[str, Any]:
        """Load weights alone, and return the file's content. `renames` change its keys."""
        context, train_module = self._context, self._train_module
        trust = bool(context.settings.get('trust_checkpoint'))
        arguments = self._checkpointer.catalog().arguments_for(source)
        as_built, shown = self._state.model.as_built, redact_text(source)
        content = weights.read_on_all_ranks(
            source, train_module.module, trust=trust, backend_args=arguments
        )
        for pattern, text in renames:
            state = content['state_dict']
            renamed = {re.sub(pattern, text, key): value for key, value in state.items()}
            content['state_dict'] = with_layer_versions(renamed, state)
        shared = content.get('runner_pkg', {}).get('shared', {})
        is_own = shared.get('model_as_built') == as_built
        keys = LoadKeys() if is_own and phase != 'train' else context.settings.load_keys
        content['state_dict'] = weights.part_named_by(keys, content)
        if is_own and phase != 'train':  # a new run's hooks will change the model from the start
            others = shared.get('replaced_layers', {})
            reshaping.refuse_other_layers(train_module.module, content['state_dict'], others, shown)
            reshaping.make_room(train_module.module, content['state_dict'], train_module.device)
        self._put_back_frozen(content, shown, None)
        has_averages = self.resumes and 'ema_state_dict' in content
        with nullcontext() if has_averages else averages_from_the_model(self._state.hooks):
            context.call_hook('after_load_checkpoint', checkpoint=content)
            if is_own and phase != 'train' and not train_module.has_own_step:
                skips = context.settings.load_keys.skips
                reshaping.refuse_added_layers(
                    train_module.module, content['state_dict'], skips, shown
                )
            weights.load_matching(
                train_module.module,
                content['state_dict'],
                source,
                context.logger,
                strict=strict,
                whole=phase in ('val', 'test', 'predict'),
                keys=keys,
                frozen=train_module.frozen,
                adapter=content.get('adapter_config'),
            )
        wanted = loss_state(train_module)
        if phase == 'train':  # a new run takes what the loss has learned, but counts anew
            wanted = {key: each for key, each in wanted.items() if isinstance(each, nn.Parameter)}
        fresh = load_loss_state(train_module, content.get('loss_state_dict', {}), wanted)
        learned = [name for name in fresh if name in loss_parameters(train_module)]
        if learned and phase != 'train':
            context.logger.warning(
                f"The file lacks the loss's {a_few(learned)}: they stay as built."
            )
        train_module.weights_loaded, self._loaded_from = True, source
        return content

    def _restore(self, found: Found, *, tell_hooks: bool) -> bool:
        """Put every part back, and say whether the saved run had finished."""
        self._checkpointer.note_initial_state()
        saved = self._without_unwanted_parts(self._unpack(found, tell_hooks=tell_hooks))
        ours, meta = found.content.get('runner_pkg', {}), saved.content['meta']
        reasons = self._state.restore(saved)
        changes = describe_changes(saved.changes)
        position, finished = Position(meta.get('epoch', 0), meta['iter'], batch=-1), False
        if saved.ranks:
            position, sidecar = Position(**saved.shared['position']), ours.get('sidecar', {}).copy()
            was_stopped = position.stopped
            position = going_on_from(position, saved, self._checkpointer)
            is_reopened = (
                self._loops.limit > saved.shared['limit'] or position.stopped < was_stopped
            )
            finished = sidecar.pop('finished', False) and not is_reopened
            if (catalog := self._checkpointer.catalog()).holds(found):
                versions = self._checkpointer.versions()
                arguments = catalog.arguments_for(found.source)
                latest = Latest(found.source, ours['id'], position, versions, sidecar, arguments)
                self._checkpointer.latest = latest
        if 'saved_inside' in ours:
            reasons.append(
                ResumeWarning(
                    f'a hook saved it inside {ours["saved_inside"]}, where state is not whole',
                    certain=False,
                )
            )
        reasons += self._loops.move_to(position)
        if tell_hooks and not finished:
            writer = saved.shared.get('folders', [''])[-1]
            resumed = Resumed(
                found.path, found.source, ours.get('id', ''), writer, position.iter, bool(changes)
            )
            self._checkpointer.resumed, self._checkpointer.resume_warnings = resumed, reasons
            self._announce(found, position, changes)
        return finished

    def _unpack(self, found: Found, *, tell_hooks: bool) -> Saved:
        if 'shards' in found.content.get('runner_pkg', {}):
            from runner_pkg.state import sharded  # torch.distributed.checkpoint is slow to import

            sharded.fill(found.path, found.content, self._train_module.model)
        content = migrated(revive(found.content))
        self._put_back_frozen(content, found.path, self.request.load_from)
        self._checkpointer.frozen.go_on_from(content)
        if tell_hooks:
            self._context.call_hook('after_load_checkpoint', checkpoint=content)
        ours = content.get('runner_pkg', {})
        noted: dict[str, Any] = {**ours, **ours.get('sidecar', {})}
        changes = config_changes(
            content.get('meta', {}).get('cfg', ''), self._context.cfg.redacted_text
        )
        return Saved(found.path, content, noted.get('shared', {}), noted.get('ranks', []), changes)

    def _announce(self, found: Found, position: Position, changes: list[str]) -> None:
        logger = self._context.logger
        epoch = f' (epochs done: {position.epoch})' if self._loops.by_epoch else ''
        logger.info(f'Resuming from {found.source} after step {position.iter}{epoch}.')
        if changes:
            logger.info('The config has changed since then:\n  ' + '\n  '.join(changes))
