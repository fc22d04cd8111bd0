"""The networks."""

from derpll.models.backbones import BACKBONES
from derpll.models.building import build, build_for_training, check_backbone
from derpll.models.classifier import Classifier, Tail

__all__ = ["BACKBONES", "Classifier", "Tail", "build", "build_for_training", "check_backbone"]
