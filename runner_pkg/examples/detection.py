"""Scenes with a digit to find, and a score for finding it."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from torch.utils.data import Dataset

from runner_pkg.examples.mnist import MnistDigits

BatchAtStep = tuple[torch.Tensor, dict[str, torch.Tensor]]


class DigitScenes(Dataset[BatchAtStep]):
    """In torchvision's form: an image, and its `boxes` and `labels`. Label 0 is the background."""

    def __init__(self, split: str, count: int) -> None:
        self.digits, self.count = MnistDigits(split), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> BatchAtStep:
        digit, label = self.digits[index * len(self.digits) // self.count]
        top, left = index * 7 % 36, index * 11 % 36
        image = torch.zeros(3, 64, 64)
        image[:, top : top + 28, left : left + 28] = digit
        box = torch.tensor([[left, top, left + 28, top + 28]], dtype=torch.float32)
        return image, {'boxes': box, 'labels': torch.tensor([label + 1])}


class Found(BaseMetric):  # type: ignore[misc]
    """The percentage of scenes whose surest box overlaps the true one by half."""

    default_prefix = 'boxes'

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        from torchvision.ops import box_iou

        for sample in data_samples:
            overlap = box_iou(sample['pred']['boxes'][:1], sample['target']['boxes'])
            self.results.append(bool((overlap >= 0.5).any()))

    def compute_metrics(self, results: list[bool]) -> dict[str, float]:
        return {'recall': 100 * sum(results) / len(results)}
