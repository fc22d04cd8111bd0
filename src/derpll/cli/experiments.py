"""The commands that run experiments and report on them."""

import json
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import derpll
from derpll.cli.flags import (
    Backbone,
    Config,
    GridFlags,
    Jobs,
    Json,
    PaperFlags,
    Quiet,
    RunFlags,
    Seeds,
)
from derpll.config import Settings, split_commas
from derpll.errors import FAILED, printable


def run(
    *,
    config: Config = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Unpack[RunFlags],
) -> None:
    """Learn a data set as a stream of tasks, and evaluate after each.

    A flag overrides the config file, which overrides the preset.
    To continue an interrupted run, give the same command again.
    """
    results = derpll.run(config=config, quiet=quiet, **flags)
    from derpll.reporting import results_text

    print(json.dumps(results, indent=2) if as_json else results_text(results))


def compare(
    *,
    seeds: Seeds = None,
    jobs: Jobs = None,
    config: Config = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Unpack[GridFlags],
) -> None:
    """Run a grid of settings under paired seeds, and compare them.

    Commas give a flag several values: --selector random,bilevel --memory 20,100.
    A flag that takes a list is repeated instead: --augment crop --augment crop,flip.
    Finished cells in --out are never run again.
    """
    grid = _grid(flags)
    _show(derpll.compare(seeds=seeds, jobs=jobs, config=config, quiet=quiet, **grid), as_json)


def reproduce(
    experiment: Annotated[str, Parameter(help="table1, figure1 or gamma.")],
    /,
    *,
    seeds: Seeds = None,
    jobs: Jobs = None,
    config: Config = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Unpack[PaperFlags],
) -> None:
    """Run one of the paper's experiments on CIFAR-10.

    The scale is quick unless you give --preset paper. Flags work as in `derpll compare`.
    """
    options: dict[str, Any] = {"seeds": seeds, "jobs": jobs, "config": config, "quiet": quiet}
    _show(derpll.reproduce(experiment, **options | _grid(flags)), as_json)


def report(
    *directories: Annotated[
        str, Parameter(name="DIR", help="Models, finished runs or comparisons.")
    ],
    out: Annotated[
        str | None, Parameter(metavar="DIR", help="Default: report/ in the first directory.")
    ] = None,
    backbone: Backbone = None,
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
        sys.exit(FAILED)
