"""Data sets: finding them, reading them, augmenting them."""

from derpll.data.catalog import Dataset, Source, open_dataset
from derpll.data.disk import Images
from derpll.data.imageset import ClassName, ImageSet

__all__ = ["ClassName", "Dataset", "ImageSet", "Images", "Source", "open_dataset"]
