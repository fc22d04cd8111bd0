"""What to remember of a task."""

from derpll.selection.api import select
from derpll.selection.pool import Pool, Selector, each_class
from derpll.selection.registry import SELECTORS, choose_from

__all__ = ["SELECTORS", "Pool", "Selector", "choose_from", "each_class", "select"]
