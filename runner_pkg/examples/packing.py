"""A stream of documents that are packed into windows, and a hook that logs tokens a second."""

import random
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from runner_pkg import Runner
from runner_pkg.distributed import comm
from runner_pkg.examples.text import read_text
from runner_pkg.hooks import Hook

END_OF_DOCUMENT = 0


def paragraphs(path: str | None, split: str) -> list[bytes]:
    """Of a text file, or of the Python manual. Every twentieth is 'val'."""
    found = enumerate(text.encode() for text in read_text(path).split('\n\n') if text.strip())
    return [text for index, text in found if (index % 20 == 19) == (split == 'val')]


class PackedStream(IterableDataset[dict[str, torch.Tensor]]):
    """Documents end to end, in windows of `length` tokens. Each rank and worker gets its share."""

    def __init__(self, documents: Sequence[Sequence[int]], length: int, shuffle: bool) -> None:
        self.documents, self.length, self.shuffle, self.epoch = documents, length, shuffle, 0
        self.rank, self.ranks = comm.rank(), comm.world_size()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        for tokens in islice(
            self._windows(), self.rank * workers + place, None, self.ranks * workers
        ):
            window = torch.tensor(tokens)
            yield {'input_ids': window, 'labels': window}

    def _windows(self) -> Iterator[list[int]]:
        documents, tokens = list(self.documents), list[int]()
        if self.shuffle:
            random.Random(self.epoch).shuffle(documents)
        for document in documents:
            tokens += [*document, END_OF_DOCUMENT]
            while len(tokens) >= self.length:
                yield tokens[: self.length]
                del tokens[: self.length]


class TokensPerSecond(Hook):
    """Of all ranks, over each `interval` steps. Give it the logger's: that waits for the device."""

    priority = 'HIGH'

    def __init__(self, interval: int = 10) -> None:
        self.interval = interval

    def state_dict(self) -> None:
        """A resume counts anew."""

    def before_steps(self, runner: Runner) -> None:
        self._tokens, self._began = 0, time.perf_counter()

    after_val = before_steps

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._tokens += data_batch['input_ids'].numel() * runner.world_size
        if (runner.iter + 1) % self.interval == 0:
            runner.log('tokens_per_s', self._tokens / (time.perf_counter() - self._began))
            self.before_steps(runner)
