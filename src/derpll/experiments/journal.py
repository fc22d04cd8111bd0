"""run.json: what a run is, and all that it has measured so far."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from derpll.config import Settings
from derpll.config.plugins import PLUGGABLE, Plugin
from derpll.errors import InputError
from derpll.events import EpochEnded
from derpll.storage import Record

Stage = dict[str, list[Tensor]]
"""For each protocol and each task so far, two rows: right when clean, and right under PGD-20."""

# These say where things are, are shorthand for other settings, or only score a finished model.
_INCIDENTAL = (
    *("dataset", "data_dir", "out", "preset", "image_size", "skip_unreadable"),
    *("attack", "subset"),
)
# A run.json leaves these out where they have these values.
_UNSTATED = {
    "ramp": 0.0,
    "steps": 2200,
    "optimizer": "sgd",
    "first_averaging": 0.0,
    "norm": "linf",
    "attack_start": "random",
    "guard": 0,
    **dict.fromkeys(("memory_bytes", "memory_total", "memory_total_bytes")),
}
_MEASURED = ("seconds", "losses", "finals", "attacks")
_OUTPUTS = ("results.json", "results.csv", "model.json", "checkpoint.json")


def final_name(settings: Settings) -> str:
    """Under which a journal keeps the figures of a final attack."""
    return f"{settings.attack}-{settings.subset}"


def identity(settings: Settings, fingerprint: str) -> dict[str, Any]:
    """All that decides a run's result, as JSON holds it."""
    decisive = {name: value for name, value in asdict(settings).items() if name not in _INCIDENTAL}
    for name, value in _UNSTATED.items():
        if decisive[name] == value:
            del decisive[name]
    for name in PLUGGABLE:
        if isinstance(plugin := getattr(settings, name), Plugin):
            decisive[name] = f"{plugin} (code {plugin.digest})"
    return json.loads(json.dumps(decisive | {"data": fingerprint}))


@dataclass
class Journal:
    record: Record
    identity: dict[str, Any]
    stages: list[Stage] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    losses: dict[str, dict[str, float]] = field(default_factory=dict)
    finals: dict[str, dict[str, Any]] = field(default_factory=dict)
    attacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    _clock: tuple[str, float] | None = None

    @classmethod
    def open(cls, directory: Path) -> Self:
        """The journal in `directory`, or a blank one if a new run would overwrite nothing there."""
        record = Record(directory / "run.json")
        if not record.exists():
            if (directory / "cells").is_dir():
                raise InputError(f"{directory} holds a comparison. Give a run its own --out.")
            if taken := [name for name in _OUTPUTS if (directory / name).exists()]:
                raise InputError(
                    f"{directory} has a {taken[0]} but no run.json, so it is not a run to "
                    "continue. Use another --out."
                )
            return cls(record, {})
        fields, (tensors,) = record.read("verdicts")
        stages = [
            {
                protocol: list(tensors[f"{index}.{protocol}"].split(sizes, dim=1))
                for protocol, sizes in stage.items()
            }
            for index, stage in enumerate(fields["stages"])
        ]
        measured = (fields.get(name, {}) for name in _MEASURED)
        return cls(record, fields["identity"], stages, *measured)

    def write(self) -> None:
        self._lap()
        sizes = [
            {protocol: [task.shape[1] for task in tasks] for protocol, tasks in stage.items()}
            for stage in self.stages
        ]
        verdicts = {
            f"{index}.{protocol}": torch.cat(tasks, dim=1)
            for index, stage in enumerate(self.stages)
            for protocol, tasks in stage.items()
        }
        fields = {name: getattr(self, name) for name in ("identity", *_MEASURED)}
        self.record.write(fields | {"stages": sizes}, verdicts=verdicts)

    def note_epoch(self, task_index: int, epoch: EpochEnded) -> None:
        # By key, since an epoch is repeated if the run stops before its checkpoint is written.
        key, steps = (
            f"{task_index + 1}.{epoch.checkpoint.epochs_done}",
            epoch.checkpoint.attack_steps,
        )
        self.losses[key] = epoch.losses
        self.attacks[key] = {"attack_steps": steps, "attack_precision": epoch.precision}

    def epochs(self) -> list[dict[str, Any]]:
        return [
            dict(zip(("task", "epoch"), map(int, key.split(".")), strict=True), losses=losses)
            | self.attacks.get(key, {})
            for key, losses in self.losses.items()
        ]

    def claim(self, wanted: dict[str, Any]) -> None:
        """Make a blank journal that of the run `wanted`, and refuse one of any other run."""
        self.identity = self.identity or wanted
        there = _UNSTATED | self.identity
        differences = [
            "the data: other images or labels"
            if name == "data"
            else f"{name}: {json.dumps(there.get(name))} there, {json.dumps(value)} now"
            for name, value in (_UNSTATED | wanted).items()
            if there.get(name) != value
        ]
        if differences:
            listed = "".join(f"\n  {difference}" for difference in differences)
            raise InputError(
                f"{self.record.path.parent} holds a run with other settings:{listed}\n"
                "Give the same settings to continue it, or another --out to start a new run."
            )

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self._clock = (activity, time.perf_counter())
        yield
        self._lap()
        self._clock = None

    def _lap(self) -> None:
        if self._clock:
            (activity, since), now = self._clock, time.perf_counter()
            self.seconds[activity] = self.seconds.get(activity, 0.0) + now - since
            self._clock = (activity, now)
