"""The one training loop, and the batches that feed it."""

from derpll.training.batches import Batches, augmentations, replay_size
from derpll.training.loop import Training, epochs_for

__all__ = ["Batches", "Training", "augmentations", "epochs_for", "replay_size"]
