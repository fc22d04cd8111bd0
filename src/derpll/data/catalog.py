"""The data sets that have names, and the way from a name or a path to images."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from derpll.config import SAMPLE_DATASET, Settings
from derpll.config.resolve import is_resized, usual_size
from derpll.config.settings import NAMED_DATASETS
from derpll.data.cifar import read_cifar10, read_cifar100
from derpll.data.download import download
from derpll.data.idx import read_fashion_mnist, read_mnist
from derpll.data.imageset import ImageSet
from derpll.data.npz import read_npz
from derpll.data.pictures import decode
from derpll.data.splits import read_splits
from derpll.errors import InputError, unknown
from derpll.events import Listener, ignore

_SAMPLE_FILE = Path(__file__).parent / "sample" / "fashion-sample.npz"
_PUBLISHED_FILES = (
    "data_batch_1*",
    "cifar-10*-batches-*",
    "cifar-100-[bp][iy]*",
    "train-images*ubyte*",
)


@dataclass(frozen=True)
class Dataset:
    """`mirrorable` says whether a mirrored image keeps its class; None if that is not known."""

    train: ImageSet
    test: ImageSet
    mirrorable: bool | None = None
    usual_order: tuple[int, ...] | None = None

    def fingerprint(self) -> str:
        """The same for the same images and labels, whatever files they came from."""
        digest = hashlib.sha256(repr((self.train.classes, self.train.image_shape)).encode())
        for split in (self.train, self.test):
            for piece in split.pieces():
                digest.update(piece.contiguous().numpy().data)
            digest.update(split.labels.numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Published:
    read: Callable[[Path], tuple[ImageSet, ImageSet]]
    base_url: str
    checksums: Mapping[str, str]
    mirrorable: bool = True
    usual_order: tuple[int, ...] | None = None


CATALOG = {
    "cifar10": Published(
        read_cifar10,
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
        usual_order=(9, 8, 7, 1, 5, 0, 3, 4, 6, 2),
    ),
    "cifar100": Published(
        read_cifar100,
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-100-binary.tar.gz": (
                "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
            )
        },
    ),
    "mnist": Published(
        read_mnist,
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
        mirrorable=False,
    ),
    "fashion-mnist": Published(
        read_fashion_mnist,
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}


class Source(NamedTuple):
    """The arguments of `open_dataset`."""

    name: str
    data_dir: str | None
    image_size: int | None
    usual_side: int
    skip_unreadable: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        usual = usual_size(settings.backbone)
        return cls(
            settings.dataset,
            settings.data_dir,
            settings.image_size,
            usual,
            settings.skip_unreadable,
        )


def open_dataset(
    name: str,
    data_dir: str | None = None,
    image_size: int | None = None,
    usual_side: int = usual_size(Settings.backbone),
    skip_unreadable: bool = False,
    *,
    listen: Listener = ignore,
) -> Dataset:
    """A named data set from `data_dir` or else the cache, or a user's own at the path `name`."""
    if is_resized(name):
        path = _find(name, data_dir)
        return Dataset(*read_splits(path, image_size, usual_side, skip_unreadable, listen))
    dataset = _open_arrays(name, data_dir, listen)
    if image_size is None:
        return dataset
    train, test = (_resized(split, image_size) for split in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test)


def _open_arrays(name: str, data_dir: str | None, listen: Listener) -> Dataset:
    if published := CATALOG.get(name):
        root = (
            Path(data_dir).expanduser()
            if data_dir
            else download(name, published.base_url, published.checksums, listen)
        )
        return Dataset(*published.read(root), published.mirrorable, published.usual_order)
    if name != SAMPLE_DATASET:
        return Dataset(*read_npz(_find(name, data_dir)))
    if data_dir:
        raise InputError(
            f"Say which data set {data_dir} holds: add --dataset with one of {', '.join(CATALOG)}."
        )
    train, test = (
        replace(split, classes=read_fashion_mnist.classes) for split in read_npz(_SAMPLE_FILE)
    )
    return Dataset(train, test, mirrorable=True)


def _find(name: str, data_dir: str | None) -> Path:
    path = Path(data_dir or "").expanduser() / Path(name).expanduser()
    if path.is_dir() and any(next(path.glob(pattern), None) for pattern in _PUBLISHED_FILES):
        raise InputError(
            f"{path} holds the files of one of {', '.join(CATALOG)}. Give that name as --dataset "
            "and the path as --data-dir."
        )
    if path.exists():
        return path
    if path.suffix or len(Path(name).parts) > 1:
        raise InputError(f"There is no file {path}. Check the path given as --dataset.")
    raise unknown("dataset", name, NAMED_DATASETS)


def _resized(split: ImageSet, size: int) -> ImageSet:
    shape = (split.image_shape[0], size, size)
    images = np.stack([decode(image, shape) for image in split.images[:]])
    return replace(split, images=torch.from_numpy(images))
