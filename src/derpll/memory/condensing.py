"""Fill a class's bytes: the most images that still look like themselves."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from derpll.config.settings import IMAGES, MemoryLimits
from derpll.data import ImageSet
from derpll.data.reading import keys_of
from derpll.errors import InputError
from derpll.memory.allowance import HEADER_BYTES, UNLIMITED, Allowance, Room
from derpll.memory.codec import LOSSLESS, encode
from derpll.memory.store import BYTES_BESIDE_AN_IMAGE, Memory

# On CIFAR-10, half as many images again at quality 15 did no better than the last.
QUALITIES = (LOSSLESS, 95, 90, 80, 70, 60, 50)

_SAMPLE = 32
# The images that get chosen may be smaller than the average.
_SPARE = 1.15


def condense(images: Tensor, labels: Tensor, room: Room, shrinks: bool) -> tuple[Memory, int]:
    """Every image as it would be stored, and the most of a class that `room` could take.

    A class has the best quality at which all that it may keep fits, or else the lowest. Where
    the room `shrinks` later, it is the lowest too, as an image is never encoded again.
    """
    qualities, quota = {}, 1
    for label in labels.unique().tolist():
        rows = torch.where(labels == label)[0]
        wanted, size = min(len(rows), int(room.images[label])), int(room.bytes[label])
        for quality in QUALITIES[-1:] if shrinks else QUALITIES:
            qualities[label] = quality
            if (fitting := size / _mean_cost(images[_spread_over(rows)], quality)) >= wanted:
                break
        quota = max(quota, min(wanted, math.ceil(_SPARE * fitting)))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        codes = [*threads.map(encode, images, (qualities[label] for label in labels.tolist()))]
    return Memory.of(images, labels, codes), quota


def squeeze(memory: Memory, allowance: Allowance, reserved: Memory) -> Memory:
    """Where a class is over its bytes, compress those of its images that are still exact."""
    counted = replace(allowance, bytes=UNLIMITED).admits(memory, reserved)
    crowded = memory.labels[counted & ~allowance.admits(memory, reserved)]
    chosen = torch.isin(memory.labels, crowded)
    suspects = memory.take(chosen)
    chosen[chosen.clone()] = keys_of(suspects.images) == suspects.keys
    exact, room = memory.take(chosen), allowance.room_beside(memory.take(~chosen), reserved)
    coded, _ = condense(exact.images, exact.labels, room, allowance.shrinks)
    codes = dict(zip(chosen.nonzero().flatten().tolist(), coded.codes, strict=True))
    return replace(memory, codes=tuple(codes.get(*each) for each in enumerate(memory.codes)))


def require_room(limits: MemoryLimits, images: ImageSet, count: int) -> None:
    """Refuse limits under which one of `count` classes could keep nothing."""
    allowance = Allowance.of(limits, images.image_shape, count)
    if allowance.images < 1:
        raise InputError(
            f"memory_total is less than one image for each of {count} classes. Raise it to "
            f"{count} or more."
        )
    if not allowance.counts_bytes:
        return
    sample = images.images[_spread_over(torch.arange(len(images)))]
    needed = math.ceil(2 * _mean_cost(sample, QUALITIES[-1]))
    # With room for larger images in a later task, and for the headers in the first.
    enough = 100 * math.ceil((2 * needed + HEADER_BYTES / 2) / 100)
    sizes = {"memory_bytes": enough, "memory_total_bytes": f"{enough * count} for {count} classes"}
    remedies = [
        f"{name} to {size}"
        for name, size in sizes.items()
        for alone in [MemoryLimits(**{name: getattr(limits, name)})]
        if Allowance.of(alone, images.image_shape, count).bytes < needed
    ]
    if remedies:
        raise InputError(
            "The limit in bytes leaves a class less than two compressed images. Raise "
            f"{' and '.join(remedies)}, which holds a few and the files' headers. A plain number "
            f"means bytes: for the bytes of 10 raw images, write 10{IMAGES}."
        )


def _spread_over(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / _SAMPLE)]


def _mean_cost(images: Tensor, quality: int) -> float:
    return fmean(len(encode(image, quality)) for image in images) + BYTES_BESIDE_AN_IMAGE
