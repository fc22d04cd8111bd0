"""Projected gradient ascent: the attack behind training, distillation and evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks.threat import Threat

Rows = Tensor | slice
ImageLoss = Callable[[Tensor, Rows], Tensor]
"""From perturbed images, and the rows of the batch that they stand for, to a loss for each."""


def cross_entropy(network: Callable[[Tensor], Tensor], labels: Tensor) -> ImageLoss:
    return lambda points, rows: F.cross_entropy(network(points), labels[rows], reduction="none")


@dataclass(frozen=True)
class PGD:
    """x ← project(x + step_size · direction(∇ loss(x))), from a random point of the ball.

    If it `anneals`, the steps shrink from `step_size` to nothing along a cosine.
    """

    threat: Threat
    steps: int
    step_size: float
    anneals: bool = False

    @classmethod
    def with_steps(cls, threat: Threat, steps: int) -> Self:
        """Steps that add up to 2.5 ε, each between ε/4 (PGD-10, PGD-20) and 1.25 ε (one step)."""
        return cls(threat, steps, threat.eps * min(max(2.5 / steps, 0.25), 1.25))

    def __call__(
        self,
        loss: ImageLoss,
        images: Tensor,
        generator: torch.Generator,
        *,
        start: Tensor | None = None,
        stop_at_infinity: bool = False,
    ) -> Tensor:
        """The perturbed images.

        With `stop_at_infinity`, an image whose loss is +∞ cannot be made worse: it stays as it is
        and leaves the batch.
        """
        points = result = self.threat.sample(images, generator) if start is None else start.clone()
        rows: Rows = slice(None)
        for step in range(self.steps):
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                losses = loss(points, rows)
                (gradient,) = torch.autograd.grad(losses.sum(), points)
            points = points.detach()
            if stop_at_infinity and (stopped := losses.isposinf()).any():
                result[rows] = points
                rows = torch.arange(len(result), device=result.device)[rows][~stopped]
                points, images, gradient = points[~stopped], images[~stopped], gradient[~stopped]
                if len(rows) == 0:
                    break
            share = (1 + math.cos(math.pi * step / self.steps)) / 2 if self.anneals else 1
            stepped = points.add(self.threat.direction(gradient), alpha=share * self.step_size)
            points = self.threat.project(stepped, images)
        result[rows] = points
        return result
