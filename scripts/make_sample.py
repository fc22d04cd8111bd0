"""Rebuild the bundled sample from the Fashion-MNIST files: python scripts/make_sample.py DIR"""

import sys
from pathlib import Path

import numpy as np
import torch

from derpll.data import ImageSet, open_dataset

TARGET = Path(__file__).parent.parent / "src/derpll/data/sample/fashion-sample.npz"


def first_of_each_class(split: ImageSet, count: int) -> ImageSet:
    rows = [torch.where(split.labels == label)[0][:count] for label in range(len(split.classes))]
    return split.take(torch.cat(rows).sort().values)


if __name__ == "__main__":
    dataset = open_dataset("fashion-mnist", sys.argv[1])
    train, test = first_of_each_class(dataset.train, 350), first_of_each_class(dataset.test, 100)
    np.savez_compressed(
        TARGET,
        x_train=train.images[:, 0].numpy(),
        y_train=train.labels.byte().numpy(),
        x_test=test.images[:, 0].numpy(),
        y_test=test.labels.byte().numpy(),
    )
