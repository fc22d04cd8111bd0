"""MNIST and Fashion-MNIST, from IDX files."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from derpll.data.files import File, damaged, find_files
from derpll.data.imageset import ClassName, ImageSet
from derpll.errors import InputError

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# The two data sets share their file names and sizes. Their first labels tell them apart.
_OPENING_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist",
}
_UNSIGNED_BYTES = 0x0800


@dataclass(frozen=True)
class Idx:
    name: str
    torchvision_folder: str
    classes: tuple[ClassName, ...]

    def __call__(self, root: Path) -> tuple[ImageSet, ImageSet]:
        places = (f"{self.torchvision_folder}/raw", self.torchvision_folder, self.name, "raw")
        images, labels, *test = find_files(root, places, [FILE_NAMES]).values()
        train = self._pair(images, labels)
        found = _OPENING_LABELS.get(tuple(train.labels[:10].tolist()), self.name)
        if found != self.name:
            raise InputError(
                f"{labels.path} belongs to {found}, not {self.name}. "
                f"Use --dataset {found}, or another --data-dir."
            )
        return train, self._pair(*test)

    def _pair(self, image_file: File, label_file: File) -> ImageSet:
        images, labels = _read_array(image_file, 3), _read_array(label_file, 1)
        if len(labels) != len(images):
            raise damaged(label_file.path, f"it has {len(labels)} labels for {len(images)} images")
        if labels.max() >= len(self.classes):
            raise damaged(label_file.path, f"it has labels above {len(self.classes) - 1}")
        return ImageSet(images.unsqueeze(1), labels.long(), self.classes)


def _read_array(file: File, dimensions: int) -> Tensor:
    header = struct.Struct(f">{1 + dimensions}I")
    magic, *shape = header.unpack_from(file.content.ljust(header.size, b"\0"))
    if magic != _UNSIGNED_BYTES + dimensions:
        raise damaged(file.path, "it does not start with the right IDX header")
    promised, present = math.prod(shape), len(file.content) - header.size
    if promised != present or not promised:
        raise damaged(file.path, f"its header promises {promised:,} bytes and it has {present:,}")
    return torch.tensor(np.frombuffer(file.content, np.uint8, offset=header.size)).view(shape)


read_mnist = Idx("mnist", "MNIST", tuple(range(10)))
read_fashion_mnist = Idx(
    "fashion-mnist",
    "FashionMNIST",
    (
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
)
