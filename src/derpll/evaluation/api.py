"""Score any model on images that the caller holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from derpll.attacks import Threat
from derpll.config.resolve import validate
from derpll.errors import InputError
from derpll.evaluation.judge import ATTACK, Judge, Verdicts
from derpll.evaluation.metrics import accuracy
from derpll.models.inputs import checked_images, checked_labels, positions_of
from derpll.runtime import Runtime, derive_generator


@dataclass(frozen=True)
class Score:
    """Accuracies as fractions in [0, 1], their 95% intervals, and what they were measured on."""

    clean: float
    robust: float
    clean_interval: tuple[float, float]
    robust_interval: tuple[float, float]
    protocol: str
    attack: str
    eps: float
    images: int


def evaluate_network(
    model: nn.Module,
    images: Any,
    labels: Any,
    *,
    eps: float | str = 8 / 255,
    tasks: Sequence[Sequence[int | str]] | None = None,
    seed: int = 0,
    precision: str = "auto",
) -> Score:
    """Clean and PGD-20 accuracy of `model`, on the device that holds it. The model is not changed.

    Args:
        model: From images to logits.
        images: A tensor or an array, N x C x H x W, of floats in [0, 1] or of uint8.
        labels: For each image, the position of its logit, or as text its name in `model.classes`.
        eps: The attacker's L∞ radius.
        tasks: The classes of each task, given like `labels`. Makes the score task-aware.
        seed: Seeds the attack's random start.
        precision: The precision that the attack searches in. Verdicts are always fp32.
    """
    threat = Threat(validate("eps", eps))
    device = next(model.parameters(), torch.empty(0)).device
    runtime = Runtime.select(str(device), precision)
    with runtime.isolated(), eval_mode(model):
        images = checked_images(images, model)
        judge = Judge.of(model, runtime)
        logit_count = judge.decide(judge.runtime.pixels(images[:1])).shape[1]
        labels = checked_labels(labels, images, model, logit_count)
        generator = derive_generator(validate("seed", seed), "evaluation", device=device)
        if tasks is None:
            verdicts = [judge(images, labels, threat, generator)]
        else:
            groups = [positions_of("tasks", task, model, logit_count) for task in tasks]
            _check_partition(groups, labels)
            verdicts = [
                judge(images[rows], labels[rows], threat, generator, among=group.tolist())
                for group in groups
                if (rows := torch.isin(labels, group)).any()
            ]
    clean, robust = map(accuracy, Verdicts.joined(verdicts))
    protocol = "class_incremental" if tasks is None else "task_aware"
    return Score(
        clean.value, robust.value, clean[1:], robust[1:], protocol, ATTACK, threat.eps, len(labels)
    )


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _check_partition(groups: Sequence[Tensor], labels: Tensor) -> None:
    listed = [position for group in groups for position in group.tolist()]
    if len(set(listed)) < len(listed):
        raise InputError("tasks lists a class twice. Put each class in one task.")
    if unlisted := set(labels.tolist()) - set(listed):
        raise InputError(f"tasks leaves out the label {min(unlisted)}. Put each class in one task.")
