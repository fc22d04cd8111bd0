"""results.csv: one figure a row, each with its protocol, attack, ε and number of images."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from derpll.reporting.tables import csv_text
from derpll.reporting.wording import METRIC_NAMES, Figures

_RUN_COLUMNS = ("dataset", "method", "selector", "seed")
_COLUMNS = (
    *_RUN_COLUMNS,
    *("split", "protocol", "measure", "after_task", "task", "classes", "images"),
    *("attack", "eps", "percent", "low", "high", "norm"),
)


def results_csv(results: Figures) -> bytes:
    config = results["config"]
    run = [*(config[name] for name in _RUN_COLUMNS), results["split"]]
    rows = (
        [*run, *about, attack, eps, figures[key], *figures[f"{key}_interval"], config["norm"]]
        for about, figures, key, attack in chain(_under_pgd(results), _under_final_attack(results))
        for eps in [0 if attack == "none" else config["eps"]]
    )
    return csv_text([_COLUMNS, *rows]).encode(errors="replace")


def _under_pgd(results: Figures) -> Iterator[tuple[Sequence[Any], Figures, str, str]]:
    for about, figures in _measurements(results):
        yield about, figures, "clean", "none"
        yield about, figures, "pgd20", "pgd20"


def _under_final_attack(results: Figures) -> Iterator[tuple[Sequence[Any], Figures, str, str]]:
    for protocol, final in results["final"].items():
        about = (protocol, "robust", len(results["tasks"]), "all", "", final["robust_images"])
        yield about, final, "robust", final["robust_attack"]


def _measurements(results: Figures) -> Iterator[tuple[Sequence[Any], Figures]]:
    for protocol, final in results["final"].items():
        for stage in results["stages"]:
            learned, scores = stage["tasks_learned"], stage[protocol]
            for index, score in enumerate(scores["tasks"]):
                classes = ", ".join(map(str, results["tasks"][index]))
                yield (protocol, "accuracy", learned, index + 1, classes, score["images"]), score
            yield (protocol, "accuracy", learned, "all", "", scores["all"]["images"]), scores["all"]
        old_tasks = results["stages"][-1][protocol]["tasks"][:-1]
        for measure in filter(final.get, METRIC_NAMES):
            over_all = measure.endswith("average")
            images = final["images"] if over_all else sum(task["images"] for task in old_tasks)
            about = (len(results["tasks"]), "all" if over_all else "old", "", images)
            yield (protocol, measure, *about), final[measure]
