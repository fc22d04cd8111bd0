"""results.json, from a journal's verdicts. docs/results-format.md describes the fields."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from derpll import __version__
from derpll.config import Settings
from derpll.data import ClassName
from derpll.evaluation import ATTACK, PROTOCOLS, Verdicts, metrics
from derpll.evaluation.figures import percent, score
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
            "all": score(Verdicts.joined(tasks)),
            "tasks": [score(task) for task in tasks],
        }
        for protocol, tasks in stage.items()
    }


def _final(
    last: Mapping[str, Any], stages: Sequence[Stage], protocol: str, eps: float
) -> dict[str, Any]:
    strongest = {
        "robust": last[ATTACK],
        "robust_interval": last[f"{ATTACK}_interval"],
        "robust_attack": ATTACK,
        "robust_images": last["images"],
    }
    clean = [[task.clean for task in stage[protocol]] for stage in stages]
    robust = [[task.robust for task in stage[protocol]] for stage in stages]
    summaries = {metric.__name__: percent(metric(clean), metric(robust)) for metric in _METRICS}
    return {**last, **strongest, "eps": eps, **summaries}
