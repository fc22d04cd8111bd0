"""The one operation: grow the head, train, select what to remember."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.config import Recipe, Settings, Update
from derpll.config.plugins import find
from derpll.data import ClassName, ImageSet
from derpll.data.disk import BYTES_IN_MEMORY
from derpll.data.reading import keys_of
from derpll.errors import InputError
from derpll.evaluation import attack_name
from derpll.events import Checkpoint, Listener, Progressed, ignore
from derpll.memory import Memory, ranks_in_class
from derpll.models import Classifier, build, check_backbone
from derpll.objectives import find_method
from derpll.runtime import FrozenCopy, Runtime, derive_generator, seeded
from derpll.selection import SELECTORS, Pool, choose_from
from derpll.training import Batches, Training


def check_names(settings: Settings | Update) -> None:
    """That all they name exists, and is installed."""
    find_method(settings.method)
    find("selector", settings.selector, SELECTORS)
    check_backbone(settings.backbone)
    attack_name(settings.attack)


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
            model = build(recipe.backbone, image_shape, pretrained=True)
        return cls(model, Memory.empty(image_shape), recipe, runtime)

    def learn(
        self,
        task: ImageSet,
        listen: Listener = ignore,
        checkpoint: Checkpoint | None = None,
        reserved: Tensor | int = 0,
    ) -> None:
        """Learn `task`, of new classes or known ones. If that is cut short, nothing has changed.

        `reserved` says, for each logit, how much of its class's memory is taken by other images.
        """
        method = find_method(self.recipe.method)
        Threat(self.recipe.eps, self.recipe.norm).check_against(task.image_shape)
        classes = self.classes_after(task)
        index, known = len(self.model.tasks), len(self.model.classes)
        with self.runtime.isolated():
            model = deepcopy(self.model)
            self.runtime.place(model)
            teacher = self.runtime.freeze(model) if known else None
            if new := classes[known:]:
                model.add_task(new)
            before = deepcopy(model)
            task = task.relabelled(classes)
            self._train(model, teacher, task, listen, checkpoint)
            room = self.recipe.memory - reserved - self.memory.sizes(len(classes))
            if method.memory != "none" and len(pool := _candidates(task, room, self.memory)):
                listen(Progressed("selecting", 0, 1))
                images, labels = pool.images[:], pool.labels
                generator = derive_generator(self.recipe.seed, index, "selection")
                recipe = replace(self.recipe, memory=int(room[labels].max()))
                rows = choose_from(
                    Pool(images, labels, model, self.runtime, generator, recipe, before)
                )
                listen(Progressed("selecting", 1, 1))
                chosen = Memory(images, labels).take(rows)
                chosen = chosen.take(ranks_in_class(chosen.labels) < room[chosen.labels])
                self.memory = self.memory.extended(chosen.images, chosen.labels)
        self.model = model

    def _train(
        self,
        model: Classifier,
        teacher: FrozenCopy | None,
        task: ImageSet,
        listen: Listener,
        checkpoint: Checkpoint | None,
    ) -> None:
        recipe = replace(self.recipe, ramp=0) if len(self.memory) else self.recipe
        batches = Batches(task, self.memory, find_method(recipe.method), recipe, self.runtime)
        with self.runtime.stepping():
            training = Training(
                model, teacher, batches, len(self.model.tasks), recipe, self.runtime
            )
            training.run(listen, checkpoint)

    def classes_after(self, task: ImageSet) -> list[ClassName]:
        """A class stays in the task that first brought it."""
        classes = list(dict.fromkeys([*self.model.classes, *task.classes]))
        if len(classes) < 2:
            raise InputError(
                f"The first task needs at least two classes, and has only {classes[0]!r}: with "
                "one, every answer is right and there is nothing to learn. Add another."
            )
        return classes


def _candidates(task: ImageSet, room: Tensor, memory: Memory) -> ImageSet:
    """The images that `memory` lacks and has room for; from a task on disk, as many as fit."""
    wanted = room[task.labels] > 0
    if not isinstance(task.images, Tensor):
        each = BYTES_IN_MEMORY // math.prod(task.image_shape) // len(task.labels.unique())
        wanted &= ranks_in_class(task.labels) < room[task.labels].clamp(min=each)
    again = wanted & torch.isin(task.labels, memory.labels)
    if again.any():
        wanted[again] = ~torch.isin(keys_of(task.images[again]), keys_of(memory.images))
    return task if wanted.all() else task.take(wanted)
