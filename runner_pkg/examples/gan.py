"""A GAN for digits, and its step."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import softplus

from runner_pkg.loops import PlainStep

NOISE = 32


class DigitGan(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(NOISE, width), nn.ReLU(), nn.Linear(width, 28 * 28), nn.Sigmoid()
        )
        self.discriminator = nn.Sequential(
            nn.Flatten(), nn.Linear(28 * 28, width), nn.LeakyReLU(0.2), nn.Linear(width, 1)
        )


def gan_step(step: PlainStep, batch: Any) -> dict[str, Any]:
    model: Any = step.model
    real, judge = batch[0], model.discriminator
    fake = model.generator(torch.randn(len(real), NOISE, device=real.device))
    loss_d = softplus(-judge(real)).mean() + softplus(judge(fake.detach())).mean()
    step.update(loss_d, 'discriminator')
    loss_g = softplus(-judge(fake)).mean()
    step.update(loss_g, 'generator')
    return {'loss_d': loss_d, 'loss_g': loss_g}
