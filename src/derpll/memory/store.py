"""Stored images, each encoded once, with all that is kept beside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.data.reading import keys_of
from derpll.memory.codec import decode

BYTES_BESIDE_AN_IMAGE = 16
"""Its label, its length and its key."""


def ranks_in_class(labels: Tensor) -> Tensor:
    """For each image, how many of its class come before it."""
    return totals_in_class(torch.ones_like(labels), labels) - 1


def totals_in_class(amounts: Tensor, labels: Tensor) -> Tensor:
    """For each image, the sum of `amounts` over it and those of its class before it."""
    ordered, order = labels.sort(stable=True)
    totals = F.pad(amounts[order].cumsum(0), (1, 0))
    return (totals[1:] - totals[torch.searchsorted(ordered, ordered)])[order.argsort()]


@dataclass(frozen=True)
class Memory:
    """Best first within each class. Labels are positions of logits.

    `keys` identify the images as they were before encoding. `logits` are those that a method keeps
    with each image, and are NaN for classes that came after it.
    """

    image_shape: tuple[int, ...]
    codes: tuple[bytes, ...]
    labels: Tensor
    keys: Tensor
    logits: Tensor

    @classmethod
    def of(cls, images: Tensor, labels: Tensor, codes: Sequence[bytes] | None = None) -> Self:
        """Of uint8 `images`, as they are unless their `codes` are given."""
        codes = [image.tobytes() for image in images.numpy()] if codes is None else codes
        none = torch.empty(len(labels), 0, dtype=torch.half)
        return cls(tuple(images.shape[1:]), tuple(codes), labels, keys_of(images), none)

    @classmethod
    def empty(cls, image_shape: Sequence[int]) -> Self:
        return cls.of(torch.empty(0, *image_shape, dtype=torch.uint8), torch.arange(0))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], image_shape: Sequence[int]) -> Self:
        if "images" in tensors:
            memory = cls.of(tensors["images"], tensors["labels"])
            return replace(memory, logits=tensors.get("logits", memory.logits))
        content, ends = tensors["codes"].numpy().tobytes(), tensors["lengths"].tolist()
        codes = tuple(content[start:end] for start, end in pairwise(accumulate(ends, initial=0)))
        labels = tensors["labels"].long()
        return cls(tuple(image_shape), codes, labels, tensors["keys"], tensors["logits"])

    def tensors(self) -> dict[str, Tensor]:
        """What is written to disk."""
        if not self.is_condensed():
            logits = {"logits": self.logits} if self.logits.numel() else {}
            return {"images": self.images, "labels": self.labels, **logits}
        return {
            "codes": torch.tensor(np.frombuffer(b"".join(self.codes), np.uint8)),
            "lengths": self._lengths().int(),
            "labels": self.labels.int(),
            "keys": self.keys,
            "logits": self.logits,
        }

    @cached_property
    def images(self) -> Tensor:
        return decode(self.codes, self.image_shape)

    def __len__(self) -> int:
        return len(self.labels)

    def is_condensed(self) -> bool:
        return bool((self._lengths() < math.prod(self.image_shape)).any())

    def costs(self) -> Tensor:
        """The bytes that each image takes on disk, at most."""
        return self._lengths() + BYTES_BESIDE_AN_IMAGE + self.logits.shape[1] * self.logits.itemsize

    def sizes(self, class_count: int) -> Tensor:
        return self.labels.bincount(minlength=class_count)

    def bytes_by_class(self, class_count: int) -> Tensor:
        return self.labels.new_zeros(class_count).index_add_(0, self.labels, self.costs())

    def take(self, rows: Tensor | slice) -> Self:
        codes = tuple(self.codes[row] for row in torch.arange(len(self))[rows].tolist())
        columns = self.labels[rows], self.keys[rows], self.logits[rows]
        part = type(self)(self.image_shape, codes, *columns)
        if "images" in vars(self):
            vars(part)["images"] = self.images[rows]
        return part

    def extended(self, other: Self) -> Self:
        width = max(self.logits.shape[1], other.logits.shape[1])
        columns = (
            (
                each.labels,
                each.keys,
                F.pad(each.logits, (0, width - each.logits.shape[1]), value=math.nan),
            )
            for each in (self, other)
        )
        joined = map(torch.cat, zip(*columns, strict=True))
        whole = type(self)(self.image_shape, self.codes + other.codes, *joined)
        if "images" in vars(self):
            vars(whole)["images"] = torch.cat([self.images, other.images])
        return whole

    def without_class(self, position: int) -> Self:
        """Later classes move up by one."""
        rest = self.take(self.labels != position)
        logits = rest.logits[:, torch.arange(rest.logits.shape[1]) != position]
        return replace(rest, labels=rest.labels - (rest.labels > position).long(), logits=logits)

    def _lengths(self) -> Tensor:
        return torch.tensor([*map(len, self.codes)], dtype=torch.long)
