"""comparison.json: means over seeds, and differences paired by seed."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from derpll.config.grid import Grid
from derpll.evaluation import PROTOCOLS
from derpll.experiments.cells import Cell
from derpll.storage import FORMAT_VERSION

Results = Mapping[str, Any]
Runs = Mapping[int, Results]
"""The finished runs at one point of the grid, by seed."""

_STAGE_FIGURES = ("clean", "pgd20")
_FIGURES = (*_STAGE_FIGURES, "robust")
_CONDITIONS = ("eps", "norm", "images", "robust_attack", "robust_images")


def summarise_grid(grid: Grid, cells: Sequence[Cell], errors: Mapping[Path, str]) -> dict[str, Any]:
    finished = [(cell, cell.results()) for cell in cells if cell.is_finished()]
    points = [
        (point, runs)
        for point in grid.points()
        if (runs := {cell.settings.seed: found for cell, found in finished if cell.point == point})
    ]
    configs = [results["config"] for _, results in finished]
    return {
        "format_version": FORMAT_VERSION,
        "axes": grid.axes,
        "seeds": grid.seeds,
        "config": {
            name: value
            for name, value in (configs[0] if configs else {}).items()
            if name != "out" and all(config[name] == value for config in configs)
        },
        "rows": [_row(point, runs) for point, runs in points],
        "differences": list(_differences(grid.axes, points)),
        "cells": [
            {
                "settings": cell.point,
                "seed": cell.settings.seed,
                "directory": f"cells/{cell.directory.name}",
                "error": errors.get(cell.directory),
            }
            for cell in cells
        ],
    }


def spread(values: Sequence[float]) -> dict[str, Any]:
    """The mean, the sample standard deviation, and Student's 95% interval for the mean."""
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return {"mean": round(mean, 4), "sd": None, "interval": None}
    deviation = statistics.stdev(values)
    reach = float(stdtrit(count - 1, 0.975)) * deviation / math.sqrt(count)
    interval = [round(mean - reach, 4), round(mean + reach, 4)]
    return {"mean": round(mean, 4), "sd": round(deviation, 4), "interval": interval}


def _row(point: Mapping[str, Any], runs: Runs) -> dict[str, Any]:
    first = next(iter(runs.values()))
    return {
        "settings": point,
        "seeds": list(runs),
        "split": first["split"],
        **{name: first["final"][PROTOCOLS[0]][name] for name in _CONDITIONS},
        **_by_figure(lambda *key: [_final(results, *key) for results in runs.values()]),
        "stages": [
            _mean_stage(stages)
            for stages in zip(*(results["stages"] for results in runs.values()), strict=True)
        ],
    }


def _differences(
    axes: Mapping[str, Any], points: Sequence[tuple[dict[str, Any], Runs]]
) -> Iterator[dict[str, Any]]:
    """Between each two points that differ in one setting, over the seeds that both finished."""
    for setting in axes:
        for (base, base_runs), (point, runs) in combinations(points, 2):
            held = {name: value for name, value in point.items() if name != setting}
            seeds = [seed for seed in runs if seed in base_runs]
            if seeds and all(base[name] == value for name, value in held.items()):
                yield {
                    "setting": setting,
                    "value": point[setting],
                    "baseline": base[setting],
                    "settings": held,
                    "seeds": seeds,
                    **_paired([(runs[seed], base_runs[seed]) for seed in seeds]),
                }


def _paired(pairs: Sequence[tuple[Results, Results]]) -> dict[str, Any]:
    return _by_figure(lambda *key: [_final(one, *key) - _final(base, *key) for one, base in pairs])


def _by_figure(values: Callable[[str, str], list[float]]) -> dict[str, Any]:
    return {
        protocol: {figure: spread(values(protocol, figure)) for figure in _FIGURES}
        for protocol in PROTOCOLS
    }


def _final(results: Results, protocol: str, figure: str) -> float:
    return results["final"][protocol][figure]


def _mean_stage(stages: Sequence[Results]) -> dict[str, Any]:
    def mean(scores: Sequence[Results]) -> dict[str, float]:
        return {
            figure: spread([score[figure] for score in scores])["mean"] for figure in _STAGE_FIGURES
        }

    return {"tasks_learned": stages[0]["tasks_learned"]} | {
        protocol: {
            "all": mean([stage[protocol]["all"] for stage in stages]),
            "tasks": list(map(mean, zip(*(s[protocol]["tasks"] for s in stages), strict=True))),
        }
        for protocol in PROTOCOLS
    }
