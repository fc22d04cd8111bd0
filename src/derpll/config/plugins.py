"""A user's own objective, selector or backbone: a function, or its name as `module:function`."""

import hashlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Self

from derpll.errors import InputError, choose

PLUGGABLE = ("method", "selector", "backbone")

_DEEPEST = 6


class Plugin(str):
    """A function's name, which is all that is ever stored, carrying the function itself.

    `digest` changes with the function's code, so that an edited one is not taken for the old one.
    """

    function: Callable[..., Any]
    digest: str

    @classmethod
    def of(cls, setting: str, given: str | Callable[..., Any]) -> Self:
        function = _imported(setting, given) if isinstance(given, str) else given
        if hasattr(function, "state_dict") and not isinstance(function, type):
            raise InputError(
                f"The {setting} is a network that is already built. Give a function that builds "
                "it from the number of channels."
            )
        named = function.func if isinstance(function, partial) else function
        name = getattr(named, "__name__", type(named).__name__)
        plugin = cls(given if isinstance(given, str) else f"{named.__module__}:{name}")
        plugin.function = function
        plugin.digest = hashlib.sha256(repr(_definition(function)).encode()).hexdigest()[:8]
        return plugin


def find[T](setting: str, name: str, built_in: Mapping[str, T]) -> T:
    return name.function if isinstance(name, Plugin) else choose(setting, name, built_in)  # type: ignore[return-value]


def _imported(setting: str, name: str) -> Callable[..., Any]:
    # As under `python -m`, a module in the working directory can be named. It shadows nothing.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import the {setting} {name!r}: {error}. For `def pick` in ./mine.py, "
            "write mine:pick."
        ) from error
    if not callable(function):
        raise InputError(f"The {setting} {name!r} is not a function. Name a function or a class.")
    return function


def _definition(value: Any, depth: int = 0) -> Any:
    """Code, constants, defaults and captured values, without line numbers or addresses."""
    parts: list[Any]
    match value:
        case partial():
            parts = [value.func, value.args, value.keywords]
        case FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *captured]
        case CodeType():
            parts = [value.co_code, value.co_names, *value.co_consts]
        case type():
            methods = [item for item in vars(value).values() if isinstance(item, FunctionType)]
            parts = [value.__name__, *(method.__code__ for method in methods)]
        case tuple() | list():
            parts = list(value)
        case dict():
            parts = list(value.items())
        case set() | frozenset():
            parts = sorted(value, key=repr)
        case _:
            return repr(value)
    return [_definition(part, depth + 1) for part in parts] if depth < _DEEPEST else None
