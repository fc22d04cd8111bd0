"""`derpll.compare`: run every cell of a grid that is not yet finished, and summarise them all."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from derpll.config.grid import Grid
from derpll.errors import InputError
from derpll.experiments.cells import Cell, estimate_seconds, plan_cells
from derpll.experiments.summary import summarise_grid
from derpll.experiments.workers import run_cells
from derpll.reporting import show_progress, tell
from derpll.storage import ModelDirectory, replace_file


def compare(
    *,
    seeds: int | str | None = None,
    jobs: int | str | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Run a grid of settings under paired seeds, and return what is written to comparison.json.

    Args:
        seeds: How many seeds, from 0 up; 3 unless given. `seed=[4, 7]` names them instead.
        jobs: How many cells run at once. Default: that of the joblib backend in use, or 1.
        config: A TOML file of settings, in which an array gives several values.
        quiet: Show no progress on standard error.
        **flags: The flags of `derpll run`. A list gives several values: `memory=[20, 100]`.
    """
    grid = Grid.resolve(flags, config, seeds, defaults={"out": "runs/comparison"})
    return run_grid(grid, jobs, quiet)


def run_grid(
    grid: Grid, jobs: int | str | None, quiet: bool, experiment: str | None = None
) -> dict[str, Any]:
    if jobs is not None and not (str(jobs).isdecimal() and int(jobs) > 0):
        raise InputError(f"jobs cannot be {jobs!r}: give how many cells may run at once.")
    directory = ModelDirectory(grid.fixed["out"])
    summary_file = directory.path / f"{experiment or 'comparison'}.json"
    _require_ours(summary_file)
    with show_progress(quiet) as listen:
        cells = plan_cells(grid, directory.path, listen)
    with directory.writing():
        (directory.path / "cells").mkdir(exist_ok=True)
        pending = _fresh_first_tasks_first([cell for cell in cells if not cell.is_finished()])
        status = f"{directory.path}: {len(pending)} of {len(cells)} cells are left to run."
        if pending and not quiet:
            seconds = estimate_seconds(pending)
            status += f" They take about {timedelta(seconds=round(seconds))} on one device."
        tell(status, quiet)
        started = time.perf_counter()
        errors = run_cells(pending, directory.path, None if jobs is None else int(jobs), quiet)
        if pending:
            tell(f"That took {timedelta(seconds=round(time.perf_counter() - started))}.", quiet)
        summary = summarise_grid(grid, cells, errors) | {
            "out": str(directory.path),
            "experiment": experiment,
        }
        text = json.dumps(summary, indent=2)
        replace_file(summary_file, text.encode() + b"\n")
    return json.loads(text)


def _require_ours(summary_file: Path) -> None:
    directory = summary_file.parent
    if (directory / "run.json").exists():
        raise InputError(f"{directory} holds a single run. Give a comparison its own --out.")
    if summary_file.exists() and not (directory / "cells").is_dir():
        raise InputError(
            f"{directory} has a {summary_file.name} but no cells, so it is not a comparison to "
            "continue. Use another --out."
        )


def _fresh_first_tasks_first(cells: Sequence[Cell]) -> list[Cell]:
    """So that a worker seldom waits for a first task that another is training."""
    seen: Counter[str] = Counter()
    turns = []
    for cell in cells:
        turns.append(seen[cell.first_task])
        seen[cell.first_task] += 1
    return [cells[index] for index in sorted(range(len(cells)), key=turns.__getitem__)]
