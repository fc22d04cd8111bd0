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
from derpll.memory import Allowance, Memory, Room, condense, ranks_in_class, require_room
from derpll.models import Classifier, build_for_training, check_backbone
from derpll.objectives import find_method
from derpll.runtime import Runtime, derive_generator, seeded
from derpll.selection import SELECTORS, Pool, choose_from
from derpll.training import Batches, Training

_MOST_COMPRESSION = 20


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
            model = build_for_training(recipe.backbone, image_shape)
        return cls(model, Memory.empty(image_shape), recipe, runtime)

    def learn(
        self,
        task: ImageSet,
        listen: Listener = ignore,
        checkpoint: Checkpoint | None = None,
        reserved: Memory | None = None,
    ) -> None:
        """Learn `task`, of new classes or known ones. If that is cut short, nothing has changed.

        `reserved` are other stored images, which count against the memory's limits.
        """
        Threat(self.recipe.eps, self.recipe.norm).check_against(task.image_shape)
        classes = self.classes_after(task)
        allowance = Allowance.of(self.recipe, task.image_shape, len(classes))
        require_room(self.recipe, task, len(classes))
        with self.runtime.isolated():
            model, task = self._grown(classes), task.relabelled(classes)
            known = self.model.classes
            teacher = self.runtime.freeze(self._grown(known)) if known else None
            method = find_method(self.recipe.method)
            recipe = replace(self.recipe, ramp=0) if len(self.memory) else self.recipe
            batches = Batches(task, self.memory, method, recipe, self.runtime)
            with self.runtime.stepping():
                training = Training(model, teacher, batches, self._index, recipe, self.runtime)
                training.run(listen, checkpoint)
            del training, batches, teacher
            if method.memory != "none":
                listen(Progressed("selecting", 0, 1))
                reserved = reserved or Memory.empty(task.image_shape)
                room = allowance.room_beside(self.memory, reserved)
                memory = self.memory.extended(self._select(task, allowance, room, model))
                listen(Progressed("selecting", 1, 1))
                self.memory = memory.take(allowance.admits(memory, reserved))
        self.model = model

    def classes_after(self, task: ImageSet) -> list[ClassName]:
        """A class stays in the task that first brought it."""
        classes = list(dict.fromkeys([*self.model.classes, *task.classes]))
        if len(classes) < 2:
            raise InputError(
                f"The first task needs at least two classes, and has only {classes[0]!r}: with "
                "one, every answer is right and there is nothing to learn. Add another."
            )
        return classes

    @property
    def _index(self) -> int:
        return len(self.model.tasks)

    def _grown(self, classes: Sequence[ClassName]) -> Classifier:
        """A copy of the model on the device, with a logit for each of `classes`."""
        model = deepcopy(self.model)
        self.runtime.place(model)
        if new := classes[len(model.classes) :]:
            model.add_task(new)
        return model

    def _select(self, task: ImageSet, limit: Allowance, room: Room, model: Classifier) -> Memory:
        """Among the images as they will be decoded. A few more may be chosen than fit."""
        if not len(candidates := _candidates(task, limit, room, self.memory)):
            return Memory.empty(task.image_shape)
        images, labels = candidates.images[:], candidates.labels
        coded, quota = None, min(int(room.images[labels].max()), len(labels))
        if limit.counts_bytes:
            coded, quota = condense(images, labels, room, limit.shrinks)
        generator = derive_generator(self.recipe.seed, self._index, "selection")
        recipe = replace(self.recipe, memory=quota)
        seen = coded.images if coded else images
        pool = Pool(
            seen, labels, model, self.runtime, generator, recipe, self._grown(model.classes)
        )
        rows = choose_from(pool)
        chosen = coded.take(rows) if coded else Memory.of(images[rows], labels[rows])
        if find_method(recipe.method).keeps_logits:
            return replace(chosen, logits=pool.take(rows).describe().logits.half())
        return chosen


def _candidates(task: ImageSet, limit: Allowance, room: Room, memory: Memory) -> ImageSet:
    """The images that `memory` lacks and has room for; from a task on disk, as many as fit."""
    wanted = ((room.images > 0) & (room.bytes > 0))[task.labels]
    if not isinstance(task.images, Tensor):
        each = (
            BYTES_IN_MEMORY // (pixels := math.prod(task.image_shape)) // len(task.labels.unique())
        )
        needed = room.images
        if limit.counts_bytes:
            needed = needed.minimum((room.bytes // pixels + 1) * _MOST_COMPRESSION)
        wanted &= ranks_in_class(task.labels) < needed[task.labels].clamp(min=each)
    again = wanted & torch.isin(task.labels, memory.labels)
    if again.any():
        wanted[again] = ~torch.isin(keys_of(task.images[again]), memory.keys)
    return task if wanted.all() else task.take(wanted)
