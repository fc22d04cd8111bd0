"""The networks."""

from derpll.models.backbones import BACKBONES
from derpll.models.classifier import Classifier

__all__ = ["BACKBONES", "Classifier"]
