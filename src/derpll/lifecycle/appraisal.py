"""How a model does on each class, and what an update cost the old ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.data import ImageSet
from derpll.evaluation import ATTACK, Judge, Verdicts
from derpll.evaluation.figures import named, score
from derpll.evaluation.metrics import paired_drop
from derpll.events import Listener, Progressed
from derpll.learner import Learner
from derpll.lifecycle.holdout import Division
from derpll.models import Classifier
from derpll.runtime import Runtime, derive_generator


@dataclass(frozen=True)
class Examiner:
    """Its verdicts follow from the model, the images and the seed, whichever command asks."""

    judge: Judge
    threat: Threat
    seed: int
    listen: Listener

    @classmethod
    def of(
        cls, model: Classifier, runtime: Runtime, eps: float, seed: int, listen: Listener
    ) -> Self:
        runtime.place(model)
        return cls(Judge.of(model, runtime), Threat(eps), seed, listen)

    def __call__(self, images: ImageSet, among: list[int] | None = None) -> Verdicts:
        if not len(images):
            return Verdicts(*torch.zeros(2, 0, dtype=torch.bool))
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self.listen(Progressed("evaluating", done, len(images)))

        noise = derive_generator(self.seed, "appraisal", device=self.judge.runtime.device)
        return self.judge(images.images, images.labels, self.threat, noise, among, advance)

    def task_aware(self, images: ImageSet, tasks: Sequence[list[int]]) -> Verdicts:
        parts = [self(images.take(torch.isin(images.labels, torch.tensor(t))), t) for t in tasks]
        return Verdicts.joined(parts)


def class_scores(verdicts: Verdicts, labels: Tensor, count: int) -> list[dict[str, Any] | None]:
    return [score(verdicts.take(labels == label)) for label in range(count)]


def appraise(
    earlier: Classifier, learner: Learner, division: Division, listen: Listener
) -> dict[str, Any]:
    """Each class on its held-out images, under the `earlier` model and the learner's."""
    recipe, known, classes = learner.recipe, len(earlier.classes), division.train.classes
    examiner = partial(
        Examiner.of, runtime=learner.runtime, eps=recipe.eps, seed=recipe.seed, listen=listen
    )
    held_out = ImageSet(division.held_out.images, division.held_out.labels, classes)
    is_old, count, new = held_out.labels < known, len(classes), examiner(learner.model)
    old_images, after = held_out.take(is_old), new(held_out)
    before = examiner(earlier)(old_images) if known else after.take(is_old)
    rows = zip(
        classes,
        division.train.class_sizes().tolist(),
        class_scores(before, old_images.labels, count),
        class_scores(after, held_out.labels, count),
        strict=True,
    )
    report: dict[str, Any] = {
        "protocol": "class_incremental",
        "attack": ATTACK,
        "eps": recipe.eps,
        "classes": [
            {"class": name, "new": position >= known, "trained": size, "before": was, "after": now}
            for position, (name, size, was, now) in enumerate(rows)
        ],
        "all": score(after),
        "old_classes": None,
    }
    if len(old_images):
        now = after.take(is_old)
        # Without the new outputs, only forgetting is left to lose an image.
        alone = new(old_images, among=list(range(known))) if count > known else now
        report["old_classes"] = {
            "before": score(before),
            "after": score(now),
            **named("drop", paired_drop(before.robust, now.robust)),
            **named("forgotten", paired_drop(before.robust, alone.robust)),
            **named("taken_by_new_classes", paired_drop(alone.robust, now.robust)),
        }
    return report
