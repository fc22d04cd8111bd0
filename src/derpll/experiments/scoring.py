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
    (clean, pgd20), (aware_clean, aware_pgd20) = known.values()
    # In this order, the subset gets no more than its share of either protocol's survivors.
    strata = aware_pgd20, pgd20, aware_clean, clean, images.labels
    rows = stratified(settings.subset, settings.seed, *(each.long() for each in strata))
    scored, attack = images.take(rows), attack_name(settings.attack)
    subject = Subject.of(learner.model, learner.runtime, images.images)
    sweeps = Judge(subject, attack, settings.seed, listen, ledger).under(
        PROTOCOLS, scored, [Threat(settings.eps, settings.norm)], tasks
    )
    found = {}
    for protocol, (each,) in sweeps.items():
        # The subset's PGD-20 had other random starts. What fell to either has fallen.
        stood = known[protocol][1, rows]
        robust = each.robust & stood
        if attack != "pgd20":
            # A point that fools the model within a task fools it among all classes too.
            robust &= aware_pgd20[rows]
        found[protocol] = each._replace(pgd20=each.pgd20 & stood, robust=robust)
    return {
        "attack": attack,
        "subset_of": len(images) if len(rows) < len(images) else None,
        **in_detail(found, scored.labels, scored.classes, tasks, attack),
    }


def _rows(images: ImageSet, tasks: Tasks) -> list[Tensor]:
    return [torch.isin(images.labels, torch.tensor(task)).nonzero()[:, 0] for task in tasks]
