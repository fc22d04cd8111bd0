"""How much each class may store, under all the limits at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from derpll.config.settings import IMAGES, MemoryLimits
from derpll.memory.store import Memory, ranks_in_class, totals_in_class

UNLIMITED = 2**60
# The headers of the files that hold the images, which all classes pay for together.
HEADER_BYTES = 640


class Room(NamedTuple):
    """What each class has left."""

    images: Tensor
    bytes: Tensor


@dataclass(frozen=True)
class Allowance:
    """For each of `class_count` classes. If it `shrinks`, later classes take some of its bytes."""

    images: int
    bytes: int
    class_count: int
    shrinks: bool = False

    @classmethod
    def of(cls, limits: MemoryLimits, image_shape: Sequence[int], class_count: int) -> Self:
        def least(each: int | str | None, total: int | str | None) -> int:
            shares = _amount(each, image_shape), _amount(total, image_shape) // class_count
            return min(shares) if each or total else UNLIMITED

        size = least(limits.memory_bytes, limits.memory_total_bytes)
        headers = math.ceil(HEADER_BYTES / class_count) if size < UNLIMITED else 0
        count = least(limits.memory, limits.memory_total)
        return cls(count, size - headers, class_count, limits.memory_total_bytes is not None)

    @property
    def counts_bytes(self) -> bool:
        return self.bytes < UNLIMITED

    def room_beside(self, *stored: Memory) -> Room:
        images = torch.stack([each.sizes(self.class_count) for each in stored])
        sizes = torch.stack([each.bytes_by_class(self.class_count) for each in stored])
        return Room(self.images - images.sum(0), self.bytes - sizes.sum(0))

    def admits(self, memory: Memory, reserved: Memory) -> Tensor:
        """Which images stay, beside the `reserved` ones. A class loses its last."""
        room, labels = self.room_beside(reserved), memory.labels
        fits = totals_in_class(memory.costs(), labels) <= room.bytes[labels]
        return fits & (ranks_in_class(labels) < room.images[labels])


def _amount(limit: int | str | None, image_shape: Sequence[int]) -> int:
    if isinstance(limit, str):
        return int(limit.removesuffix(IMAGES)) * math.prod(image_shape)
    return UNLIMITED if limit is None else min(limit, UNLIMITED - 1)
