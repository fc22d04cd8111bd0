"""A user's own files, as the training and test images of a run."""

from pathlib import Path

import torch

from derpll.data.imageset import ImageSet
from derpll.data.reading import read, suited_shape
from derpll.data.sources import Splits, list_path
from derpll.data.sources.listing import Listing
from derpll.data.twins import choose_aside, twins_among
from derpll.errors import InputError, some
from derpll.events import Listener, Notice
from derpll.runtime import derive_generator


def read_splits(
    path: Path, size: int | None, usual_size: int, skip_unreadable: bool, listen: Listener
) -> tuple[ImageSet, ImageSet]:
    splits = list_path(path, frozenset(), listen)
    listing, scored = training_split(path, splits), splits.get("test") or splits.get("val")
    shape = suited_shape(listing, size, usual_size)
    train, *tests = read([listing, *filter(None, [scored])], shape, (), skip_unreadable, listen)
    if not tests:
        listen(Notice(f"{path} has no test split: a fifth of each class is set aside as one."))
        aside, twins = choose_aside(train.images, torch.ones(len(train.keys), dtype=torch.bool))
        return train.images.take(~aside & ~twins), train.images.take(aside)
    test = tests[0].images
    if strangers := [repr(name) for name in test.classes if name not in train.images.classes]:
        raise InputError(
            f"{path} has test images of {some(strangers)}, but none to train on. Label both "
            "splits alike, or remove those images."
        )
    test = test.relabelled(train.images.classes)
    repeated = torch.isin(train.keys, tests[0].keys) | twins_among(train.images, test)
    if repeated.any():
        listen(Notice(f"Not training on {int(repeated.sum()):,} images that are test images too."))
    return train.images.take(~repeated), test


def hold_out(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    """The same images of each class under every seed, so that runs can be compared."""
    order = torch.randperm(len(images), generator=derive_generator("validation"))
    held = torch.zeros(len(images), dtype=torch.bool)
    for label in range(len(images.classes)):
        members = order[images.labels[order] == label]
        held[members[: round(share * len(members))]] = True
    return images.take(~held), images.take(held)


def training_split(source: object, splits: Splits) -> Listing:
    if "train" not in splits and len(splits) > 1:
        raise InputError(f"{source} has the splits {some(splits)}, but no train. Give one of them.")
    return splits.get("train") or next(iter(splits.values()))
