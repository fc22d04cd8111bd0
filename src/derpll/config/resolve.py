"""From flags, a config file and a preset to validated settings."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ByteSize, ConfigDict, TypeAdapter, ValidationError

from derpll.config.plugins import PLUGGABLE, Plugin
from derpll.config.presets import (
    OPTIMIZER_DEFAULTS,
    PRESETS,
    PRETRAINED,
    SELECTOR_DEFAULTS,
    USUAL_EPS,
    USUAL_SIZES,
)
from derpll.config.settings import (
    IMAGES,
    MEMORY_LIMITS,
    NAMED_DATASETS,
    SAMPLE_DATASET,
    SWITCH,
    TIMM,
    Settings,
    Update,
    split_commas,
)
from derpll.errors import InputError, choose, unknown

Check = Callable[[str, Any], Any]

_TYPES = {kind: get_type_hints(kind, include_extras=True) for kind in (Settings, Update)}
METAVARS = {each.name: each.metadata["metavar"] for kind in _TYPES for each in fields(kind)}


def resolve(flags: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Settings:
    """A flag overrides the config file, which overrides the preset. None means not given."""
    return settle(gather(flags, config, validate))


def gather(
    flags: Mapping[str, Any], config: str | os.PathLike[str] | None, check: Check
) -> dict[str, Any]:
    """The settings that were given, each passed through `check`."""
    in_file = _read_config(Path(config).expanduser(), check) if config is not None else {}
    return in_file | _checked(flags, check)


def settle(given: Mapping[str, Any]) -> Settings:
    """Valid values, with the rest from their preset."""
    dataset = given.get("dataset", SAMPLE_DATASET)
    usual = "photos" if is_resized(dataset) else "demo" if dataset == SAMPLE_DATASET else "quick"
    preset = given.get("preset", usual)
    return Settings(**with_preset(preset, given) | {"preset": preset})


def with_preset(preset: str, given: Mapping[str, Any], is_adopted: bool = False) -> dict[str, Any]:
    usual = choose("preset", preset, PRESETS)
    if preset == "photos" and (is_adopted or given.get("backbone", "").startswith(TIMM)):
        usual = usual | PRETRAINED
    if "optimizer" in given and given["optimizer"] != usual.get("optimizer", "sgd"):
        usual = usual | OPTIMIZER_DEFAULTS[given["optimizer"]]
    if given.get("norm") == "l2":
        usual = usual | {"eps": USUAL_EPS["l2"]}
    chosen = overridden(usual, given)
    check_radius(chosen.get("eps", 0), chosen.get("norm", "linf"))
    return SELECTOR_DEFAULTS.get(chosen.get("selector", ""), {}) | chosen


def overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A limit on the memory replaces all of the earlier limits."""
    lifted = dict.fromkeys(MEMORY_LIMITS if later.keys() & set(MEMORY_LIMITS) else ())
    return {**earlier, **lifted, **later}


def check_radius(eps: float, norm: str) -> None:
    if norm == "linf" and eps >= 1:
        raise InputError(
            f"eps = {eps:g} would let an attacker redraw the whole image, as pixels run from 0 to "
            f"1. Did you mean {eps:g}/255? A radius in L2 needs --norm l2."
        )


def usual_size(backbone: str, device: str = "cpu") -> int:
    return USUAL_SIZES.get(device, USUAL_SIZES["cpu"])[backbone.startswith(TIMM)]


def is_resized(dataset: str) -> bool:
    """Whether it is made of image files, which come in any size, and not of arrays."""
    return dataset not in NAMED_DATASETS and not dataset.lower().endswith(".npz")


def validate(name: str, value: Any, kind: type[Settings | Update] = Settings) -> Any:
    """`value`, as typed on a command line or passed in Python, as the setting `name` holds it."""
    if name not in (types := _TYPES[kind]):
        raise unknown("setting", name, types)
    if isinstance(value, Plugin):
        return value
    if name in PLUGGABLE and (callable(value) or (isinstance(value, str) and ":" in value)):
        return Plugin.of(name, value)
    plain = _plain(name, value)
    try:
        return TypeAdapter(types[name], config=ConfigDict(allow_inf_nan=False)).validate_python(
            plain
        )
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "it should")
        problem = problem.removesuffix(", unable to parse string as an integer")
        problem += ", or all" if name == "subset" else ""
        if f"{name}_bytes" in types and re.search("[a-z]$", str(value), re.IGNORECASE):
            problem += f". Give a size as {name}_bytes"
        if "," in str(value) and kind is Settings:
            problem += ". Only `derpll compare` takes several values"
        raise InputError(f"{name} cannot be {value!r}: {problem}.") from None


def _checked(values: Mapping[str, Any], check: Check) -> dict[str, Any]:
    valid = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and METAVARS.get(name) == "FILE":
            raise InputError(f"{name} must be the path of a file. Save it as safetensors.")
        if isinstance(value, dict):
            raise InputError(f"Settings take no sections: remove the line [{key}].")
        if name in valid:
            raise InputError(f"{name} is given twice. Remove one.")
        if value is not None or name not in METAVARS:
            valid[name] = check(name, value)
    return valid


def _plain(name: str, value: Any) -> Any:
    """Paths, arrays, fractions and comma-separated lists, as plain Python values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (isinstance(value, bool) and METAVARS[name] != SWITCH) or value == "":
        raise InputError(f"{name} cannot be {value!r}. Give it a value, or leave it out.")
    if isinstance(value, str) and name in ("norm", "attack"):
        return value.lower()
    if isinstance(value, str) and METAVARS[name] == "LIST":
        return split_commas(value)
    if isinstance(value, str) and METAVARS[name] == "SIZE":
        return _size(name, value)
    if isinstance(value, str) and METAVARS[name] == "X":
        top, slash, bottom = value.partition("/")
        try:
            return float(top) / float(bottom if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise InputError(
                f"{name} cannot be {value!r}: write a number such as 0.03, or a fraction such as "
                "8/255."
            ) from None
    return value


def _size(name: str, text: str) -> int | str:
    if counted := re.fullmatch(rf"\s*0*([1-9][0-9]{{0,8}})\s*{IMAGES}?\s*", text, re.IGNORECASE):
        return counted[1] + IMAGES
    # Pydantic would read the start of "1,000kB" and drop the rest.
    if size := re.fullmatch(r"\s*([0-9]+(\.[0-9]+)?\s*([kmgt]i?)?)b?\s*", text, re.IGNORECASE):
        return int(TypeAdapter(ByteSize).validate_python(f"{size[1]}b"))
    raise InputError(
        f"{name} cannot be {text!r}: write a size such as 30720, 300kB or 2MiB, or 100{IMAGES} for "
        "the bytes of a whole number of raw images."
    )


def _read_config(path: Path, check: Check) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if code := [name for name in PLUGGABLE if ":" in str(values.get(name))]:
            raise InputError(f"a file cannot name code to run. Give this as --{code[0]} instead.")
        return _checked(values, check)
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
