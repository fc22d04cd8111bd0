"""What every form of labelled images is listed as."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from derpll.data.imageset import ClassName
from derpll.data.pictures import Picture
from derpll.errors import InputError

IMAGE_LIMIT = 2_000_000
ENTRIES_SAMPLED = 16

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
SPLITS = {spelling: split for split, spellings in _SPLIT_NAMES.items() for spelling in spellings}


class Entry(NamedTuple):
    """`place` is how a message names the picture."""

    place: str
    picture: Picture
    label: ClassName


@dataclass(frozen=True)
class Listing:
    """`entries` is asked for its first few, and then once for all. `count` may be unknown.

    `is_editable` says that each entry is a file or a line, which its owner can easily take out.
    """

    name: str
    entries: Callable[[], Iterable[Entry]]
    count: int | None
    classes: frozenset[ClassName] = frozenset()
    is_editable: bool = False

    def __post_init__(self) -> None:
        check_count(self.name, self.count or 0)

    @classmethod
    def of_files(cls, name: str, entries: Sequence[Entry]) -> Self:
        classes = frozenset(entry.label for entry in entries)
        return cls(name, lambda: entries, len(entries), classes, is_editable=True)


Splits = Mapping[str, Listing]
"""By "train", "val" and "test". Images that are not split are all under "train"."""


def check_count(name: str, count: int) -> None:
    if count > IMAGE_LIMIT:
        raise InputError(f"{name} has more than {IMAGE_LIMIT:,} images. Give it in parts.")


def class_name(text: str) -> str:
    """One spelling for names that look the same: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text).strip()
