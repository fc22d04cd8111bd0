"""From what a caller gives as images to a listing of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from derpll.data import ClassName
from derpll.data.sources import Splits, list_objects, list_path
from derpll.errors import InputError
from derpll.events import Listener


def list_images(images: Any, labels: Any, known: Sequence[ClassName], listen: Listener) -> Splits:
    if not isinstance(images, str | os.PathLike):
        return {"train": list_objects(images, labels)}
    if labels is not None:
        raise InputError(f"{images} brings its own labels. Leave labels out.")
    return list_path(Path(images).expanduser(), frozenset(map(str, known)), listen)


def refuse_positions(source: str, labels: Sequence[ClassName], known: Sequence[ClassName]) -> None:
    """Numbers from 0 may be meant as a named model's outputs, or as a new folder's classes."""
    is_named = all(isinstance(name, str) and not name.isdecimal() for name in known)
    if is_named and any(isinstance(label, int) and 0 <= label < len(known) for label in labels):
        raise InputError(
            f"{source} has numbers as labels, and the model's classes have names, such as "
            f"{known[0]!r}. Give each label as a name."
        )
