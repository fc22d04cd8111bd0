"""A loss whose gradient is estimated from its values, for networks that hide their own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks.pgd import ImageLoss, Rows
from derpll.attacks.threat import Threat

# Coarse probes cover the directions that matter most in far fewer queries than single pixels.
_GRIDS = (4, 8, 16)


def without_gradients(
    loss: ImageLoss, threat: Threat, probes: int, generator: torch.Generator
) -> ImageLoss:
    """`loss`, with central differences along random probes in place of its gradient.

    A probe is half as long as the ball's radius, so it steps over rounding and fine ripples.
    """

    def estimated(points: Tensor, rows: Rows) -> Tensor:
        with torch.no_grad():
            slope = torch.zeros_like(points)
            for index in range(probes):
                probe = threat.direction(_blocks(points, _GRIDS[index % len(_GRIDS)], generator))
                up, down = (points.add(probe, alpha=side * threat.eps / 2) for side in (1, -1))
                rise = loss(up.clamp_(0, 1), rows) - loss(down.clamp_(0, 1), rows)
                slope += rise.view(-1, 1, 1, 1) * probe
        return (slope * points).sum((1, 2, 3))

    return estimated


def _blocks(like: Tensor, grid: int, generator: torch.Generator) -> Tensor:
    coarse = like.new_empty(*like.shape[:2], grid, grid).normal_(generator=generator)
    return F.interpolate(coarse, like.shape[2:])
