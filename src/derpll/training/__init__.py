"""The one training loop, and the batches that feed it."""

from derpll.training.batches import Batches
from derpll.training.loop import train

__all__ = ["Batches", "train"]
