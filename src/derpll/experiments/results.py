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
from derpll.evaluation import PROTOCOLS, metrics
from derpll.evaluation.figures import percent, pgd_score
from derpll.experiments.journal import Journal, Stage, final_name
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
    final = journal.finals[final_name(settings)]
    return {
        "format_version": FORMAT_VERSION,
        "split": "validation" if settings.validation else "test",
        "final": {
            protocol: {
                **stages[-1][protocol]["all"],
                **_strongest(final, protocol),
                "eps": settings.eps,
                "norm": settings.norm,
                **_summaries(journal.stages, protocol),
            }
            for protocol in PROTOCOLS
        },
        "evaluation": final,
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
            "all": pgd_score(*torch.cat(tasks, dim=1)),
            "tasks": [pgd_score(*task) for task in tasks],
        }
        for protocol, tasks in stage.items()
    }


def _strongest(final: Mapping[str, Any], protocol: str) -> dict[str, Any]:
    return {
        "robust": final[protocol]["robust"],
        "robust_interval": final[protocol]["robust_interval"],
        "robust_attack": final["attack"],
        "robust_images": final[protocol]["images"],
    }


def _summaries(stages: Sequence[Stage], protocol: str) -> dict[str, Any]:
    clean, pgd20 = ([[task[row] for task in stage[protocol]] for stage in stages] for row in (0, 1))
    return {metric.__name__: percent(metric(clean), metric(pgd20)) for metric in _METRICS}
