"""Every public function with 2 classes and with 1,000; and a stream of 5 tasks and of 100.

The images are noise of 16 x 16 pixels, so that the time is what surrounds the network.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import derpll
from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.events import Event, Progressed
from derpll.learner import Learner
from derpll.runtime import Runtime

CLASS_COUNTS, TASK_COUNTS, EACH = (2, 1000), (5, 100), 10
MOST_STEP_GROWTH = 1.15
QUICKLY = {"epochs": 1, "attack": "pgd", "quiet": True}


def noise(classes: range, each: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.tensor(classes).repeat(each)
    random = torch.Generator().manual_seed(classes.start)
    return torch.randint(256, (len(labels), 3, 16, 16), generator=random).byte(), labels


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def by_classes(root: Path, count: int) -> dict[str, float]:
    (images, labels), more = noise(range(count), EACH), noise(range(count, count + 2), EACH)
    model = root / "model"
    calls = {
        "learn": lambda: derpll.learn(model, images, labels, **QUICKLY),
        "learn 2 more": lambda: derpll.learn(model, *more, **QUICKLY),
        "load": lambda: derpll.load(model),
        "info": lambda: derpll.info(model),
        "predict": lambda: list(derpll.predict(model, images)),
        "evaluate": lambda: derpll.evaluate(model, quiet=True),
        "select": lambda: derpll.select(derpll.load(model), images, labels, per_class=5),
        "report": lambda: derpll.report(model),
        "export": lambda: derpll.export(model, root / "model.onnx"),
        "forget": lambda: derpll.forget(model, count),
        "rollback": lambda: derpll.rollback(model),
    }
    return {name: seconds(call) for name, call in calls.items()}


def by_tasks(root: Path, count: int) -> dict[str, float]:
    images, labels = (each.numpy() for each in noise(range(2 * count), EACH))
    pixels, tested = images.transpose(0, 2, 3, 1), 4 * count
    arrays = {"x_train": pixels[tested:], "x_test": pixels[:tested]}
    np.savez(root / "data.npz", y_train=labels[tested:], y_test=labels[:tested], **arrays)
    flags = {"dataset": root / "data.npz", "out": root / "run", "num_tasks": count, **QUICKLY}
    calls = {
        "run": lambda: derpll.run(**flags),
        "run, when finished": lambda: derpll.run(**flags),
        "report": lambda: derpll.report(root / "run"),
    }
    return {name: seconds(call) for name, call in calls.items()}


def step_seconds(learner: Learner, classes: range) -> float:
    """The median step of a task, which `learner` does not keep."""
    moments = []

    def mark(event: Event) -> None:
        if isinstance(event, Progressed) and event.activity == "training":
            moments.append(time.perf_counter())

    images, labels = noise(classes, 1280)
    task = ImageSet(images, labels - classes.start, tuple(classes))
    Learner(**vars(learner)).learn(task, mark)
    return statistics.median(later - earlier for earlier, later in pairwise(moments))


def after_tasks(count: int) -> Learner:
    """As after so many tasks, with 100 images of each class."""
    recipe = Recipe(epochs=1, selector="random", augment=("crop", "flip", "paste"))
    learner, classes = Learner.create((3, 16, 16), recipe, Runtime.select()), range(2 * count)
    learner.learn(ImageSet(*noise(classes, 100), tuple(classes)))
    return learner


def main() -> int:
    is_linear = True
    for measure, counts in ((by_classes, CLASS_COUNTS), (by_tasks, TASK_COUNTS)):
        found = []
        # The first round pays for the imports.
        for count in (counts[0], *counts):
            with tempfile.TemporaryDirectory() as root:
                found.append(measure(Path(root), count))
        for name, small in found[1].items():
            large, unit = found[2][name], measure.__name__.removeprefix("by_")
            print(f"{name}: {small:.2f} s for {counts[0]} {unit}, {large:.2f} s for {counts[1]:,}")
            # A run scores every earlier task after each, so that its work is quadratic.
            is_linear &= large / small <= (counts[1] / counts[0]) ** (2 if name == "run" else 1)
    early, late = after_tasks(1), after_tasks(99)
    growth = statistics.median(
        step_seconds(late, range(198, 200)) / step_seconds(early, range(2, 4)) for _ in range(5)
    )
    print(f"A step of task 100 takes {growth:.2f} times one of task 2 (limit {MOST_STEP_GROWTH})")
    return int(not is_linear or growth > MOST_STEP_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
