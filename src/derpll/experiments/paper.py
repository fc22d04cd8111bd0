"""`derpll.reproduce`: the paper's experiments, as grids."""

import os
from typing import Any

from derpll.config.grid import Grid
from derpll.errors import choose
from derpll.experiments.comparison import run_grid

_SELECTORS = ["random", "influence", "bilevel-paper"]
# The three share a directory, and so the cells that they have in common.
_COMMON = {
    "dataset": "cifar10",
    "method": "derpll",
    "averaging": 0,
    "guard": 0,
    "out": "runs/paper",
}

EXPERIMENTS: dict[str, dict[str, Any]] = {
    "table1": {"selector": _SELECTORS},
    "figure1": {"selector": _SELECTORS, "memory": [10, 20, 50, 100, 200]},
    "gamma": {"selector": "bilevel-paper", "gamma": [0.001, 0.01, 0.1, 1]},
}


def reproduce(
    experiment: str,
    *,
    seeds: int | str | None = None,
    jobs: int | str | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Run `table1`, `figure1` or `gamma`. The rest is as for `compare`; a flag changes the grid."""
    defaults = _COMMON | choose("experiment", experiment, EXPERIMENTS)
    grid = Grid.resolve(flags, config, seeds, defaults)
    return run_grid(grid, jobs, quiet, experiment)
