"""Validation and testing. Each sample counts once, however they divide among ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import mmengine.runner as stock
import torch

from runner_pkg import compat
from runner_pkg.data.stream import Stream
from runner_pkg.distributed import comm, wrappers
from runner_pkg.distributed.wrappers import unwrap
from runner_pkg.loops import steps
from runner_pkg.registry import LOOPS


class EvalLoop:
    phase: str

    def __init__(self, runner: Any, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        self.runner, self.fp16 = runner, fp16
        self.stream = Stream(dataloader, self.phase, runner.seed, runner.timeline)
        self.evaluator = evaluator
        metainfo = getattr(getattr(dataloader, 'dataset', None), 'metainfo', None)
        if metainfo is not None:
            self.evaluator.dataset_meta = metainfo
        self._losses: defaultdict[str, list[Any]] = defaultdict(lambda: [0.0, 0])

    @property
    def dataloader(self) -> Any:
        return self.stream.loader

    def run(self) -> dict[str, Any]:
        runner, phase = self.runner, self.phase
        timeline = runner.timeline
        with timeline.billing(timeline.validation):
            runner.call_hook(f'before_{phase}')
            runner.call_hook(f'before_{phase}_epoch')
            runner.model.eval()
            # Each rank has its own BatchNorm statistics; rank 0's are the ones that are saved.
            wrappers.broadcast_state(unwrap(runner.model), only_buffers=True)
            self._losses.clear()
            try:
                count = self._run_batches()
                if comm.world_size() > 1 or runner.stopper.wanted:
                    runner.stopper.agree()
            except BaseException:
                for hook in reversed(runner.hooks):
                    compat.undo_evaluation(hook)
                for metric in self.evaluator.metrics:
                    getattr(metric, 'results', []).clear()
                self.stream.batch = 0
                raise
            metrics = self._metrics(count)
            runner.call_hook(f'after_{phase}_epoch', metrics=metrics)
            runner.call_hook(f'after_{phase}')
        return metrics

    @torch.no_grad()
    def _run_batches(self) -> int:
        runner, stream, timeline = self.runner, self.stream, self.runner.timeline
        sharded, count = wrappers.is_sharded(runner.model), 0
        starting = timeline.line('validation', 'validation loader start')
        batches = stream.batches(starting, timeline.line('validation', 'validation data'))
        for batch in self._in_step(batches) if sharded else batches:
            count += self.run_iter(stream.batch - 1, batch)
            if runner.monitor and timeline.since >= runner.monitor.due_at:
                runner.monitor.keep_alive()
            if runner.stopper.wanted and not sharded:
                break
        return count

    def run_iter(self, batch_idx: int, batch: Any) -> int:
        runner, phase = self.runner, self.phase
        runner.call_hook(f'before_{phase}_iter', batch_idx=batch_idx, data_batch=batch)
        samples, outputs, losses = self._forward(batch)
        for name, values in losses.items():
            for value, weight in values:
                self._losses[name][0] += value.double() * weight if value.is_cpu else value * weight
                self._losses[name][1] += weight
        self.evaluator.process(data_samples=samples, data_batch=batch)
        runner.call_hook(
            f'after_{phase}_iter', batch_idx=batch_idx, data_batch=batch, outputs=outputs
        )
        return len(samples) if hasattr(samples, '__len__') else 1

    def _forward(self, batch: Any) -> steps.Evaluated:
        with torch.autocast(self.runner.device.type, enabled=self.fp16):
            wanted = bool(self.evaluator.metrics)
            return steps.evaluate(self.runner, self.phase, batch, samples_wanted=wanted)

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Each FSDP forward needs all ranks, so one that has run out repeats a batch, uncounted.

        The ranks ask each other before each batch, because a loader need not know its length.
        """
        spare = None
        for number in itertools.count():
            batch = next(batches, None)
            stopping, *having = comm.any_rank(
                [bool(self.runner.stopper.wanted)]
                + [batch is not None and rank == comm.rank() for rank in range(comm.world_size())]
            )
            if stopping or not any(having):
                break
            if number == 0 and not all(having):
                spare = comm.broadcast(batch, source=having.index(True))
            if batch is None:
                self._forward(spare)
            else:
                spare = batch
                yield batch
        for module in self.runner.model.modules():
            if wrappers.is_sharded(module):
                module.reshard()

    def _metrics(self, count: int) -> dict[str, Any]:
        dataset: Any = getattr(self.dataloader, 'dataset', None)
        size = len(dataset) if hasattr(dataset, '__len__') else sum(comm.all_gather(count))
        with compat.gathering_in_memory():
            metrics: dict[str, Any] = self.evaluator.evaluate(size)
        parts = comm.all_gather({k: (float(total), n) for k, (total, n) in self._losses.items()})
        losses = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            total, weight = map(sum, zip(*(p[name] for p in parts if name in p), strict=True))
            losses[name] = total / weight
        if losses and hasattr(unwrap(self.runner.model), f'{self.phase}_step'):
            losses[f'{self.phase}_loss'] = sum(v for name, v in losses.items() if 'loss' in name)
        return {**metrics, **losses}


@LOOPS.register_module()
class ValLoop(EvalLoop):
    phase = 'val'


@LOOPS.register_module()
class TestLoop(EvalLoop):
    phase = 'test'


stock.ValLoop.register(ValLoop)
stock.TestLoop.register(TestLoop)
