"""Validation and testing. Each sample counts once, however they divide among ranks."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import mmengine.runner as stock
import torch
from mmengine.evaluator import Evaluator

from runner_pkg.compat.hooks import guarding_ema
from runner_pkg.compat.metrics import collecting_with
from runner_pkg.data.fingerprints import content_of
from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.padding import without_padding
from runner_pkg.data.sharding import is_divided
from runner_pkg.distributed import comm, fsdp, wrappers
from runner_pkg.distributed.transfer import fetched
from runner_pkg.errors import RunError
from runner_pkg.evaluation.base import SampleMetric
from runner_pkg.loops.accumulation import Weight, without_nan
from runner_pkg.loops.modes import evaluating
from runner_pkg.loops.steps import Evaluated, Step
from runner_pkg.registry import LOOPS

if TYPE_CHECKING:
    from runner_pkg.runner import Runner


@dataclass
class _WeightedSum:
    """It stays a tensor until the end, so that no batch waits for the device."""

    total: Weight = 0.0
    weight: Weight = 0.0

    def add(self, value: torch.Tensor, weight: Weight) -> None:
        if isinstance(weight, torch.Tensor):
            weight = _widened(weight)
        self.total = self.total + without_nan(_widened(value), weight) * weight
        self.weight = self.weight + weight


def _widened(value: torch.Tensor) -> torch.Tensor:
    return value.double() if value.is_cpu else value.float()


@dataclass
class EvalSet:
    """`prefix` goes before the name of each of its metrics."""

    loader: ResumableLoader
    evaluator: Evaluator
    prefix: str = ''


class EvalLoop:
    """`loader` and `evaluator` are those of the set in hand, and between runs the first set's."""

    phase: str

    def __init__(
        self, runner: 'Runner', dataloader: Any, evaluator: Evaluator, fp16: bool = False
    ) -> None:
        self.runner, self.fp16 = runner, fp16
        self.step: Step = runner.step
        self.sets: list[EvalSet] = []
        self.add_set(dataloader, evaluator)
        self._in_hand = self.sets[0]
        self._losses: defaultdict[str, _WeightedSum] = defaultdict(_WeightedSum)
        self._content = 0  # a digest of this rank's samples, where the ranks may have the same
        self._ranks_counted = comm.world_size()  # 1 if they had
        self._may_stop = True
        self.is_running = False
        # The batch in hand, and the error that has ended the last evaluation, if one has.
        self.batch: Any = None
        self.error: BaseException | None = None

    def add_set(self, dataloader: Any, evaluator: Evaluator, prefix: str = '') -> None:
        metainfo = getattr(getattr(dataloader, 'dataset', None), 'metainfo', None)
        if metainfo is not None:
            evaluator.dataset_meta = metainfo
        earlier = [metric for each in self.sets for metric in each.evaluator.metrics]
        taken = [metric.save_to for metric in earlier if isinstance(metric, SampleMetric)]
        for metric in evaluator.metrics:
            if isinstance(metric, SampleMetric) and metric.save_to and metric.save_to in taken:
                tag = prefix.strip('/').replace('/', '_')
                metric.save_to = f'{str(metric.save_to).removesuffix(".jsonl")}_{tag}.jsonl'
        name = f'{self.phase} {prefix}' if self.sets else self.phase
        runner = self.runner
        loader = ResumableLoader(dataloader, name, runner.seed, runner.timeline, runner.call_hook)
        self.sets.append(EvalSet(loader, evaluator, prefix))

    @property
    def loader(self) -> ResumableLoader:
        return self._in_hand.loader

    @property
    def evaluator(self) -> Evaluator:
        return self._in_hand.evaluator

    @evaluator.setter
    def evaluator(self, evaluator: Evaluator) -> None:
        self._in_hand.evaluator = evaluator

    @property
    def dataloader(self) -> Any:
        return self.loader.dataloader

    @dataloader.setter
    def dataloader(self, dataloader: Any) -> None:
        self.loader.replace_loader(dataloader)

    def run(self) -> dict[str, Any]:
        if self.is_running:
            raise RunError(f'{self.phase}() was called from a hook of the same evaluation.')
        self.is_running, outer_loader = True, self.step.loader
        self.batch = self.error = None
        # Inside a hook the state is not whole, so a stop waits for the end of the stage.
        self._may_stop = (
            self.runner.checkpointer.interruptions.may_cut_a_validation_short
            and not self.runner.in_hook
        )
        try:
            timeline = self.runner.timeline
            with (
                timeline.during(timeline.validation),
                guarding_ema(self.runner.hooks),
                # For hooks too, which may evaluate a second time.
                collecting_with(self._join, comm.broadcast),
            ):
                return self._evaluate()
        except Exception as error:
            self.error = error
            raise
        finally:
            self.is_running, self.step.loader, self._in_hand = False, outer_loader, self.sets[0]

    def _evaluate(self) -> dict[str, Any]:
        runner, phase, train_module = self.runner, self.phase, self.runner.train_module
        runner.call_hook(f'before_{phase}')
        runner.logbook.open()
        runner.call_hook(f'before_{phase}_epoch')
        train_module.model.eval()
        # Each rank has its own BatchNorm statistics; rank 0's are the ones that are saved.
        for module in train_module.modules:
            wrappers.broadcast_state(module, only_buffers=True)
        metrics: dict[str, Any] = {}
        for each in self.sets:
            self._in_hand, self.step.loader = each, each.loader
            metrics.update({each.prefix + key: value for key, value in self._run_set().items()})
        runner.call_hook(f'after_{phase}_epoch', metrics=metrics)
        runner.call_hook(f'after_{phase}')
        return metrics

    def _run_set(self) -> dict[str, Any]:
        self._losses.clear()
        try:
            with evaluating(self.runner.train_module.loss), without_padding(self.loader):
                count = self._run_batches()
            if self._may_stop:
                self.runner.stopper.sync_and_raise()
        except BaseException:
            self._abandon()
            raise
        return self._metrics(count)

    def _abandon(self) -> None:
        for metric in self.evaluator.metrics:
            if isinstance(metric, SampleMetric):
                metric.results = []  # reading them would wait for a device that may have failed
            else:
                getattr(metric, 'results', []).clear()
        self.loader.batch = self.loader.stand_ins = 0

    @property
    def _should_stop(self) -> bool:
        return self._may_stop and self.runner.stopper.wanted is not None

    @torch.no_grad()
    def _run_batches(self) -> int:
        loader, timeline = self.loader, self.runner.timeline
        model, count, self._content = self.runner.train_module.model, 0, 0
        compares = comm.world_size() > 1 and not is_divided(loader.dataloader)
        is_sharded = fsdp.is_sharded(model)  # each forward then needs all ranks
        starting = timeline.phase('validation', 'validation loader start')
        waiting = timeline.phase('validation', 'validation data')
        for batch in loader.batches(starting, waiting, with_all_ranks=is_sharded):
            if loader.stand_ins:
                self._forward(batch)
            else:
                self._content += content_of(batch) if compares else 0
                count += self.run_iter(loader.batch - 1, batch)
            if comm.any_rank([self._should_stop])[0] if is_sharded else self._should_stop:
                break
        if is_sharded:
            fsdp.reshard(model)
        return count

    @torch.no_grad()  # hooks call it too
    def run_iter(self, batch_idx: int, batch: Any) -> int:
        runner, phase = self.runner, self.phase
        self.batch = batch
        runner.call_hook(f'before_{phase}_iter', batch_idx=batch_idx, data_batch=batch)
        result = self._forward(batch)
        for name, losses in result.losses.items():
            for loss, weight in losses:
                self._losses[name].add(loss, weight)
        self.evaluator.process(data_samples=result.samples, data_batch=batch)
        runner.call_hook(
            f'after_{phase}_iter', batch_idx=batch_idx, data_batch=batch, outputs=result.outputs
        )
        self.batch = None
        return len(result.samples) if hasattr(result.samples, '__len__') else 1

    def note(self, name: str, value: Any) -> None:
        """A number of the batch in hand. Its mean over samples joins the metrics."""
        if not self.loader.stand_ins:
            self._losses[name].add(
                torch.as_tensor(value).detach(), self.step.samples_in(self.batch)
            )

    def _forward(self, batch: Any) -> Evaluated:
        with torch.autocast(self.runner.train_module.device.type, enabled=self.fp16):
            wanted = bool(self.evaluator.metrics)
            return self.step.evaluate(batch, self.phase, samples_wanted=wanted)

    def _join(self, results: list[Any]) -> list[Any]:
        """All ranks' results of a metric, in the order in which the samples were dealt out."""
        missing = object()
        shares = comm.gather(results)[: self._ranks_counted]
        rows = itertools.zip_longest(*shares, fillvalue=missing)
        return [result for row in rows for result in row if result is not missing]

    def _metrics(self, count: int) -> dict[str, Any]:
        sums = fetched({name: (each.total, each.weight) for name, each in self._losses.items()})
        mine = count, self._content, {name: list(map(float, pair)) for name, pair in sums.items()}
        counts, contents, parts = zip(*comm.all_gather(mine), strict=True)
        repeat_each_other = contents[0] and len({*zip(counts, contents, strict=True)}) == 1
        self._ranks_counted = 1 if repeat_each_other else len(counts)
        counts, parts = counts[: self._ranks_counted], parts[: self._ranks_counted]
        metrics: dict[str, Any] = self.evaluator.evaluate(sum(counts))
        losses = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            total, weight = map(sum, zip(*(p[name] for p in parts if name in p), strict=True))
            losses[name] = total / weight if weight else math.nan
        is_own = self.runner.train_module.evaluates_itself(self.phase)
        if is_own and any('loss' in name for name in losses) and not self.step.context.eval_step:
            losses[f'{self.phase}_loss'] = sum(v for name, v in losses.items() if 'loss' in name)
        # The model's other numbers give way to a metric of the same name.
        return {**metrics, **{k: v for k, v in losses.items() if 'loss' in k or k not in metrics}}


@LOOPS.register_module()
class ValLoop(EvalLoop):
    phase = 'val'


@LOOPS.register_module()
class TestLoop(EvalLoop):
    phase = 'test'


stock.ValLoop.register(ValLoop)
stock.TestLoop.register(TestLoop)
