"""The images that outlive their task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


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

    def extended(self, images: Tensor, labels: Tensor) -> Self:
        return type(self)(torch.cat([self.images, images]), torch.cat([self.labels, labels]))
