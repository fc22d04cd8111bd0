"""The paper's bi-level problem, recast so that a coreset stands for its class."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from derpll.selection.kernel import REFERENCE_SIZE, Kernel, match_distribution
from derpll.selection.pool import Pool

_ROBUST_SHARE = 0.75
_MOST_SWEEPS = 3


def bilevel(pool: Pool, quota: int) -> Tensor:
    """min_S mean_R |θ(S) - φ(x)|², where θ(S) = argmin_θ Σ_S |θ - φ(x)|², for S within R.

    φ is the kernel's feature map, averaged over an image and its mirror image if training flips.
    R is the part of the class with the lowest adversarial loss. θ(S) is the mean of φ over S, so
    the upper loss is the squared discrepancy between S and R, and an exchange is judged exactly.
    """
    rows = pool.most_robust_first()[: max(quota, math.ceil(_ROBUST_SHARE * len(pool)))]
    robust = pool.take(rows)
    forms = [robust.describe()]
    if "flip" in (pool.recipe.augment or ()):
        forms.append(replace(robust, images=robust.images.flip(3)).describe())
    kernel = Kernel(forms, pool.generator, math.ceil(_ROBUST_SHARE * REFERENCE_SIZE))
    affinity, diagonal = kernel.affinity, kernel.diagonal()
    start = match_distribution(affinity, kernel.to, quota, diagonal)
    chosen = _exchange(start, kernel, affinity, diagonal)
    order = match_distribution(
        affinity[chosen], lambda index: kernel.to(chosen[index])[chosen], quota, diagonal[chosen]
    )
    return rows[chosen[order]]


def _exchange(start: Tensor, kernel: Kernel, affinity: Tensor, diagonal: Tensor) -> Tensor:
    """Put in each place of the coreset the image that is best beside the others, over and over."""
    chosen = start.clone()
    crowding = sum(map(kernel.to, chosen), diagonal / 2)
    for _ in range(_MOST_SWEEPS):
        before = chosen.clone()
        for place, row in enumerate(before):
            column = kernel.to(row)
            gains = affinity - (crowding - column) / len(chosen)
            gains[chosen[chosen != row]] = -torch.inf
            if (best := gains.argmax()) != row:
                chosen[place] = best
                crowding += kernel.to(best) - column
        if torch.equal(chosen, before):
            break
    return chosen
