"""The cells of a grid: each is one run, in a directory named after its settings."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from derpll.config import Settings
from derpll.config.grid import Grid
from derpll.data import Dataset, Source, open_dataset
from derpll.errors import InputError
from derpll.events import Listener
from derpll.experiments.first_task import first_task_key
from derpll.experiments.journal import identity
from derpll.experiments.rehearsal import Rehearsal
from derpll.experiments.runner import choose_runtime, directory_name
from derpll.experiments.stream import plan
from derpll.learner import check_names
from derpll.reporting import label
from derpll.runtime import Runtime
from derpll.storage import read_json

REWRITE = "Delete it and give its command again, which rewrites it without training."

# What the time of one step depends on.
_PACE = (
    *("dataset", "image_size", "method", "backbone"),
    *("attack_steps", "attack_start", "batch_size", "replay_size", "precision"),
)


@dataclass(frozen=True)
class Cell:
    point: dict[str, Any]
    settings: Settings
    directory: Path
    first_task: str
    dataset: Dataset

    @property
    def name(self) -> str:
        return label(self.point | {"seed": self.settings.seed})

    def is_trained(self) -> bool:
        return (self.directory / "results.json").exists()

    def is_finished(self) -> bool:
        """Trained, and scored by the final attack that is asked for."""
        scored = self.results().get("config", {}) if self.is_trained() else {}
        return all(
            scored.get(name) == getattr(self.settings, name) for name in ("attack", "subset")
        )

    def results(self) -> dict[str, Any]:
        return read_json(self.directory / "results.json", REWRITE)


def plan_cells(grid: Grid, out: Path, listen: Listener) -> list[Cell]:
    """Every cell, checked as far as it can be without training."""

    @cache
    def opened(source: Source) -> tuple[Dataset, str]:
        dataset = open_dataset(*source, listen=listen)
        return dataset, dataset.fingerprint()

    cells: dict[Path, Cell] = {}
    for point in grid.points():
        for seed in grid.seeds:
            given = grid.settings(point, seed)
            check_names(given)
            Runtime.select(given.device, given.precision)
            dataset, fingerprint = opened(Source.of(given))
            settings, stream = plan(given, dataset)
            directory = out / "cells" / directory_name(settings, fingerprint)
            key = first_task_key(identity(settings, fingerprint), stream.lessons(given.method)[0])
            cell = Cell(point, replace(settings, out=str(directory)), directory, key, dataset)
            if twin := cells.get(directory):
                raise InputError(f"{twin.name} and {cell.name} are the same run. Leave one out.")
            cells[directory] = cell
    return list(cells.values())


def estimate_seconds(cells: Sequence[Cell]) -> float:
    rehearsals: dict[str, Rehearsal | None] = {}
    seconds, first_tasks = 0.0, set()
    for cell in cells:
        settings, stream = plan(cell.settings, cell.dataset)
        pace = json.dumps([getattr(settings, name) for name in _PACE])
        if pace not in rehearsals:
            rehearsals[pace] = None
            # A cell that cannot run says why when its turn comes, and stops no other.
            with suppress(Exception):
                rehearsals[pace] = Rehearsal(settings, stream, choose_runtime(settings, stream, {}))
        if rehearsal := rehearsals[pace]:
            is_done = cell.first_task in first_tasks
            seconds += rehearsal.final_seconds(settings, stream)
            if not cell.is_trained():
                seconds += rehearsal.seconds(settings, stream, first_task_is_done=is_done)
        first_tasks.add(cell.first_task)
    return seconds
