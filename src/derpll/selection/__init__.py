"""What to remember of a task."""

from derpll.selection.herding import herding, kernel_herding
from derpll.selection.pool import Pool, Selector, each_class, random

SELECTORS: dict[str, Selector] = {
    "kernel-herding": each_class(kernel_herding),
    "herding": each_class(herding),
    "random": each_class(random),
}

__all__ = ["SELECTORS", "Pool", "Selector"]
