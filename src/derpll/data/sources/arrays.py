"""Images that a program holds, or saved as `.npz`: tensors, arrays, lists and torch data sets."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from derpll.data.imageset import ClassName
from derpll.data.npz import class_names, load_arrays
from derpll.data.sources.listing import ENTRIES_SAMPLED, SPLITS, Entry, Listing, Splits, class_name
from derpll.errors import InputError, some

_NPZ_PAIRS = {
    ("x", "y"): "train",
    ("images", "labels"): "train",
    **{(f"x_{spelling}", f"y_{spelling}"): split for spelling, split in SPLITS.items()},
}


def list_npz(path: Path) -> Splits:
    arrays = load_arrays(path, [key for pair in _NPZ_PAIRS for key in pair])
    splits = {
        split: _list_arrays(
            f"{path}, {x}", arrays[x], class_names(path, y, arrays[y], len(arrays[x]))
        )
        for (x, y), split in _NPZ_PAIRS.items()
        if x in arrays and y in arrays and arrays[x].ndim
    }
    if not splits:
        raise InputError(f"{path} has no images with labels. Save them with the names x and y.")
    return splits


def list_objects(images: Any, labels: Any = None) -> Listing:
    """Images beside their labels, or without `labels` a data set of (image, label) pairs."""
    if isinstance(images, DataLoader):
        raise InputError("images is a DataLoader. Give its `dataset`.")
    if labels is not None:
        return _list_arrays("images", images, labels)
    if hasattr(images, "dtype") or not hasattr(images, "__getitem__"):
        raise InputError("Give labels too, or give a Dataset of (image, label) pairs as images.")

    # A stream may not start again, so what a sample takes from it is kept.
    items = _items(images)
    first = list(islice(items, ENTRIES_SAMPLED))

    def entries() -> Iterator[Entry]:
        for row, (item, names) in enumerate(chain(first, items)):
            picture, label = _pair(item)
            yield _entry(f"images[{row}]", picture, label, names)

    return Listing("images", entries, len(images) if isinstance(images, Sized) else None)


def _list_arrays(name: str, images: Any, labels: Any) -> Listing:
    if getattr(images, "ndim", 4) not in (3, 4):
        raise InputError(f"{name} has the shape {tuple(images.shape)}. Give N x C x H x W.")
    if len(images) != len(labels):
        raise InputError(f"There are {len(images):,} images and {len(labels):,} labels.")

    def entries() -> Iterator[Entry]:
        for row, (picture, label) in enumerate(zip(images, labels, strict=True)):
            yield _entry(f"{name}[{row}]", picture, label, None)

    return Listing(name, entries, len(images))


def _items(dataset: Any) -> Iterator[tuple[Any, Sequence[str] | None]]:
    """Each item, with the names that its data set has for the numbers of its labels."""
    if isinstance(dataset, IterableDataset):
        yield from ((item, _names(dataset)) for item in dataset)
    else:
        yield from (_item(dataset, row) for row in range(len(dataset)))


def _item(dataset: Any, row: int) -> tuple[Any, Sequence[str] | None]:
    # Each part of a joined data set numbers its own classes from 0.
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            if row < (size := len(part)):  # type: ignore[arg-type]
                return _item(part, row)
            row -= size
    if isinstance(dataset, Subset):
        return _item(dataset.dataset, int(dataset.indices[row]))
    return dataset[row], _names(dataset)


def _names(dataset: Any) -> Sequence[str] | None:
    """As torchvision or Hugging Face keep them."""
    features = getattr(dataset, "features", None)
    column = features.get("label") if isinstance(features, Mapping) else None
    return getattr(dataset, "classes", getattr(column, "names", None))


def _pair(item: Any) -> Sequence[Any]:
    if isinstance(item, Mapping):
        if "label" in item and (keys := [key for key in ("image", "img") if key in item]):
            return item[keys[0]], item["label"]
        raise InputError(f"An item of images has the keys {some(item)}. Name them image and label.")
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("Give labels too, or make each item of images an (image, label) pair.")
    return item[:2]


def _entry(place: str, picture: Any, label: Any, names: Sequence[str] | None) -> Entry:
    if isinstance(picture, str | os.PathLike):
        place, picture = os.fspath(picture), Path(picture)
    return Entry(place, picture, _label(place, label, names))


def _label(place: str, given: Any, names: Sequence[str] | None) -> ClassName:
    label = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, int | float) and float(label).is_integer():
        if names is None or int(label) not in range(len(names)):
            return int(label)
        return _label(place, names[int(label)], None)
    if not isinstance(label, str) or not class_name(label):
        raise InputError(f"{place} has the label {label!r}. Give text or a whole number.")
    return class_name(label)
