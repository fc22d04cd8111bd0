"""The threat model, and the one attack loop."""

from derpll.attacks.estimation import without_gradients
from derpll.attacks.pgd import PGD, ImageLoss, Rows, cross_entropy
from derpll.attacks.straight_through import through_steps
from derpll.attacks.threat import Threat

__all__ = [
    "PGD",
    "ImageLoss",
    "Rows",
    "Threat",
    "cross_entropy",
    "through_steps",
    "without_gradients",
]
