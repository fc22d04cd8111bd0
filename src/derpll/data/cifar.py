"""CIFAR-10 and CIFAR-100, from binary records or from pickles."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from derpll.data.files import File, damaged, find_files
from derpll.data.imageset import ImageSet

_SHAPE = (3, 32, 32)
_PIXELS = 3072

Batch = tuple[NDArray[np.uint8], NDArray[Any]]


@dataclass(frozen=True)
class Cifar:
    """Where one of the two data sets keeps its batches, and what it calls their parts."""

    places: tuple[str, ...]
    train: tuple[str, ...]
    test: str
    class_count: int
    label_bytes: int
    names_text: str
    names_pickle: str
    key_prefix: str

    def __call__(self, root: Path) -> tuple[ImageSet, ImageSet]:
        batches = [*self.train, self.test]
        binary = [self.names_text, *(f"{name}.bin" for name in batches)]
        files = find_files(root, self.places, [binary, [self.names_pickle, *batches]])
        names, *train, test = files.values()
        classes = self._read_names(names)
        return self._join(train, classes), self._join([test], classes)

    def _read_names(self, file: File) -> tuple[str, ...]:
        if file.path.suffix == ".txt":
            names = file.content.decode("utf-8-sig", errors="replace").split()
        else:
            (names,) = _unpickle(file, f"{self.key_prefix}label_names")
        if not isinstance(names, list) or len(set(map(str, names))) != self.class_count:
            raise damaged(file.path, f"it does not name {self.class_count} classes")
        return tuple(map(str, names))

    def _join(self, files: Sequence[File], classes: tuple[str, ...]) -> ImageSet:
        pixels, labels = zip(*map(self._read_batch, files), strict=True)
        images = torch.from_numpy(np.concatenate(pixels)).view(-1, *_SHAPE)
        return ImageSet(images, torch.from_numpy(np.concatenate(labels)).long(), classes)

    def _read_batch(self, file: File) -> Batch:
        is_binary = ".bin" in file.path.suffixes
        pixels, labels = self._read_records(file) if is_binary else self._read_pickle(file)
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= self.class_count:
            raise damaged(file.path, f"it has labels outside 0 to {self.class_count - 1}")
        return pixels, labels

    def _read_records(self, file: File) -> Batch:
        size = self.label_bytes + _PIXELS
        if not file.content or len(file.content) % size:
            cause = f"its {len(file.content):,} bytes are not whole records of {size:,}"
            raise damaged(file.path, cause)
        records = np.frombuffer(file.content, np.uint8).reshape(-1, size)
        return records[:, self.label_bytes :], records[:, self.label_bytes - 1]

    def _read_pickle(self, file: File) -> Batch:
        array, labels = _unpickle(file, "data", f"{self.key_prefix}labels")
        content = getattr(array, "content", None)
        is_whole = isinstance(content, bytes) and isinstance(labels, list) and len(labels) > 0
        if not is_whole or len(array.content) != len(labels) * _PIXELS:
            raise damaged(file.path, f"it does not hold {_PIXELS:,} bytes for each label")
        return np.frombuffer(array.content, np.uint8).reshape(-1, _PIXELS), np.array(labels)


class _InertArray:
    """Stands in for NumPy's array and dtype, so that a pickle can call nothing at all."""

    content: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[object, ...]) -> None:
        *_, column_major, content = state
        if column_major is not True:
            self.content = content.encode("latin1") if isinstance(content, str) else content


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_InertArray]:
        if (module.replace("._core", ".core"), name) not in {
            ("numpy.core.multiarray", "_reconstruct"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
        }:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR never does")
        return _InertArray


def _unpickle(file: File, *keys: str) -> list[Any]:
    try:
        content = _InertUnpickler(io.BytesIO(file.content), encoding="latin1").load()
        return [content[key] for key in keys]
    except KeyError as error:
        raise damaged(file.path, f"it has no entry {error}") from error
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise damaged(file.path, error) from error


read_cifar10 = Cifar(
    places=("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-10-binary", "cifar-10-python"),
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    class_count=10,
    label_bytes=1,
    names_text="batches.meta.txt",
    names_pickle="batches.meta",
    key_prefix="",
)
read_cifar100 = Cifar(
    places=("cifar-100-binary", "cifar-100-python"),
    train=("train",),
    test="test",
    class_count=100,
    label_bytes=2,
    names_text="fine_label_names.txt",
    names_pickle="meta",
    key_prefix="fine_",
)
