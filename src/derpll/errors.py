"""Errors that a user can put right, and the wording that they share."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

FAILED = 1
"""The exit status when a check that was asked for fails."""

_MOST_CHOICES_LISTED = 12
_MOST_EVER_LISTED = 100
_MOST_EXAMPLES = 6


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and gives the remedy."""


class TrainingDiverged(ArithmeticError):
    """The loss or the weights stopped being finite."""


class UpdateRefused(Exception):
    """An update cost the old classes more than `max_drop`. `report` holds its figures."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def unknown(kind: str, name: str, known: Collection[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    message = f"Unknown {kind} {name!r}."
    spellings = {choice.lower(): choice for choice in known}
    # One number is no misspelling of another.
    if nearest := [] if name.isdecimal() else get_close_matches(name.lower(), spellings, n=1):
        message += f" Did you mean {spellings[nearest[0]]!r}?"
    if not nearest or len(known) <= _MOST_CHOICES_LISTED:
        listed = ", ".join(known) if len(known) <= _MOST_EVER_LISTED else some(known)
        message += f" Choose from: {listed}."
    return InputError(message)


def choose[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise unknown(kind, name, choices)
    return choices[name]


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs derpll's `{extra}` extra ({error}). In its clone: pip install '.[{extra}]'"
        ) from error


def some(items: Iterable[object]) -> str:
    """The first few, and how many more there are."""
    texts = list(map(str, items))
    more = len(texts) - _MOST_EXAMPLES
    return ", ".join(texts[:_MOST_EXAMPLES]) + (f" and {more:,} more" if more > 0 else "")


def lines(items: Iterable[str]) -> str:
    return "".join(f"\n  {item}" for item in items)


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a user's names cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
