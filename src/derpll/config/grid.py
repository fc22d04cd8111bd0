"""A grid: settings of which some have several values."""

import math
import os
from collections.abc import Mapping, Sequence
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
        in_file = gather({}, config, _values)
        in_flags = gather({**flags} if seeds is None else {**flags, "seeds": seeds}, None, _values)
        named = _seeds(in_flags), _seeds(in_file), range(_USUAL_SEEDS)
        chosen = next(filter(None, named))
        given = gather(defaults, None, _values) | in_file | in_flags
        order = dict.fromkeys(name for name in (*_LEADING, *given) if name in given)
        axes = {name: given[name] for name in order if len(given[name]) > 1}
        count = math.prod(map(len, (chosen, *axes.values())))
        if count > _MOST_CELLS:
            raise InputError(
                f"The grid has {count:,} cells. Split it into {_MOST_CELLS:,} at most."
            )
        fixed = {name: values[0] for name, values in given.items() if name not in axes}
        return cls(fixed, axes, list(chosen))

    def points(self) -> list[dict[str, Any]]:
        """Each combination of the axes' values."""
        return [dict(zip(self.axes, point, strict=True)) for point in product(*self.axes.values())]

    def settings(self, point: Mapping[str, Any], seed: int) -> Settings:
        return settle({**self.fixed, **point, "seed": seed})


def _seeds(given: dict[str, Any]) -> Sequence[int]:
    """Take the seeds out of `given`."""
    if "seed" in given and "seeds" in given:
        raise InputError("Give either seeds, which counts them, or seed, which names them.")
    return given.pop("seed", None) or given.pop("seeds", ())


def _values(name: str, given: Any) -> Sequence[Any]:
    if name == "seeds":
        if not (str(given).isdecimal() and 0 < int(given) < 2**63):
            raise InputError(f"seeds cannot be {given!r}: give how many. To name them, use seed.")
        return range(int(given))
    values = [validate(name, value) for value in _split(name, given)]
    if not values:
        raise InputError(f"{name} has no value. Give it one, or leave it out.")
    if len(values) > 1 and name in ("out", "data_dir", "device", "attack", "subset"):
        raise InputError(f"{name} cannot vary within a comparison. Give it one value.")
    if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
        raise InputError(f"{name} lists {repeated[0]!r} twice. Give each value or name once.")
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
