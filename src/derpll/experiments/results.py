"""results.json, from a journal's verdicts. docs/results-format.md describes the fields."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from derpll import __version__
from derpll.config import Settings
from derpll.data import ClassName
from derpll.evaluation import ATTACK, PROTOCOLS, Verdicts, metrics
from derpll.evaluation.metrics import Estimate
from derpll.experiments.journal import Journal, Stage
from derpll.runtime import Runtime
from derpll.storage import FORMAT_VERSION

_METRICS = (
    metrics.task_average,
    metrics.incremental_average,
    metrics.forgetting,
    metrics.backward_transfer,
)


def summarise(
    journal: Journal, settings: Settings, tasks: Sequence[Sequence[ClassName]], runtime: Runtime
) -> dict[str, Any]:
    stages = [summarise_stage(stage) for stage in journal.stages]
    return {
        "format_version": FORMAT_VERSION,
        "split": "validation" if settings.validation else "test",
        "final": {
            protocol: _final(stages[-1][protocol]["all"], journal.stages, protocol, settings.eps)
            for protocol in PROTOCOLS
        },
        "stages": stages,
        "epochs": journal.epochs(),
        "class_order": [name for task in tasks for name in task],
        "tasks": tasks,
        "config": asdict(settings),
        "data_sha256": journal.identity["data"],
        "versions": {
            "derpll": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "numpy")},
        },
        "hardware": runtime.describe(),
        "timings": {
            activity: round(seconds, 2)
            for activity, seconds in (
                *journal.seconds.items(),
                ("total", sum(journal.seconds.values())),
            )
        },
    }


def summarise_stage(stage: Stage) -> dict[str, Any]:
    return {"tasks_learned": len(stage[PROTOCOLS[0]])} | {
        protocol: {
            "all": _score(Verdicts(*map(torch.cat, zip(*tasks, strict=True)))),
            "tasks": [_score(task) for task in tasks],
        }
        for protocol, tasks in stage.items()
    }


def _final(
    score: Mapping[str, Any], stages: Sequence[Stage], protocol: str, eps: float
) -> dict[str, Any]:
    strongest = {
        "robust": score[ATTACK],
        "robust_interval": score[f"{ATTACK}_interval"],
        "robust_attack": ATTACK,
        "robust_images": score["images"],
    }
    clean = [[task.clean for task in stage[protocol]] for stage in stages]
    robust = [[task.robust for task in stage[protocol]] for stage in stages]
    summaries = {metric.__name__: _percent(metric(clean), metric(robust)) for metric in _METRICS}
    return {**score, **strongest, "eps": eps, **summaries}


def _score(verdicts: Verdicts) -> dict[str, Any]:
    figures = _percent(*map(metrics.accuracy, verdicts))
    return {**(figures or {}), "images": len(verdicts.clean)}


def _percent(clean: Estimate | None, robust: Estimate | None) -> dict[str, Any] | None:
    if clean is None or robust is None:
        return None
    figures: dict[str, Any] = {}
    for name, estimate in (("clean", clean), (ATTACK, robust)):
        figures[name], *figures[f"{name}_interval"] = (round(100 * part, 4) for part in estimate)
    return figures
