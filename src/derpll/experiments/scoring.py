"""Score a run's model: under PGD-20 after each task, and under the final attack at the end."""

from typing import Any

import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.config import Settings
from derpll.data import ImageSet
from derpll.evaluation import PROTOCOLS, Judge, Ledger, Subject, Tasks, attack_name, stratified
from derpll.evaluation.figures import in_detail
from derpll.events import Listener
from derpll.experiments.journal import Stage
from derpll.learner import Learner


def score_tasks(learner: Learner, images: ImageSet, tasks: Tasks, listen: Listener) -> Stage:
    recipe, subject = learner.recipe, Subject.of(learner.model, learner.runtime, images.images)
    threats = [Threat(recipe.eps, recipe.norm)]
    found = Judge(subject, "pgd20", recipe.seed, listen).under(PROTOCOLS, images, threats, tasks)
    return {
        protocol: [torch.stack([each.clean, each.pgd20])[:, rows] for rows in _rows(images, tasks)]
        for protocol, (each,) in found.items()
    }


def score_finally(
    learner: Learner,
    images: ImageSet,
    tasks: Tasks,
    last: Stage,
    settings: Settings,
    ledger: Ledger,
    listen: Listener,
) -> dict[str, Any]:
    """What `derpll evaluate` would give, on a subset in which PGD-20 did as it did on all."""
    order = torch.cat(_rows(images, tasks)).argsort()
    known = {protocol: torch.cat(last[protocol], dim=1)[:, order] for protocol in PROTOCOLS}
    clean, pgd20 = torch.stack([*known.values()]).sum(0)
    rows = stratified(settings.subset, settings.seed, pgd20, clean, images.labels)
    scored, attack = images.take(rows), attack_name(settings.attack)
    subject = Subject.of(learner.model, learner.runtime, images.images)
    sweeps = Judge(subject, attack, settings.seed, listen, ledger).under(
        PROTOCOLS, scored, [Threat(settings.eps, settings.norm)], tasks
    )
    found = {}
    for protocol, (each,) in sweeps.items():
        # The subset's PGD-20 had other random starts. What fell to either has fallen.
        stood = known[protocol][1, rows]
        found[protocol] = each._replace(pgd20=each.pgd20 & stood, robust=each.robust & stood)
    return {
        "attack": attack,
        "subset_of": len(images) if len(rows) < len(images) else None,
        **in_detail(found, scored.labels, scored.classes, tasks, attack),
    }


def _rows(images: ImageSet, tasks: Tasks) -> list[Tensor]:
    return [torch.isin(images.labels, torch.tensor(task)).nonzero()[:, 0] for task in tasks]
