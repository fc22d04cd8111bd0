"""Verdicts as the figures that files hold: percentages, each with its 95% interval."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from derpll.data import ClassName
from derpll.evaluation.cascade import members
from derpll.evaluation.judge import Tasks, Verdicts
from derpll.evaluation.metrics import Estimate, accuracy
from derpll.evaluation.subject import NO_ANSWER

Figures = dict[str, Any]


def score(verdicts: Verdicts) -> Figures | None:
    if not len(verdicts.clean):
        return None
    return pgd_score(verdicts.clean, verdicts.pgd20) | named("robust", accuracy(verdicts.robust))


def pgd_score(clean: Tensor, pgd20: Tensor) -> Figures:
    figures = named("clean", accuracy(clean)) | named("pgd20", accuracy(pgd20))
    return figures | {"images": len(clean)}


def class_scores(verdicts: Verdicts, labels: Tensor, count: int) -> list[Figures | None]:
    groups = labels.argsort(stable=True).split(labels.bincount(minlength=count).tolist())
    return [score(verdicts.take(rows)) for rows in groups]


def in_detail(
    found: Mapping[str, Verdicts],
    labels: Tensor,
    classes: Sequence[ClassName],
    tasks: Tasks | None,
    attack: str,
) -> Figures:
    """For each protocol that was `found`, its score and its weak points; and each class's score."""
    figures: Figures = {"classes": [{"class": name} for name in classes]}
    for protocol, verdicts in found.items():
        scores = class_scores(verdicts, labels, len(classes))
        for row, each in zip(figures["classes"], scores, strict=True):
            row[protocol] = each
        scored = [{"class": name, **s} for name, s in zip(classes, scores, strict=True) if s]
        sizes = map(len, tasks) if tasks and protocol == "task_aware" else [len(classes)]
        ran = (name for size in sizes for name in members(attack, size))
        figures[protocol] = {
            **(score(verdicts) or {}),
            "members": list(dict.fromkeys(ran)),
            "worst_class": min(scored, key=lambda row: row["robust"]),
            "destinations": _destinations(verdicts, labels, classes, tasks),
        }
    return figures


def percent(clean: Estimate | None, pgd20: Estimate | None) -> Figures | None:
    return named("clean", clean) | named("pgd20", pgd20) if clean and pgd20 else None


def named(name: str, estimate: Estimate) -> Figures:
    value, *interval = (round(100 * part, 4) for part in estimate)
    return {name: value, f"{name}_interval": interval}


def routes(verdicts: Verdicts, labels: Tensor) -> list[tuple[tuple[int, int], int]]:
    """How many images that are right when clean go from each logit to each other, most first."""
    moved = verdicts.clean & (verdicts.answers != labels) & (verdicts.answers != NO_ANSWER)
    pairs = torch.stack([labels, verdicts.answers], dim=1)[moved].tolist()
    return Counter(sorted((source, target) for source, target in pairs)).most_common()


def _destinations(
    verdicts: Verdicts, labels: Tensor, classes: Sequence[ClassName], tasks: Tasks | None
) -> Figures:
    age = {position: number for number, task in enumerate(tasks or ()) for position in task}
    found = routes(verdicts, labels)
    totals = dict.fromkeys(("to_newer_task", "to_older_task", "within_task"), 0)
    for (source, target), count in found:
        step = age.get(target, 0) - age.get(source, 0)
        totals["to_newer_task" if step > 0 else "to_older_task" if step else "within_task"] += count
    pairs = [{"from": classes[a], "to": classes[b], "images": count} for (a, b), count in found]
    return totals | {"pairs": pairs}
