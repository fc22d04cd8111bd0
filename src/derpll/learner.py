"""The one operation: grow the head, train, select what to remember."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from derpll.config import Recipe
from derpll.config.plugins import find
from derpll.data import ImageSet
from derpll.errors import InputError
from derpll.events import Checkpoint, Listener, Progressed, ignore
from derpll.memory import Memory
from derpll.models import BACKBONES, Classifier
from derpll.objectives import find_method
from derpll.runtime import Runtime, derive_generator, seeded
from derpll.selection import Pool, choose_from
from derpll.training import Batches, train


@dataclass
class Learner:
    """A model and its memory. The teacher for the next task is the model as it stands."""

    model: Classifier
    memory: Memory
    recipe: Recipe
    runtime: Runtime

    @classmethod
    def create(cls, image_shape: Sequence[int], recipe: Recipe, runtime: Runtime) -> Self:
        with seeded(recipe.seed, "weights"):
            backbone = find("backbone", recipe.backbone, BACKBONES)(image_shape[0])
        if not isinstance(backbone, nn.Module):
            raise InputError(f"The backbone {recipe.backbone} must return an nn.Module.")
        return cls(Classifier(backbone, image_shape), Memory.empty(image_shape), recipe, runtime)

    def learn(
        self, task: ImageSet, listen: Listener = ignore, checkpoint: Checkpoint | None = None
    ) -> None:
        """Learn the classes of `task`. If that is cut short, the learner is unchanged."""
        method = find_method(self.recipe.method)
        self._check(task)
        index, known = len(self.model.tasks), len(self.model.classes)
        with self.runtime.isolated():
            model = deepcopy(self.model)
            self.runtime.place(model)
            teacher = self.runtime.freeze(model) if known else None
            model.add_task(task.classes)
            before = deepcopy(model)
            task = replace(task, labels=task.labels + known, classes=tuple(model.classes))
            train(
                model,
                teacher,
                Batches(task, self.memory, method, self.recipe, self.runtime),
                method,
                task_index=index,
                recipe=self.recipe,
                runtime=self.runtime,
                listen=listen,
                checkpoint=checkpoint,
            )
            if method.memory != "none":
                listen(Progressed("selecting", 0, 1))
                generator = derive_generator(self.recipe.seed, index, "selection")
                chosen = choose_from(
                    Pool(
                        task.images,
                        task.labels,
                        model,
                        self.runtime,
                        generator,
                        self.recipe,
                        before,
                    )
                )
                listen(Progressed("selecting", 1, 1))
                self.memory = self.memory.extended(task.images[chosen], task.labels[chosen])
        self.model = model

    def _check(self, task: ImageSet) -> None:
        if not self.model.classes and len(task.classes) < 2:
            raise InputError(
                "The first task needs at least two classes: with one, every answer is right and "
                "there is nothing to learn."
            )
        if repeated := [name for name in task.classes if name in self.model.classes]:
            raise InputError(f"The model already knows {repeated[0]!r}. Give it new classes only.")
