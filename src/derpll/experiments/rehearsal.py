"""A run in miniature: it tries a user's own code before any long work, and predicts the time."""

import math
import time
from dataclasses import replace
from itertools import pairwise

import torch

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.config import Settings
from derpll.data import ClassName, ImageSet
from derpll.evaluation import stratified
from derpll.events import Event, Progressed
from derpll.experiments.stream import Stream
from derpll.learner import Learner
from derpll.runtime import Runtime, derive_generator
from derpll.training import epochs_for

_STEPS = 4
# PGD-20 drops an image once it is broken, and a clean pass in fp32 comes on top.
_ATTACK_STEPS_FOR_EACH_IMAGE = 13
# The same for the final attack, under both protocols together.
_FINAL_STEPS_FOR_EACH_IMAGE = {"pgd": 26, "strong": 90, "autoattack": 5000}


class Rehearsal:
    """Learns a few batches of the first two tasks, and keeps what a step took."""

    def __init__(self, settings: Settings, stream: Stream, runtime: Runtime) -> None:
        recipe = replace(settings, epochs=1, selection_rounds=1, guard=0)
        learner = Learner.create(stream.train.image_shape, recipe, runtime)
        self._step_seconds = [
            _time_a_step(learner, _few(stream.train, classes, _STEPS * settings.batch_size))
            for classes in stream.lessons(settings.method)[:2]
        ]
        sample = _few(stream.train, learner.model.classes, settings.batch_size)
        self._attack_seconds = _time_an_attack_step(learner, sample) / len(sample)

    def seconds(self, settings: Settings, stream: Stream, *, first_task_is_done: bool) -> float:
        """About how long a run takes whose steps are like those rehearsed."""
        trained, scored = stream.train.sizes_by_name(), stream.scored.sizes_by_name()
        seconds, seen = 0.0, 0
        for index, classes in enumerate(stream.lessons(settings.method)):
            batches = math.ceil(sum(trained[name] for name in classes) / settings.batch_size)
            if index or not first_task_is_done:
                steps = epochs_for(settings, batches) * batches
                seconds += steps * self._step_seconds[-1 if index else 0]
            seen += sum(scored[name] for name in classes)
            protocols = 1 if classes == stream.tasks[0] else 2
            seconds += protocols * seen * _ATTACK_STEPS_FOR_EACH_IMAGE * self._attack_seconds
        return seconds

    def final_seconds(self, settings: Settings, stream: Stream) -> float:
        count = len(stratified(settings.subset, 0, stream.scored.labels))
        return count * _FINAL_STEPS_FOR_EACH_IMAGE[settings.attack] * self._attack_seconds


def _few(images: ImageSet, classes: list[ClassName], count: int) -> ImageSet:
    members = [torch.where(images.labels == images.classes.index(name))[0] for name in classes]
    each = math.ceil(count / len(classes))
    return images.take(torch.cat([rows[:each] for rows in members])).only(classes)


def _time_a_step(learner: Learner, task: ImageSet) -> float:
    moments = [time.perf_counter()]

    def mark(event: Event) -> None:
        if isinstance(event, Progressed) and event.activity == "training":
            learner.runtime.wait()
            moments.append(time.perf_counter())

    learner.learn(task, mark)
    return min(later - earlier for earlier, later in pairwise(moments))


def _time_an_attack_step(learner: Learner, sample: ImageSet) -> float:
    runtime = learner.runtime
    loss = cross_entropy(runtime.freeze(learner.model), sample.labels.to(runtime.device))
    pgd = PGD.with_steps(Threat(learner.recipe.eps, learner.recipe.norm), _STEPS)
    start = time.perf_counter()
    pgd(loss, runtime.pixels(sample.images[:]), derive_generator(0, device=runtime.device))
    runtime.wait()
    return (time.perf_counter() - start) / _STEPS
