"""Selectors that match a class's distribution, one image at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.selection.pool import Pool

# A class larger than this is stood in for by a sample of it, which keeps the cost linear.
_REFERENCE_SIZE = 5000
_WIDTH_SAMPLE_SIZE = 1000
_ROWS_AT_ONCE = 1024


def herding(pool: Pool, quota: int) -> Tensor:
    """Keep the mean of the chosen unit features nearest the class's (Welling, 2009; iCaRL)."""
    features = F.normalize(pool.describe().features)
    # The kernel -|a - b|² / 2 has the discrepancy of the linear one, and a constant diagonal.
    half_norms = features.square().sum(1) / 2
    return match_distribution(
        features @ features.mean(0) - half_norms,
        lambda row: features @ features[row] - half_norms,
        quota,
    )


def kernel_herding(pool: Pool, quota: int) -> Tensor:
    """Lower the maximum mean discrepancy from the class (Chen, Welling and Smola, 2010).

    The kernel is the sum of two Gaussians, on the pooled features and on the coarse layout.
    Images that the model assigns to another class come last: they are often mislabelled.
    """
    seen = pool.describe()
    reference = torch.randperm(len(pool), generator=pool.generator)[:_REFERENCE_SIZE]
    views = [_unit_width(view, reference[:_WIDTH_SAMPLE_SIZE]) for view in seen[1:]]

    def kernel(rows: Tensor | slice, columns: Tensor) -> Tensor:
        gaussians = [
            torch.cdist(view[rows], view[columns]).square_().neg_().exp_() for view in views
        ]
        return gaussians[0].add_(gaussians[1])

    blocks = torch.arange(len(pool)).split(_ROWS_AT_ONCE)
    affinity = torch.cat([kernel(rows, reference).mean(1) for rows in blocks])
    doubtful = seen.logits.argmax(1) != pool.labels
    # A gain lies within ±2, so 4 puts every doubtful image behind every other.
    return match_distribution(
        affinity - 4 * doubtful, lambda row: kernel(slice(None), row[None])[:, 0], quota
    )


def match_distribution(
    affinity: Tensor, kernel_to: Callable[[Tensor], Tensor], quota: int
) -> Tensor:
    """Greedily minimise the discrepancy under a kernel k whose diagonal is constant.

    The n-th image chosen maximises mean_class k(x, ·) - Σ_chosen k(x, ·) / n.
    `affinity` is the first term, and `kernel_to(i)` is k between each image and image i.
    """
    affinity, crowding = affinity.clone(), torch.zeros_like(affinity)
    chosen = []
    for size in range(1, quota + 1):
        best = (affinity - crowding / size).argmax()
        chosen.append(best)
        affinity[best] = -torch.inf
        crowding += kernel_to(best)
    return torch.stack(chosen)


def _unit_width(view: Tensor, sample: Tensor) -> Tensor:
    """`view`, centred and scaled so that the median distance between distinct images is 1."""
    distances = torch.pdist(view[sample])
    distances = distances[distances > 0]
    return (view - view.mean(0)) / (distances.median() if len(distances) else 1.0)
