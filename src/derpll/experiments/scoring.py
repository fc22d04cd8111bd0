"""Score a learner on every task that it has seen, under both protocols."""

from collections.abc import Sequence

import torch

from derpll.attacks import Threat
from derpll.data import ClassName, ImageSet
from derpll.evaluation import Judge, Verdicts
from derpll.events import Listener, Progressed
from derpll.experiments.journal import Stage
from derpll.learner import Learner
from derpll.runtime import derive_generator


def score_tasks(
    learner: Learner, images: ImageSet, tasks: Sequence[Sequence[ClassName]], listen: Listener
) -> Stage:
    model, recipe, runtime = learner.model, learner.recipe, learner.runtime
    runtime.place(model)
    judge, threat = Judge.of(model, runtime), Threat(recipe.eps)
    images = images.only(model.classes)
    groups = [[model.classes.index(name) for name in task] for task in tasks]
    # With one task, the two protocols ask the same question.
    protocols_differ = len(tasks) > 1
    done, total = 0, len(images) * (2 if protocols_differ else 1)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        listen(Progressed("evaluating", done, total))

    def attack(group: list[int], among: list[int] | None) -> Verdicts:
        task = images.take(torch.isin(images.labels, torch.tensor(group)))
        noise = derive_generator(recipe.seed, len(tasks), group[0], "score", device=runtime.device)
        return judge(task.images, task.labels, threat, noise, among, advance)

    incremental = [attack(group, among=None) for group in groups]
    aware = [attack(group, among=group) for group in groups] if protocols_differ else incremental
    return {"class_incremental": incremental, "task_aware": aware}
