"""What a selector is given, and the simplest selector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from derpll.models import Classifier
from derpll.runtime import Runtime, images_per_pass


class Description(NamedTuple):
    """How the model sees each image; see `Classifier.describe`."""

    logits: Tensor
    features: Tensor
    layout: Tensor


@dataclass(frozen=True)
class Pool:
    """The uint8 images to choose from, and the model that has just learned them."""

    images: Tensor
    labels: Tensor
    model: Classifier
    runtime: Runtime
    generator: torch.Generator

    def __len__(self) -> int:
        return len(self.labels)

    @torch.no_grad()
    def describe(self) -> Description:
        chunks = self.images.split(images_per_pass(self.images.shape, self.runtime.device))
        described = [self.model.describe(self.runtime.pixels(chunk)) for chunk in chunks]
        return Description(*(torch.cat(parts).cpu() for parts in zip(*described, strict=True)))


Selector = Callable[[Pool, int], Tensor]
"""From a pool and a quota for each class to distinct indices, best first within each class."""


def each_class(select: Selector) -> Selector:
    """Run `select` on one class at a time, with a quota that the class can fill."""

    def select_each(pool: Pool, quota: int) -> Tensor:
        chosen = []
        for label in pool.labels.unique():
            (rows,) = torch.where(pool.labels == label)
            members = replace(pool, images=pool.images[rows], labels=pool.labels[rows])
            chosen.append(rows[select(members, min(quota, len(rows)))])
        return torch.cat(chosen)

    return select_each


def random(pool: Pool, quota: int) -> Tensor:
    return torch.randperm(len(pool), generator=pool.generator)[:quota]
