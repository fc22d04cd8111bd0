"""From flags, a config file and a preset to validated settings."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from derpll.config.presets import PRESETS
from derpll.config.settings import SAMPLE_DATASET, Settings
from derpll.errors import InputError, choose, unknown

_TYPES = get_type_hints(Settings, include_extras=True)
_METAVARS = {setting.name: setting.metadata["metavar"] for setting in fields(Settings)}


def resolve(flags: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Settings:
    """A flag overrides the config file, which overrides the preset. None means not given."""
    given = _read_config(Path(config).expanduser()) if config is not None else {}
    given |= _validated(flags)
    is_sample = given.get("dataset", SAMPLE_DATASET) == SAMPLE_DATASET
    preset = given.setdefault("preset", "demo" if is_sample else "quick")
    return Settings(**choose("preset", preset, PRESETS) | given)


def validate(name: str, value: Any) -> Any:
    """`value`, as typed on a command line or passed in Python, as the setting `name` holds it."""
    if name not in _TYPES:
        raise unknown("setting", name, _TYPES)
    plain = _plain(name, value)
    if name == "eps" and isinstance(plain, int | float) and 1 <= plain <= 255:
        raise InputError(
            f"eps = {value} would let an attacker redraw the whole image, as pixels run from "
            f"0 to 1. Did you mean {plain:g}/255?"
        )
    try:
        return TypeAdapter(_TYPES[name], config=ConfigDict(allow_inf_nan=False)).validate_python(
            plain
        )
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "it should")
        raise InputError(f"{name} cannot be {value!r}: {problem}.") from None


def _validated(values: Mapping[str, Any]) -> dict[str, Any]:
    valid = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"Settings take no sections: remove the line [{key}].")
        if name in valid:
            raise InputError(f"{name} is given twice. Remove one.")
        if value is not None or name not in _TYPES:
            valid[name] = validate(name, value)
    return valid


def _plain(name: str, value: Any) -> Any:
    """Paths, arrays, fractions and comma-separated lists, as plain Python values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) or value == "":
        raise InputError(f"{name} cannot be {value!r}. Give it a value, or leave it out.")
    if isinstance(value, str) and _METAVARS[name] == "LIST":
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, str) and _METAVARS[name] == "X":
        top, slash, bottom = value.partition("/")
        try:
            return float(top) / float(bottom if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise InputError(
                f"{name} cannot be {value!r}: write a number such as 0.03, or a fraction such as "
                "8/255."
            ) from None
    return value


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return _validated(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write one `name = value` on each line, with "
            'text and fractions in quotes: eps = "8/255".'
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
