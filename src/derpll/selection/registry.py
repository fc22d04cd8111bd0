"""The selectors by name, and the check that every selector's answer passes."""

import torch
from torch import Tensor

from derpll.config.plugins import find
from derpll.errors import InputError
from derpll.runtime import seeded
from derpll.selection.bilevel import bilevel
from derpll.selection.herding import herding, kernel_herding
from derpll.selection.influence import influence
from derpll.selection.pool import Pool, Selector, each_class, random
from derpll.selection.unrolling import bilevel_paper

SELECTORS: dict[str, Selector] = {
    "bilevel": each_class(bilevel),
    "kernel-herding": each_class(kernel_herding),
    "bilevel-paper": bilevel_paper,
    "influence": influence,
    "herding": each_class(herding),
    "random": each_class(random),
}


def choose_from(pool: Pool) -> Tensor:
    """The rows that the pool's recipe remembers: class after class, best first within each."""
    name, quota = pool.recipe.selector, pool.recipe.memory or len(pool)
    # A user's selector may draw from the global generator.
    with seeded(pool.generator.initial_seed(), device=pool.runtime.device):
        chosen = torch.as_tensor(find("selector", name, SELECTORS)(pool, quota)).cpu()
    promised = pool.labels.bincount().clamp(max=quota)
    if (
        chosen.dtype not in (torch.int32, torch.int64)
        or chosen.ndim != 1
        or not torch.isin(chosen, torch.arange(len(pool))).all()
        or len(chosen.unique()) != len(chosen)
        or not torch.equal(pool.labels[chosen].bincount(minlength=len(promised)), promised)
    ):
        raise InputError(
            f"The selector {name} must return distinct rows of the pool: {quota} of each class, or "
            "all of a smaller one. To see one class at a time, decorate it with "
            "`derpll.selection.each_class`."
        )
    return chosen[pool.labels[chosen].argsort(stable=True)].long()
