"""What an attacker may do to an image. Attacks know nothing else about norms."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The most that fp32 rounding can add to a perturbation of a pixel in [0, 1].
_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Threat:
    """The L∞ ball of radius `eps` around each image, cut to [0, 1]."""

    eps: float

    def sample(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """A uniformly random point of the ball."""
        noise = torch.empty_like(images).uniform_(-self.eps, self.eps, generator=generator)
        return self.project(noise.add_(images), images)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 along which the loss rises fastest."""
        return gradient.sign().nan_to_num_(0.0)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """The nearest point of the ball."""
        radius = max(self.eps - _ROUNDING, 0.0)
        return (points - images).clamp_(-radius, radius).add_(images).clamp_(0, 1)
