"""Where and how the arithmetic runs. Speed is applied from here, outside the mathematics."""

from derpll.runtime.folding import foldable_pairs
from derpll.runtime.frozen import FrozenCopy, logits_of
from derpll.runtime.hardware import Runtime, images_per_pass
from derpll.runtime.modes import eval_mode
from derpll.runtime.seeds import derive_generator, seeded

__all__ = [
    "FrozenCopy",
    "Runtime",
    "derive_generator",
    "eval_mode",
    "foldable_pairs",
    "images_per_pass",
    "logits_of",
    "seeded",
]
