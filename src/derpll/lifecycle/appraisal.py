"""How a model does on each class, and what an update cost the old ones."""

from typing import Any

from derpll.attacks import Threat
from derpll.evaluation import Judge, Subject, attack_name
from derpll.evaluation.figures import class_scores, named, score
from derpll.evaluation.metrics import paired_drop
from derpll.events import Listener
from derpll.learner import Learner
from derpll.lifecycle.holdout import Division
from derpll.models import Classifier


def appraise(
    earlier: Classifier, learner: Learner, division: Division, level: str, listen: Listener
) -> dict[str, Any]:
    """Each class on its held-out images, under the `earlier` model and the learner's."""
    recipe, known, classes = learner.recipe, len(earlier.classes), division.train.classes
    attack, threat = attack_name(level), Threat(recipe.eps, recipe.norm)
    held_out, count = division.held_out, len(classes)
    is_old = held_out.labels < known
    old = held_out.take(is_old)

    def judge_of(model: Classifier) -> Judge:
        sample = held_out.images if len(held_out) else division.train.images
        return Judge(Subject.of(model, learner.runtime, sample), attack, recipe.seed, listen)

    judge = judge_of(learner.model)
    after = judge(held_out.images, held_out.labels, threat)
    before = judge_of(earlier)(old.images, old.labels, threat) if known else after.take(is_old)
    rows = zip(
        classes,
        division.train.class_sizes().tolist(),
        class_scores(before, old.labels, count),
        class_scores(after, held_out.labels, count),
        strict=True,
    )
    report: dict[str, Any] = {
        "protocol": "class_incremental",
        "attack": attack,
        "norm": recipe.norm,
        "eps": recipe.eps,
        "classes": [
            {"class": name, "new": position >= known, "trained": size, "before": was, "after": now}
            for position, (name, size, was, now) in enumerate(rows)
        ],
        "all": score(after),
        "old_classes": None,
    }
    if len(old):
        now = after.take(is_old)
        # Without the new outputs, only forgetting is left to lose an image.
        alone = judge(old.images, old.labels, threat, [range(known)]) if count > known else now
        report["old_classes"] = {
            "before": score(before),
            "after": score(now),
            **named("drop", paired_drop(before.robust, now.robust)),
            **named("forgotten", paired_drop(before.robust, alone.robust)),
            **named("taken_by_new_classes", paired_drop(alone.robust, now.robust)),
        }
    return report
