"""The one training loop, and the batches that feed it."""

from derpll.training.batches import Batches, augmentations
from derpll.training.loop import epochs_for, train

__all__ = ["Batches", "augmentations", "epochs_for", "train"]
