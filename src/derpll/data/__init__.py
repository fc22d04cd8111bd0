"""Data sets: finding them, reading them, augmenting them."""

from derpll.data.catalog import Dataset, open_dataset
from derpll.data.imageset import ClassName, ImageSet

__all__ = ["ClassName", "Dataset", "ImageSet", "open_dataset"]
