"""`.npz` files, as Keras saves them."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from torch import Tensor

from derpll.data.files import damaged
from derpll.data.imageset import ImageSet
from derpll.errors import InputError

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> tuple[ImageSet, ImageSet]:
    arrays = load_arrays(path, _KEYS)
    if missing := [key for key in _KEYS if key not in arrays]:
        raise InputError(
            f"{path} lacks {', '.join(missing)}. Save it with the names {', '.join(_KEYS)}."
        )
    train_images, test_images = (_images(path, key, arrays[key]) for key in ("x_train", "x_test"))
    train_names = class_names(path, "y_train", arrays["y_train"], len(train_images))
    test_names = class_names(path, "y_test", arrays["y_test"], len(test_images))
    if train_images.shape[1:] != test_images.shape[1:]:
        raise InputError(
            f"{path}: x_train is {arrays['x_train'].shape} and x_test is "
            f"{arrays['x_test'].shape}. Save both with images of one size."
        )
    positions = {name: position for position, name in enumerate(sorted(set(train_names)))}
    if strangers := sorted(set(test_names) - positions.keys()):
        raise InputError(
            f"{path}: y_test has labels that y_train lacks, such as {strangers[0]!r}. "
            "Label both alike, or remove those images."
        )

    def labelled(images: Tensor, names: list[Any]) -> ImageSet:
        return ImageSet(images, torch.tensor([positions[name] for name in names]), (*positions,))

    return labelled(train_images, train_names), labelled(test_images, test_names)


def load_arrays(path: Path, keys: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Those of `keys` that the file has."""
    try:
        with path.open("rb") as stream, NpzFile(stream, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in keys if key in archive}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise damaged(path, f"it cannot be unpacked ({error})") from error
    except ValueError as error:
        raise InputError(
            f"{path} cannot be read ({error}). Save plain arrays: uint8 images, and labels as "
            "integers or as text (`labels.astype(str)`)."
        ) from error


def _images(path: Path, key: str, array: NDArray[Any]) -> Tensor:
    if array.dtype != np.uint8:
        raise InputError(
            f"{path}: {key} is {array.dtype}. Save pixels as uint8, from 0 to 255; "
            "from floats in [0, 1], that is `(x * 255).round().astype('uint8')`."
        )
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim != 4 or images.shape[-1] > 4 or images.size == 0:
        raise InputError(
            f"{path}: {key} has the shape {array.shape}. Save at least one image, as N x H x W or "
            "as N x H x W x C with 1 to 4 channels last."
        )
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()


def class_names(path: Path, key: str, array: NDArray[Any], count: int) -> list[Any]:
    if array.shape not in {(count,), (count, 1)}:
        raise InputError(
            f"{path}: {key} has the shape {array.shape} for {count} images. "
            "Save one label for each image (from one-hot labels, `y.argmax(1)`)."
        )
    labels = array.ravel()
    if labels.dtype.kind == "S":
        return [name.decode(errors="replace") for name in labels]
    if labels.dtype.kind in "Uiu":
        return labels.tolist()
    if labels.dtype.kind in "bf" and np.isfinite(labels).all() and (labels % 1 == 0).all():
        return labels.astype(np.int64).tolist()
    raise InputError(f"{path}: {key} is not class labels. Save them as whole numbers or as text.")
