"""The images that outlive their task: how they are held, and how many of them."""

from derpll.memory.allowance import Allowance, Room
from derpll.memory.condensing import condense, require_room, squeeze
from derpll.memory.store import Memory, ranks_in_class

__all__ = ["Allowance", "Memory", "Room", "condense", "ranks_in_class", "require_room", "squeeze"]
