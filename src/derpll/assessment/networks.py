"""Score any model on images that the caller holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from derpll.assessment.request import Request, radii_of
from derpll.assessment.sitting import Outcome, Sitting
from derpll.attacks import Threat
from derpll.config.presets import USUAL_EPS
from derpll.data import ClassName, ImageSet
from derpll.errors import InputError
from derpll.evaluation import PROTOCOLS, Subject
from derpll.evaluation.figures import routes
from derpll.evaluation.metrics import accuracy
from derpll.models import Classifier
from derpll.models.inputs import checked_images, checked_labels, positions_of
from derpll.reporting import show_progress
from derpll.runtime import Runtime, eval_mode, seeded


@dataclass(frozen=True)
class Score:
    """Accuracies as fractions in [0, 1], their 95% intervals, and what they were measured on.

    `classes` has each class's (clean, robust) accuracy, and `destinations` the number of images
    that the attack sent (from, to). `rows` are those of a subset. `findings` are an audit's.
    """

    clean: float
    robust: float
    clean_interval: tuple[float, float]
    robust_interval: tuple[float, float]
    protocol: str
    attack: str
    eps: float
    images: int
    norm: str
    pgd20: float
    members: list[str]
    worst_class: ClassName
    cautions: list[str]
    findings: list[str] | None
    classes: dict[ClassName, tuple[float, float]] = field(repr=False, hash=False)
    destinations: dict[tuple[ClassName, ClassName], int] = field(repr=False, hash=False)
    rows: list[int] | None = field(repr=False, hash=False)


def evaluate_network(
    model: nn.Module,
    images: Any,
    labels: Any,
    *,
    tasks: Sequence[Sequence[int | str]] | None = None,
    precision: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> Score | list[Score]:
    """On the device that holds the model."""
    request = Request.of(Threat(USUAL_EPS["linf"]), 0, **options)
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    runtime = Runtime.select(str(device), precision)
    with (
        runtime.isolated(),
        seeded(request.seed, "a random model", device=device),
        eval_mode(model),
        show_progress(quiet) as listen,
    ):
        images = checked_images(images, model)
        subject = Subject.of(model, runtime, images)
        count = subject.class_count
        if count < 2 and not isinstance(model, Classifier):
            raise InputError("The model has one output. Wrap it to give a logit for each class.")
        labels = checked_labels(labels, images, model, count)
        names = getattr(model, "classes", ())
        scored = ImageSet(images, labels, tuple(names if len(names) == count else range(count)))
        groups = model.tasks if isinstance(model, Classifier) else None
        if tasks is not None:
            groups = [positions_of("tasks", task, model, count).tolist() for task in tasks]
            _check_partition(groups, labels)
        protocols = [PROTOCOLS[tasks is not None]]
        sitting = Sitting(request, model, subject, groups, protocols, listen)
        outcome = sitting.assess(scored, {"version": None, "split": "given"})
    scores = {
        threat.eps: _score(outcome, scored, index) for index, threat in enumerate(request.threats)
    }
    eps = options.get("eps")
    if len(scores) > 1 or isinstance(eps, list | tuple) or getattr(eps, "ndim", 0) > 0:
        return [scores[radius] for radius in radii_of(eps)]
    return scores[request.headline.eps]


def _score(outcome: Outcome, given: ImageSet, index: int) -> Score:
    ((protocol, sweep),) = outcome.verdicts.items()
    figures, verdicts, labels = outcome.figures, sweep[index], given.labels[outcome.rows]
    clean, pgd20, robust = map(accuracy, verdicts[:3])
    classes = {}
    for label in labels.unique().tolist():
        own = verdicts.take(labels == label)
        classes[given.classes[label]] = accuracy(own.clean).value, accuracy(own.robust).value
    return Score(
        clean=clean.value,
        robust=robust.value,
        clean_interval=clean[1:],
        robust_interval=robust[1:],
        protocol=protocol,
        attack=figures["attack"],
        eps=figures["curve"][index]["eps"],
        images=len(labels),
        norm=figures["norm"],
        pgd20=pgd20.value,
        members=figures[protocol]["members"],
        worst_class=min(classes, key=lambda name: classes[name][1]),
        cautions=figures["cautions"],
        findings=figures["audit"] and figures["audit"]["findings"],
        classes=classes,
        destinations={
            (given.classes[source], given.classes[target]): count
            for (source, target), count in routes(verdicts, labels)
        },
        rows=outcome.rows.tolist() if figures["subset_of"] else None,
    )


def _check_partition(groups: Sequence[Sequence[int]], labels: Tensor) -> None:
    listed = [position for group in groups for position in group]
    if len(set(listed)) < len(listed):
        raise InputError("tasks lists a class twice. Put each class in one task.")
    if unlisted := set(labels.tolist()) - set(listed):
        raise InputError(f"tasks leaves out the label {min(unlisted)}. Put each class in one task.")
