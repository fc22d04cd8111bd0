"""Flags, generated from the settings, and those that several commands share."""

from collections.abc import Mapping
from dataclasses import Field, fields
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from cyclopts import Group, Parameter

from derpll.config import Recipe, Selection, Settings, Update
from derpll.config.presets import PRESETS, PRETRAINED, SELECTOR_DEFAULTS
from derpll.config.settings import SWITCH, Adoption, Judging, Keeping, Machine, Reading, Streaming

_STREAM, _READING, _KEEPING, _RECIPE, _ADOPTION, _SELECTION, _OTHER = map(
    Group.create_ordered,
    (
        *("What to run", "Your own images", "What is kept", "How to learn"),
        *("Your own classifier", "Bi-level and influence selection", "Other"),
    ),
)
_GROUPS = {
    Selection: _SELECTION,
    Recipe: _RECIPE,
    Streaming: _STREAM,
    Reading: _READING,
    Keeping: _KEEPING,
    Adoption: _ADOPTION,
    Judging: _OTHER,
    Machine: _OTHER,
}


def _flags(kind: type[Settings | Update], text: Any, **helps: str) -> Any:
    """A flag stays text, so that `resolve` checks it exactly as it checks any other setting."""
    flags = {}
    for setting in fields(kind):
        group = next(group for owner, group in _GROUPS.items() if hasattr(owner, setting.name))
        about = helps.get(setting.name) or _help(setting, kind)
        metavar = setting.metadata["metavar"]
        parameter = Parameter(metavar=metavar or None, help=about, group=group)
        flags[setting.name] = Annotated[bool if metavar == SWITCH else text, parameter]
    return TypedDict("Flags", flags, total=False)  # type: ignore[operator]


def _help(setting: Field[Any], kind: type[Settings | Update]) -> str:
    name, text = setting.name, setting.metadata["help"]
    is_unset = setting.default is None and name != "memory_bytes"
    if "Default" in text or is_unset or setting.metadata["metavar"] == SWITCH:
        return text
    others: Mapping[str, Mapping[str, Any]] = PRESETS | SELECTOR_DEFAULTS
    default = setting.default
    if kind is Update:
        others = {"a pretrained backbone": PRETRAINED} | SELECTOR_DEFAULTS
        default = PRESETS["photos"].get(name, default)
    own = [f"; {_shown(name, e[name])} for {whom}" for whom, e in others.items() if name in e]
    return f"{text} Default: {_shown(name, default)}{''.join(own)}."


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "by steps" if name == "epochs" else "no limit"
    return f"{round(value * 255)}/255" if name == "eps" else str(value)


if TYPE_CHECKING:

    class RunFlags(TypedDict): ...

    GridFlags = RunFlags
    PaperFlags = RunFlags
    LearnFlags = RunFlags
else:
    RunFlags = _flags(Settings, str)
    GridFlags = _flags(Settings, list[str], out="Holds every cell. Default: runs/comparison.")
    PaperFlags = _flags(
        Settings,
        list[str],
        out="Holds every cell. Default: runs/paper.",
        dataset="Default: cifar10, downloaded unless you give --data-dir.",
        preset="quick or paper. Default: quick.",
        method="Default: derpll.",
        **dict.fromkeys(("averaging", "guard"), "Default: 0."),
        **dict.fromkeys(("selector", "memory", "gamma"), "Default: the experiment's."),
    )
    LearnFlags = _flags(
        Update,
        str,
        memory="The most images of a class that the directory holds, held-out ones included. "
        f"Default: {PRESETS['photos']['memory']}.",
        memory_bytes="The most bytes that they take: 300kB, or 100images for so many raw images. "
        f"Default: {PRESETS['photos']['memory_bytes']}.",
        replay_size="Remembered images in a batch. Default: 64; 32 for a pretrained backbone.",
        augment="Any of crop, zoom, flip, paste and mix, or none. Default: zoom,mix.",
        method="calibrated, derpll, derpll-literal, flair, der++, finetune, replay or "
        "module:function. Default: calibrated.",
    )

Config = Annotated[
    str | None, Parameter(metavar="FILE", help="A TOML file of settings.", group=_OTHER)
]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON, not tables.", group=_OTHER)]
Quiet = Annotated[bool, Parameter(help="Show no progress.", group=_OTHER)]
Seeds = Annotated[
    str | None, Parameter(metavar="N", help="How many seeds, from 0 up. Default: 3.", group=_STREAM)
]
Jobs = Annotated[
    str | None, Parameter(metavar="N", help="How many cells run at once. Default: 1.", group=_OTHER)
]
Backbone = Annotated[
    str | None,
    Parameter(metavar="NAME", help="The model's own backbone, as module:function.", group=_OTHER),
]
Device = Annotated[
    str, Parameter(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.", group=_OTHER)
]
SkipUnreadable = Annotated[
    bool, Parameter(help="List the unreadable images and go on.", group=_OTHER)
]
