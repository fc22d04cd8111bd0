"""Selectors that match a class's distribution, one image at a time."""

from torch import Tensor
from torch.nn import functional as F

from derpll.selection.kernel import Kernel, match_distribution
from derpll.selection.pool import Pool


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

    Images that the model assigns to another class come last: they are often mislabelled.
    """
    seen = pool.describe()
    kernel = Kernel([seen], pool.generator)
    doubtful = seen.logits.argmax(1) != pool.labels
    # A gain lies within ±2, so 4 puts every doubtful image behind every other.
    return match_distribution(kernel.affinity - 4 * doubtful, kernel.to, quota)
