"""Copies of one photo, even if saved anew or resized, must never be both trained on and scored."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.data.imageset import ImageSet

ASIDE_SHARE = 0.2

_THUMBNAIL = 16
# Twins are this much nearer to each other than images of their class usually are.
_NEARNESS = 0.1
# Thumbnails hold whole numbers, so those that differ at all are further apart than this.
_SAME = 0.9
_SPREAD_SAMPLE = 256
_DISTANCES_AT_ONCE = 2**22


def twins_among(images: ImageSet, others: ImageSet) -> Tensor:
    """For each of `images`, whether `others` has its twin. Both number their classes alike."""
    found = torch.zeros(len(images), dtype=torch.bool)
    for rows, ours in _each_class(images):
        if len(same := others.take(others.labels == images.labels[rows[0]])):
            theirs = _thumbnails(same)
            for twins in _twins_of(theirs, ours, _reach(ours, theirs)):
                found[rows] |= twins
    return found


def choose_aside(
    images: ImageSet, eligible: Tensor, most: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The first `eligible` images of each class, up to `most`, and their twins.

    Together they are at most a fifth of the class.
    """
    aside, taken = torch.zeros(2, len(images), dtype=torch.bool)
    for rows, thumbnails in _each_class(images):
        share = int(ASIDE_SHARE * len(rows))
        wanted = share if most is None else int(most[images.labels[rows[0]]])
        candidates = torch.where(eligible[rows])[0]
        gone, chosen = torch.zeros(len(rows), dtype=torch.bool), list[int]()
        groups = _twins_of(thumbnails[candidates], thumbnails, _reach(thumbnails))
        for candidate, twins in zip(candidates.tolist(), groups, strict=True):
            if len(chosen) >= min(wanted, share):
                break
            twins[candidate] = True
            if not gone[candidate] and (gone | twins).sum() <= share:
                gone |= twins
                chosen.append(candidate)
        aside[rows[chosen]], taken[rows] = True, gone
    return aside, taken & ~aside


def _each_class(images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of each class that has any, and their thumbnails."""
    for rows in images.labels.argsort(stable=True).split(images.class_sizes().tolist()):
        if len(rows):
            yield rows, _thumbnails(images.take(rows))


def _thumbnails(images: ImageSet) -> Tensor:
    height, width = (min(side, _THUMBNAIL) for side in images.image_shape[1:])
    pooled = (F.adaptive_avg_pool2d(piece.float(), (height, width)) for piece in images.pieces())
    return torch.cat([piece.round().byte().flatten(1) for piece in pooled])


def _reach(*thumbnails: Tensor) -> float:
    distances = torch.pdist(torch.cat([part[:_SPREAD_SAMPLE] for part in thumbnails]).float())
    usual = float(distances.median()) if len(distances) else 0.0
    return max(_NEARNESS * usual, _SAME)


def _twins_of(anchors: Tensor, thumbnails: Tensor, reach: float) -> Iterator[Tensor]:
    """For each anchor in turn, which of `thumbnails` lie within `reach` of it."""
    count = min(max(1, _DISTANCES_AT_ONCE // len(thumbnails)), _SPREAD_SAMPLE)
    for block in anchors.split(count):
        parts = thumbnails.split(_DISTANCES_AT_ONCE // thumbnails.shape[1])
        # Distances come from products of pixels, which only fp64 holds exactly.
        yield from torch.cat([torch.cdist(block.double(), p.double()) <= reach for p in parts], 1)
