"""What an attacker may do to an image. Attacks know nothing else about norms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from derpll.errors import InputError

# The most that fp32 rounding can add to a perturbation of a pixel in [0, 1].
_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Threat:
    """The ball of radius `eps` around each image, cut to [0, 1]. `norm` is linf or l2."""

    eps: float
    norm: str = "linf"

    def sample(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """A random point of the ball: uniform under L∞, in direction and distance under L2."""
        noise = torch.empty_like(images)
        if self.norm == "linf":
            noise.uniform_(-self.eps, self.eps, generator=generator)
        else:
            noise = self.direction(noise.normal_(generator=generator))
            noise *= torch.empty_like(noise[:, :1, :1, :1]).uniform_(
                0, self.eps, generator=generator
            )
        return self.project(noise.add_(images), images)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 along which the loss rises fastest."""
        if self.norm == "linf":
            return gradient.sign().nan_to_num_(0.0)
        # Scaled first, since the squares of a saturated loss's gradient vanish.
        gradient = gradient.nan_to_num(0.0)
        gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True)
        return gradient.div_(_lengths(gradient)).nan_to_num_(0.0)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """The nearest point of the uncut ball, moved into [0, 1]."""
        change = points - images
        if self.norm == "linf":
            radius = max(self.eps - _ROUNDING, 0.0)
            change.clamp_(-radius, radius)
        else:
            rounding = _ROUNDING * (math.prod(images.shape[1:]) ** 0.5 + 4 * self.eps)
            share = max(self.eps - rounding, 0.0) / _lengths(change)
            change *= share.nan_to_num_(0.0).clamp_(max=1)
        return change.add_(images).clamp_(0, 1)

    def check_against(self, image_shape: Sequence[int]) -> None:
        if self.eps >= (diagonal := math.prod(image_shape) ** 0.5):
            raise InputError(
                f"eps = {self.eps:g} would let an attacker redraw the whole image: black and white "
                f"are {diagonal:.1f} apart in L2. Did you mean {self.eps:g}/255?"
            )


def _lengths(images: Tensor) -> Tensor:
    # MPS has no doubles. Elsewhere they keep a long sum's error below that of one pixel.
    exact = torch.float32 if images.is_mps else torch.float64
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True, dtype=exact).float()
