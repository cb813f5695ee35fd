"""A small diffusion model for grey images, its validation, and a hook that logs its samples."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from runner_pkg import Runner
from runner_pkg.hooks import Hook
from runner_pkg.loops import Step


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(1, outputs), nn.SiLU()
    )


class UNet(nn.Module):
    """Of two levels. The sides of an image must be multiples of 4."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.time = _block(1, width), nn.Linear(2, 2 * width)
        self.down = _block(width, 2 * width, 2)
        self.middle = nn.Sequential(
            _block(2 * width, 4 * width, 2),
            _block(4 * width, 4 * width),
            _block(4 * width, 4 * width),
            nn.ConvTranspose2d(4 * width, 2 * width, 2, 2),
        )
        self.up = nn.Sequential(
            _block(2 * width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2)
        )
        self.last = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, noisy: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        large = self.first(noisy)
        time = self.time(torch.stack([angles.cos(), angles.sin()], 1))
        small = self.down(large) + time[:, :, None, None]
        velocity: torch.Tensor = self.last(large + self.up(small + self.middle(small)))
        return velocity


class Diffusion(nn.Module):
    """An angle mixes an image with noise, and the `unet` predicts the velocity along that arc."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.unet = UNet(width)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        angles = torch.rand(len(images), device=images.device) * math.pi / 2
        return self.denoise(images, torch.randn_like(images), angles)['loss']

    def denoise(
        self, images: torch.Tensor, noise: torch.Tensor, angles: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        clean, cos, sin = (
            2 * images - 1,
            *(x.view(-1, 1, 1, 1) for x in (angles.cos(), angles.sin())),
        )
        velocity = self.unet(cos * clean + sin * noise, angles)
        return {'loss': functional.mse_loss(velocity, cos * noise - sin * clean), 'pred': velocity}

    @torch.no_grad()
    def sample(self, noise: torch.Tensor, steps: int) -> torch.Tensor:
        """By DDIM, with values from -1 to 1."""
        images, turn = noise, math.pi / 2 / steps
        for left in range(steps, 0, -1):
            velocity = self.unet(images, images.new_full((len(images),), left * turn))
            images = math.cos(turn) * images - math.sin(turn) * velocity
        return images


def _fixed_noise(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def with_fixed_noise(step: Step, batch: Any) -> dict[str, torch.Tensor]:
    """An `eval_step`. Each image gets the same noise and angle, so that validations compare."""
    images = batch[0]
    noise = _fixed_noise(images.shape[1:], images.device)
    model: Diffusion = step.model
    return model.denoise(images, noise, images.new_full((len(images),), math.pi / 4))


class LogSamples(Hook):
    priority = 'ABOVE_NORMAL'  # before EMAHook puts the training weights back

    def __init__(self, side: int = 28, count: int = 16, steps: int = 20) -> None:
        self.shape, self.steps = (count, 1, side, side), steps

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        model: Any = getattr(runner.model, 'module', runner.model)
        images = model.sample(_fixed_noise(self.shape, runner.device), self.steps)
        runner.log_image('samples', images, value_range=(-1, 1))
