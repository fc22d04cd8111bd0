"""Where and how the arithmetic runs. Speed is applied from here, outside the mathematics."""

from derpll.runtime.frozen import FrozenCopy
from derpll.runtime.hardware import Runtime, images_per_pass
from derpll.runtime.seeds import derive_generator, seeded

__all__ = ["FrozenCopy", "Runtime", "derive_generator", "images_per_pass", "seeded"]
