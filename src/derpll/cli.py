"""The `derpll` command: parse, call, print."""

import json
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Annotated, Any, NoReturn, TypedDict, Unpack

from cyclopts import App, CycloptsError, Group, Parameter

import derpll
from derpll.config import Recipe, Settings
from derpll.errors import InputError, TrainingDiverged, printable

_BAD_INPUT, _INTERRUPTED = 2, 130
_STREAM, _RECIPE, _OTHER = map(Group.create_ordered, ("What to run", "How to learn", "Other"))

app = App(
    name="derpll",
    help=derpll.__doc__,
    help_format="plaintext",
    version=derpll.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)


def _flag(setting: Field[Any]) -> Any:
    """A flag stays text, so that `resolve` checks it exactly as it checks any other setting."""
    group = _RECIPE if hasattr(Recipe, setting.name) else _STREAM
    return Annotated[str, Parameter(**setting.metadata, group=group)]


_FLAGS = {setting.name: _flag(setting) for setting in fields(Settings)}
_Flags = TypedDict("_Flags", _FLAGS, total=False)  # type: ignore[misc]


@app.command
def run(
    *,
    config: Annotated[
        str | None, Parameter(metavar="FILE", help="A TOML file of settings.", group=_OTHER)
    ] = None,
    as_json: Annotated[
        bool, Parameter(name="--json", help="Print results.json, not the tables.", group=_OTHER)
    ] = False,
    quiet: Annotated[bool, Parameter(help="Show no progress.", group=_OTHER)] = False,
    **flags: Unpack[_Flags],
) -> None:
    """Learn a data set as a stream of tasks, and evaluate after each.

    A flag overrides the config file, which overrides the preset.
    To continue an interrupted run, give the same command again.
    """
    results = derpll.run(config=config, quiet=quiet, **flags)
    from derpll.reporting import results_text

    print(json.dumps(results, indent=2) if as_json else results_text(results))


def main(arguments: Sequence[str] | None = None) -> None:
    # A pipe's encoding may lack ε, or a letter of a class name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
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
