"""The one form that every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

ClassName = str | int


@dataclass(frozen=True)
class ImageSet:
    """uint8 images, N x C x H x W, and for each the position of its class in `classes`."""

    images: Tensor
    labels: Tensor
    classes: tuple[ClassName, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    def class_sizes(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.classes))

    def sizes_by_name(self) -> dict[ClassName, int]:
        return dict(zip(self.classes, self.class_sizes().tolist(), strict=True))

    def take(self, rows: Tensor) -> Self:
        return replace(self, images=self.images[rows], labels=self.labels[rows])

    def only(self, classes: Sequence[ClassName]) -> Self:
        """A copy with the images of `classes` alone, labelled by position among them."""
        positions = {name: position for position, name in enumerate(classes)}
        labels = torch.tensor([positions.get(name, -1) for name in self.classes])[self.labels]
        kept = labels >= 0
        return type(self)(self.images[kept], labels[kept], tuple(classes))
