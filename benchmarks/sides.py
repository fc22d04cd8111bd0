"""Adversarial training by derpll and by each peer, on the same network, batches and attack."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.events import Event, Progressed
from derpll.learner import Learner
from derpll.runtime import Runtime


class _Enough(Exception):
    pass


def derpll(task: ImageSet, recipe: Recipe, warm_up: int) -> float:
    """Seconds for the batches of `task` after the first `warm_up`. So for each side."""
    runtime, moments = Runtime.select(attack_steps=recipe.attack_steps), []

    def mark(event: Event) -> None:
        if isinstance(event, Progressed) and event.done in (warm_up, event.total):
            runtime.wait()
            moments.append(time.perf_counter())
            if event.done == event.total:
                raise _Enough

    try:
        Learner.create(task.image_shape, recipe, runtime).learn(task, mark)
    except _Enough:
        return moments[1] - moments[0]
    raise AssertionError("The epoch never ended.")


def torchattacks(task: ImageSet, recipe: Recipe, warm_up: int, *, tuned: bool = False) -> float:
    import torchattacks

    model, optimizer = _network(task, recipe)
    device = model.head_weight.device
    layout = torch.channels_last if tuned else torch.contiguous_format
    model.to(memory_format=layout)

    def train(part: ImageSet, steps: int) -> None:
        attack = torchattacks.PGD(model, recipe.eps, alpha=recipe.eps / 4, steps=steps)
        for rows in torch.arange(len(part)).split(recipe.batch_size):
            images = (part.images[rows].to(device) / 255).contiguous(memory_format=layout)
            labels = part.labels[rows].to(device)
            with torch.autocast(device.type, torch.bfloat16, tuned):
                perturbed = attack(images, labels)
            with torch.autocast(device.type, torch.bfloat16, tuned):
                loss = F.cross_entropy(model(perturbed), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return _timed(train, task, recipe, warm_up)


def art(task: ImageSet, recipe: Recipe, warm_up: int) -> float:
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    model, optimizer = _network(task, recipe)
    count = len(task.classes)
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), task.image_shape, count, optimizer, clip_values=(0, 1)
    )

    def train(part: ImageSet, steps: int) -> None:
        trainer = AdversarialTrainerMadryPGD(
            classifier, 1, recipe.batch_size, recipe.eps, recipe.eps / 4, steps
        )
        trainer.fit((part.images / 255).numpy(), F.one_hot(part.labels, count).float().numpy())

    return _timed(train, task, recipe, warm_up)


SIDES: dict[str, Callable[[ImageSet, Recipe, int], float]] = {
    "derpll": derpll,
    "torchattacks": torchattacks,
    "ART": art,
    "tuned torchattacks": partial(torchattacks, tuned=True),
}


def _network(task: ImageSet, recipe: Recipe) -> tuple[nn.Module, torch.optim.Optimizer]:
    runtime = Runtime.select()
    model = Learner.create(task.image_shape, recipe, runtime).model
    model.add_task(task.classes)
    model.to(runtime.device).train()
    return model, torch.optim.SGD(model.parameters(), recipe.lr, 0.9, weight_decay=5e-4)


def _timed(
    train: Callable[[ImageSet, int], None], task: ImageSet, recipe: Recipe, warm_up: int
) -> float:
    rows, runtime = torch.arange(len(task)), Runtime.select()
    train(task.take(rows[: warm_up * recipe.batch_size]), 1)
    runtime.wait()
    start = time.perf_counter()
    train(task.take(rows[warm_up * recipe.batch_size :]), recipe.attack_steps)
    runtime.wait()
    return time.perf_counter() - start
