"""The capped simplex: weights in [0, 1] with a given sum."""

import torch
from torch import Tensor


def project(point: Tensor, total: float) -> Tensor:
    """The nearest weights to `point`, exactly: clamp(point - τ, 0, 1) for the τ that fits the sum.

    The sum is linear in τ between the corners at which a weight leaves 0 or reaches 1.
    """
    values = point.double()
    corners, order = torch.cat([values, values - 1]).sort(descending=True, stable=True)
    free = torch.where(order < len(values), 1, -1).cumsum(0)[:-1]
    sums = (free * -corners.diff()).cumsum(0)
    piece = torch.searchsorted(sums, total).clamp(max=len(sums) - 1)
    shift = corners[piece + 1] + (sums[piece] - total) / free[piece].clamp(min=1)
    return (values - shift).clamp(0, 1).to(point.dtype)
