"""The `derpll` command: parse, call, print."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypedDict, Unpack

from cyclopts import App, CycloptsError, Group, Parameter, UnusedCliTokensError

import derpll
from derpll.config import Recipe, Selection, Settings, split_commas
from derpll.config.presets import PRESETS, SELECTOR_DEFAULTS
from derpll.errors import InputError, TrainingDiverged, printable

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_STREAM, _RECIPE, _SELECTION, _OTHER = map(
    Group.create_ordered,
    ("What to run", "How to learn", "Bi-level and influence selection", "Other"),
)

app = App(
    name="derpll",
    help=derpll.__doc__,
    help_format="plaintext",
    version=derpll.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)


def _flags(text: Any, **helps: str) -> Any:
    """A flag stays text, so that `resolve` checks it exactly as it checks any other setting."""
    flags = {}
    for setting in fields(Settings):
        groups = ((Selection, _SELECTION), (Recipe, _RECIPE), (Settings, _STREAM))
        group = next(group for kind, group in groups if hasattr(kind, setting.name))
        about = {**setting.metadata, "help": helps.get(setting.name) or _help(setting)}
        flags[setting.name] = Annotated[text, Parameter(**about, group=group)]
    return TypedDict("Flags", flags, total=False)  # type: ignore[operator]


def _help(setting: Field[Any]) -> str:
    text, default = setting.metadata["help"], "8/255" if setting.name == "eps" else setting.default
    if "Default" in text:
        return text
    own = [
        f"; {values[setting.name]} for {name}"
        for name, values in (PRESETS | SELECTOR_DEFAULTS).items()
        if setting.name in values
    ]
    return f"{text} Default: {default}{''.join(own)}."


if TYPE_CHECKING:

    class _Flags(TypedDict): ...

    _GridFlags = _Flags
    _PaperFlags = _Flags
else:
    _Flags = _flags(str)
    _GridFlags = _flags(list[str], out="Holds every cell. Default: runs/comparison.")
    _PaperFlags = _flags(
        list[str],
        out="Holds every cell. Default: runs/paper.",
        dataset="Default: cifar10, downloaded unless you give --data-dir.",
        preset="quick or paper. Default: quick.",
        method="Default: derpll.",
        averaging="Default: 0.",
        **dict.fromkeys(("selector", "memory", "gamma"), "Default: the experiment's."),
    )

_Config = Annotated[
    str | None, Parameter(metavar="FILE", help="A TOML file of settings.", group=_OTHER)
]
_Json = Annotated[bool, Parameter(name="--json", help="Print JSON, not tables.", group=_OTHER)]
_Quiet = Annotated[bool, Parameter(help="Show no progress.", group=_OTHER)]
_Seeds = Annotated[
    str | None, Parameter(metavar="N", help="How many seeds, from 0 up. Default: 3.", group=_STREAM)
]
_Jobs = Annotated[
    str | None, Parameter(metavar="N", help="How many cells run at once. Default: 1.", group=_OTHER)
]


@app.command(sort_key=0)
def run(
    *,
    config: _Config = None,
    as_json: _Json = False,
    quiet: _Quiet = False,
    **flags: Unpack[_Flags],
) -> None:
    """Learn a data set as a stream of tasks, and evaluate after each.

    A flag overrides the config file, which overrides the preset.
    To continue an interrupted run, give the same command again.
    """
    results = derpll.run(config=config, quiet=quiet, **flags)
    from derpll.reporting import results_text

    print(json.dumps(results, indent=2) if as_json else results_text(results))


@app.command(sort_key=1)
def compare(
    *,
    seeds: _Seeds = None,
    jobs: _Jobs = None,
    config: _Config = None,
    as_json: _Json = False,
    quiet: _Quiet = False,
    **flags: Unpack[_GridFlags],
) -> None:
    """Run a grid of settings under paired seeds, and compare them.

    Commas give a flag several values: --selector random,bilevel --memory 20,100.
    A flag that takes a list is repeated instead: --augment crop --augment crop,flip.
    Finished cells in --out are never run again.
    """
    grid = _grid(flags)
    _show(derpll.compare(seeds=seeds, jobs=jobs, config=config, quiet=quiet, **grid), as_json)


@app.command(sort_key=2)
def reproduce(
    experiment: Annotated[str, Parameter(help="table1, figure1 or gamma.")],
    /,
    *,
    seeds: _Seeds = None,
    jobs: _Jobs = None,
    config: _Config = None,
    as_json: _Json = False,
    quiet: _Quiet = False,
    **flags: Unpack[_PaperFlags],
) -> None:
    """Run one of the paper's experiments on CIFAR-10.

    The scale is quick unless you give --preset paper. Flags work as in `derpll compare`.
    """
    options: dict[str, Any] = {"seeds": seeds, "jobs": jobs, "config": config, "quiet": quiet}
    _show(derpll.reproduce(experiment, **options | _grid(flags)), as_json)


@app.command(sort_key=3)
def report(
    *directories: Annotated[str, Parameter(name="DIR", help="Finished runs or comparisons.")],
    out: Annotated[
        str | None, Parameter(metavar="DIR", help="Default: report/ in the first directory.")
    ] = None,
    backbone: Annotated[
        str | None, Parameter(metavar="NAME", help="The runs' own backbone, as module:function.")
    ] = None,
    tensorboard: Annotated[bool, Parameter(help="Also write TensorBoard logs.")] = False,
) -> None:
    """Write one self-contained HTML page, with its tables and plots as files."""
    page = derpll.report(*directories, out=out, backbone=backbone, tensorboard=tensorboard)
    print(printable(str(page)))


def _grid(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Each use of a flag that takes a list is one value of it."""
    lists = {setting.name for setting in fields(Settings) if setting.metadata["metavar"] == "LIST"}
    return {
        name: [split_commas(text) for text in texts] if name in lists else texts
        for name, texts in flags.items()
    }


def _show(summary: Mapping[str, Any], as_json: bool) -> None:
    from derpll.reporting import comparison_text

    print(json.dumps(summary, indent=2) if as_json else comparison_text(summary))
    if any(cell["error"] for cell in summary["cells"]):
        sys.exit(_FAILED)


def main(arguments: Sequence[str] | None = None) -> None:
    # A pipe's encoding may lack ε, or a letter of a class name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except UnusedCliTokensError as error:
        _stop(f"error: {error} Put a flag before each value, as in --dataset NAME.", _BAD_INPUT)
    except (CycloptsError, InputError, TrainingDiverged) as error:
        _stop(f"error: {error}", _BAD_INPUT)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        remedy = "Put that right and give the same command again; finished work is kept."
        _stop(f"error: {where}{error.strerror or error}. {remedy}", _BAD_INPUT)
    except KeyboardInterrupt:
        _stop("interrupted. Give the same command again to continue.", _INTERRUPTED)


def _stop(message: str, status: int) -> NoReturn:
    print(f"derpll: {printable(message)}", file=sys.stderr)
    sys.exit(status)
