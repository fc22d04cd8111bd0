"""A subset of the images that stands for all of them."""

import torch
from torch import Tensor

from derpll.runtime import derive_generator


def stratified(size: int | str, seed: int, *strata: Tensor) -> Tensor:
    """`size` rows, or "all", evenly spaced once they are shuffled and then sorted by `strata`.

    Each value of the first gets its share to within one row, and its highest never gets more.
    """
    total = len(strata[0])
    if isinstance(size, str) or size >= total:
        return torch.arange(total)
    order = torch.randperm(total, generator=derive_generator(seed, "subset"))
    for values in reversed(strata):
        order = order[values[order].argsort(stable=True)]
    return order[torch.arange(size) * total // size].sort().values
