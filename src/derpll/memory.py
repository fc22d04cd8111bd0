"""The images that outlive their task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def ranks_in_class(labels: Tensor) -> Tensor:
    """For each image, how many of its class come before it."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


@dataclass(frozen=True)
class Memory:
    """Lossless uint8 copies, best first within each class. Labels are positions of logits."""

    images: Tensor
    labels: Tensor

    @classmethod
    def empty(cls, image_shape: Sequence[int]) -> Self:
        return cls(
            torch.empty(0, *image_shape, dtype=torch.uint8), torch.empty(0, dtype=torch.long)
        )

    def __len__(self) -> int:
        return len(self.labels)

    def sizes(self, class_count: int) -> Tensor:
        return self.labels.bincount(minlength=class_count)

    def take(self, rows: Tensor | slice) -> Self:
        return type(self)(self.images[rows], self.labels[rows])

    def extended(self, images: Tensor, labels: Tensor) -> Self:
        return type(self)(torch.cat([self.images, images]), torch.cat([self.labels, labels]))
