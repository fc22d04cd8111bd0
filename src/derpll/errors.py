"""Errors that a user can put right, and the wording that they share."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")

_MOST_CHOICES_LISTED = 12


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and gives the remedy."""


class TrainingDiverged(ArithmeticError):
    """The loss or the weights stopped being finite."""


def unknown(kind: str, name: str, known: Collection[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    message = f"Unknown {kind} {name!r}."
    spellings = {choice.lower(): choice for choice in known}
    # One number is no misspelling of another.
    if nearest := [] if name.isdecimal() else get_close_matches(name.lower(), spellings, n=1):
        message += f" Did you mean {spellings[nearest[0]]!r}?"
    if not nearest or len(known) <= _MOST_CHOICES_LISTED:
        message += f" Choose from: {', '.join(known)}."
    return InputError(message)


def choose(kind: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise unknown(kind, name, choices)
    return choices[name]


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a user's names cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
