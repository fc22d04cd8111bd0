"""`derpll.predict`: name any number of images, a few at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import Dataset, IterableDataset

from derpll.data.pictures import Unreadable
from derpll.data.reading import decoded, settle_faults
from derpll.data.sources import Entry, image_files
from derpll.errors import InputError
from derpll.events import Notice
from derpll.models import Classifier
from derpll.reporting import tell
from derpll.runtime import Runtime, eval_mode, images_per_pass
from derpll.storage import Backbone, load


def predict(
    model: str | os.PathLike[str] | Classifier,
    images: Any,
    *,
    backbone: Backbone = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield a dictionary for each image, in order: its `file`, `class` and `probability`.

    Args:
        model: A model directory, or what `derpll.load` gave, which is used where it lies.
        images: A file or a folder, a tensor or an array, a `Dataset`, or any iterable of files,
            folders and images. For an image that is no file, `file` is None.
        backbone: Your own backbone, if the model has one.
        device: Where a model directory is run.
        skip_unreadable: List unreadable images on standard error. Otherwise they are listed in an
            `InputError`, which comes after the last answer.
    """
    if not isinstance(model, Classifier):
        model = load(model, backbone=backbone).to(Runtime.select(device).device)
    is_one = isinstance(images, str | os.PathLike | Image) or _is_one_array(images, model)
    items = [images] if is_one else images
    if isinstance(items, list | tuple):
        for path in (Path(item).expanduser() for item in items if isinstance(item, str | Path)):
            if path.suffix.lower() in (".csv", ".npz", ".parquet"):
                raise InputError(f"predict takes image files and folders of them, not {path}.")
            if not skip_unreadable and not path.exists():
                raise InputError(f"There is no {path}. Give image files, or folders of them.")
    return _answers(model, _entries(items), skip_unreadable)


def _is_one_array(images: Any, model: Classifier) -> bool:
    """Three dimensions are one image, unless they can only be a stack of grey ones."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    return len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= model.image_shape[0])


def _entries(items: Any) -> Iterator[Entry]:
    if isinstance(items, Dataset) and not isinstance(items, IterableDataset):
        items = map(items.__getitem__, range(len(items)))  # type: ignore[arg-type]
    for row, item in enumerate(items):
        if isinstance(item, Mapping):
            item = item.get("image", item.get("img"))
        elif isinstance(item, tuple | list) and item:
            item = item[0]
        if not isinstance(item, str | os.PathLike):
            yield Entry(f"images[{row}]", item, "")
        elif (path := Path(item).expanduser()).is_dir():
            file = None
            for file in image_files(path):
                yield Entry(str(file), file, "")
            if file is None:
                tell(f"{path} holds no image files.")
        else:
            yield Entry(str(path), path, "")


def _answers(model: Classifier, entries: Iterable[Entry], skip: bool) -> Iterator[dict[str, Any]]:
    runtime, faults = Runtime(model.head_weight.device), []

    def readable() -> Iterator[tuple[str | None, Any]]:
        for entry, pixels in decoded(entries, model.image_shape):
            if isinstance(pixels, Unreadable):
                faults.append(f"{entry.place} {pixels}")
            else:
                yield entry.place if isinstance(entry.picture, Path) else None, pixels

    size = images_per_pass(model.image_shape, runtime.device)
    for batch in batched(readable(), size):
        files, pictures = zip(*batch, strict=True)
        with runtime.isolated(), eval_mode(model), torch.no_grad():
            logits = model(runtime.pixels(torch.from_numpy(np.stack(pictures))))
        chances, positions = (part.tolist() for part in logits.softmax(1).max(1))
        for file, position, chance in zip(files, positions, chances, strict=True):
            yield {"file": file, "class": model.classes[position], "probability": round(chance, 6)}
    settle_faults(
        faults, skip, lambda event: tell(event.text) if isinstance(event, Notice) else None
    )
