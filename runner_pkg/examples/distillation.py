"""A student that learns from the labels and from a teacher's scores."""

import torch
from torch import nn
from torch.nn import functional

from runner_pkg.state.weights import read_weights


class Distiller(nn.Module):
    def __init__(
        self, student: nn.Module, teacher: nn.Module, teacher_weights: str, temperature: float = 4
    ) -> None:
        super().__init__()
        teacher.load_state_dict(read_weights(teacher_weights, trust=False)['state_dict'])
        self.student, self.teacher = student, teacher.requires_grad_(False).eval()
        self.temperature = temperature

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        scores, heat = self.student(images), self.temperature
        wanted = (self.teacher(images) / heat).softmax(1)
        gap = functional.kl_div((scores / heat).log_softmax(1), wanted, reduction='batchmean')
        loss = functional.cross_entropy(scores, labels) + gap * heat**2
        return {'loss': loss, 'gap': gap, 'logits': scores}
