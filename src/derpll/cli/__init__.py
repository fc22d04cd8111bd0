"""The `derpll` command: parse, call, print."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Group, Parameter, UnusedCliTokensError

import derpll
from derpll.cli.experiments import compare, report, reproduce, run
from derpll.cli.models import evaluate, export, forget, info, learn, predict, rollback
from derpll.errors import FAILED, InputError, TrainingDiverged, UpdateRefused, printable

_BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141
_COMMANDS = {
    "Your own model": (learn, evaluate, predict, export, info, rollback, forget),
    "Experiments": (run, compare, reproduce, report),
}

app = App(
    name="derpll",
    help=derpll.__doc__,
    help_format="plaintext",
    version=derpll.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)
for _title, _commands in _COMMANDS.items():
    _group = Group.create_ordered(_title)
    for _position, _command in enumerate(_commands):
        app.command(_command, group=_group, sort_key=_position)


def main(arguments: Sequence[str] | None = None) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from derpll.runtime import team

        try:
            team.as_one(lambda: _obey(arguments))
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
    else:
        _obey(arguments)


def _obey(arguments: Sequence[str] | None) -> None:
    # A pipe's encoding may lack ε, or a letter of a class name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except UnusedCliTokensError as error:
        _stop(
            f"error: {error} Each further value needs a flag before it, and a list takes commas.",
            _BAD_INPUT,
        )
    except (CycloptsError, InputError, TrainingDiverged) as error:
        _stop(f"error: {error}", _BAD_INPUT)
    except UpdateRefused as error:
        _stop(str(error), FAILED)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_PIPE_CLOSED)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        remedy = "Put that right and give the same command again; finished work is kept."
        _stop(f"error: {where}{error.strerror or error}. {remedy}", _BAD_INPUT)
    except KeyboardInterrupt:
        _stop("interrupted. Give the same command again to continue.", _INTERRUPTED)


def _stop(message: str, status: int) -> NoReturn:
    print(f"derpll: {printable(message)}", file=sys.stderr)
    sys.exit(status)
