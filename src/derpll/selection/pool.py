"""What a selector is given, and the simplest selector."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.config import Recipe
from derpll.models import Classifier
from derpll.runtime import Runtime, derive_generator, images_per_pass, seeded, team


class Description(NamedTuple):
    """How the model sees each image; see `Classifier.describe`."""

    logits: Tensor
    features: Tensor
    layout: Tensor


@dataclass(frozen=True)
class Pool:
    """The images to choose from, uint8 or in [0, 1], and the model that has just learned them.

    Labels are positions of logits. `before` is the model as it was at the start of the task.
    """

    images: Tensor
    labels: Tensor
    model: Classifier
    runtime: Runtime
    generator: torch.Generator
    recipe: Recipe = field(default_factory=Recipe)
    before: Classifier | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def chunk_size(self) -> int:
        return images_per_pass(self.images.shape, self.runtime.device)

    def classes(self) -> list[Tensor]:
        """The rows of each class."""
        return [torch.where(self.labels == label)[0] for label in self.labels.unique()]

    def take(self, rows: Tensor) -> Self:
        return replace(self, images=self.images[rows], labels=self.labels[rows])

    def attacked(self) -> Self:
        """The pool under the training attack on its model, rounded to uint8."""
        pgd = PGD.with_steps(Threat(self.recipe.eps, self.recipe.norm), self.recipe.attack_steps)
        frozen, device = self.runtime.freeze(self.model), self.runtime.device
        noise = derive_generator(self.generator.initial_seed(), device=device)
        images = torch.empty_like(self.images, dtype=torch.uint8)
        for rows in torch.arange(len(self)).split(self.chunk_size):
            loss = cross_entropy(frozen, self.labels[rows].to(device))
            points = pgd(loss, self.runtime.pixels(self.images[rows]), noise)
            images[rows] = points.mul(255).round().to("cpu", torch.uint8)
        return replace(self, images=images)

    def most_robust_first(self) -> Tensor:
        """The rows, by their loss under the training attack."""
        logits = self.attacked().describe().logits
        return F.cross_entropy(logits, self.labels, reduction="none").argsort(stable=True)

    @torch.no_grad()
    def describe(self) -> Description:
        chunks = self.images.split(self.chunk_size)
        described = [self.model.describe(self.runtime.pixels(chunk)) for chunk in chunks]
        return Description(*(torch.cat(parts).cpu() for parts in zip(*described, strict=True)))


Selector = Callable[[Pool, int], Tensor]
"""From a pool and a quota for each class to distinct indices, best first within each class."""


def each_class(select: Selector) -> Selector:
    """Run `select` on one class at a time, with a quota that the class can fill."""

    @wraps(select)
    def select_each(pool: Pool, quota: int) -> Tensor:
        classes, blank = pool.classes(), pool.take(torch.arange(0))

        def select_one(members: tuple[Tensor, Tensor]) -> Tensor:
            images, labels = members
            # A user's selector may draw from the global generator.
            key = blank.generator.initial_seed(), int(labels[0])
            with blank.runtime.isolated(), seeded(*key, device=blank.runtime.device):
                return select(replace(blank, images=images, labels=labels), min(quota, len(labels)))

        chosen = team.spread(select_one, ((pool.images[r], pool.labels[r]) for r in classes))
        return torch.cat([rows[each] for rows, each in zip(classes, chosen, strict=True)])

    return select_each


def random(pool: Pool, quota: int) -> Tensor:
    return torch.randperm(len(pool), generator=pool.generator)[:quota]
