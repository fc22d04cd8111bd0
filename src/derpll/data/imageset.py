"""The one form that every reader returns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from derpll.data.disk import Images, take

ClassName = str | int

_BYTES_AT_ONCE = 2**23


@dataclass(frozen=True)
class ImageSet:
    """uint8 images, N x C x H x W, and for each the position of its class in `classes`."""

    images: Images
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

    def pieces(self) -> Iterator[Tensor]:
        """All the images, a few at a time."""
        count = max(1, _BYTES_AT_ONCE // math.prod(self.image_shape))
        return (self.images[start : start + count] for start in range(0, len(self), count))

    def take(self, rows: Tensor) -> Self:
        return replace(self, images=take(self.images, rows), labels=self.labels[rows])

    def only(self, classes: Sequence[ClassName]) -> Self:
        """A copy with the images of `classes` alone, labelled by position among them."""
        relabelled = self.relabelled(classes)
        return relabelled.take(relabelled.labels >= 0)

    def relabelled(self, classes: Sequence[ClassName]) -> Self:
        """The same images, labelled by position among `classes`, or -1."""
        positions = {name: position for position, name in enumerate(classes)}
        labels = torch.tensor([positions.get(name, -1) for name in self.classes])[self.labels]
        return type(self)(self.images, labels, tuple(classes))
