"""A grid: settings of which some have several values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from derpll.config.resolve import METAVARS, gather, settle, validate
from derpll.config.settings import Settings, split_commas
from derpll.errors import InputError

_USUAL_SEEDS = 3
_MOST_CELLS = 10_000
# What a reader most likely wants to compare comes first.
_LEADING = ("method", "selector", "backbone")


@dataclass(frozen=True)
class Grid:
    fixed: dict[str, Any]
    axes: dict[str, list[Any]]
    seeds: list[int]

    @classmethod
    def resolve(
        cls,
        flags: Mapping[str, Any],
        config: str | os.PathLike[str] | None = None,
        seeds: int | str | None = None,
        defaults: Mapping[str, Any] = {},
    ) -> Self:
        """`seeds` is a count, from 0 up; the setting `seed` names them instead."""
        given = gather(defaults, None, _values) | gather(flags, config, _values)
        named = given.pop("seed", None)
        if named and seeds is not None:
            raise InputError("Give either seeds, which counts them, or seed, which names them.")
        if seeds is not None and not (str(seeds).isdecimal() and int(seeds) > 0):
            raise InputError(f"seeds cannot be {seeds!r}: give how many. To name them, use seed.")
        order = dict.fromkeys(name for name in (*_LEADING, *given) if name in given)
        axes = {name: given[name] for name in order if len(given[name]) > 1}
        count = len(named) if named else int(seeds or _USUAL_SEEDS)
        for values in axes.values():
            count *= len(values)
        if count > _MOST_CELLS:
            raise InputError(
                f"The grid has {count:,} cells. Split it into {_MOST_CELLS:,} at most."
            )
        fixed = {name: values[0] for name, values in given.items() if name not in axes}
        return cls(fixed, axes, named or list(range(int(seeds or _USUAL_SEEDS))))

    def points(self) -> list[dict[str, Any]]:
        """Each combination of the axes' values."""
        return [dict(zip(self.axes, point, strict=True)) for point in product(*self.axes.values())]

    def settings(self, point: Mapping[str, Any], seed: int) -> Settings:
        return settle({**self.fixed, **point, "seed": seed})


def _values(name: str, given: Any) -> list[Any]:
    values = [validate(name, value) for value in _split(name, given)]
    if not values:
        raise InputError(f"{name} has no value. Give it one, or leave it out.")
    if len(values) > 1 and name in ("out", "data_dir", "device"):
        raise InputError(f"{name} cannot vary within a comparison. Give it one value.")
    if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
        raise InputError(f"{name} lists {repeated[0]!r} twice. Each value needs its own name.")
    return values


def _split(name: str, given: Any) -> list[Any]:
    """Lists and commas separate values, except where a single value is itself a list or a path."""
    given = given.tolist() if hasattr(given, "tolist") else given
    items = list(given) if isinstance(given, list | tuple | range) else [given]
    if METAVARS.get(name) == "LIST":
        is_nested = any(isinstance(item, list | tuple | range) for item in items)
        return items if is_nested else [given]
    return [part for item in items for part in _split_text(name, item)]


def _split_text(name: str, item: Any) -> list[Any]:
    if not isinstance(item, str) or "," not in item or METAVARS.get(name) == "DIR":
        return [item]
    if name == "dataset" and Path(item).expanduser().is_file():
        return [item]
    return split_commas(item)
