"""`derpll.evaluate`: score any model on images that the caller holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from derpll.attacks import Threat
from derpll.config.resolve import validate
from derpll.errors import InputError, choose
from derpll.evaluation.judge import ATTACK, Judge
from derpll.evaluation.metrics import accuracy
from derpll.models import Classifier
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


def evaluate(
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
    with runtime.isolated(), _eval_mode(model):
        images = _checked_images(images, model)
        judge = Judge.of(model, runtime)
        logit_count = judge.decide(judge.runtime.pixels(images[:1])).shape[1]
        labels = _positions("labels", labels, model, logit_count)
        if len(labels) != len(images):
            raise InputError(f"There are {len(images)} images and {len(labels)} labels.")
        generator = derive_generator(validate("seed", seed), "evaluation", device=device)
        if tasks is None:
            verdicts = [judge(images, labels, threat, generator)]
        else:
            groups = [_positions("tasks", task, model, logit_count) for task in tasks]
            _check_partition(groups, labels)
            verdicts = [
                judge(images[rows], labels[rows], threat, generator, among=group.tolist())
                for group in groups
                if (rows := torch.isin(labels, group)).any()
            ]
    clean, robust = (accuracy(torch.cat(part)) for part in zip(*verdicts, strict=True))
    protocol = "class_incremental" if tasks is None else "task_aware"
    return Score(
        clean.value, robust.value, clean[1:], robust[1:], protocol, ATTACK, threat.eps, len(labels)
    )


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _checked_images(given: Any, model: nn.Module) -> Tensor:
    images = (
        given.detach() if isinstance(given, Tensor) else torch.tensor(np.ascontiguousarray(given))
    )
    if images.ndim != 4 or len(images) == 0:
        raise InputError(f"images has the shape {tuple(images.shape)}. Give N x C x H x W, N > 0.")
    if isinstance(model, Classifier) and images.shape[1:] != model.image_shape:
        raise InputError(
            f"images has the shape {tuple(images.shape)}, but the model takes "
            f"N x {' x '.join(map(str, model.image_shape))}, channels first."
        )
    low, high = images.aminmax()
    if images.dtype != torch.uint8 and not 0 <= low <= high <= 1:
        raise InputError(
            f"images runs from {low:g} to {high:g}. Give uint8, or floats in [0, 1] that are not "
            "normalised: normalisation belongs inside the model."
        )
    return images


def _positions(setting: str, given: Any, model: nn.Module, logit_count: int) -> Tensor:
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    names = {str(name): position for position, name in enumerate(getattr(model, "classes", ()))}
    positions = [choose("class", v, names) if isinstance(v, str) and names else v for v in values]
    for position in positions:
        if position not in range(logit_count):
            raise InputError(
                f"{setting} holds {position!r}, but the model's logits are numbered 0 to "
                f"{logit_count - 1}. Give those positions, or names from `model.classes` as text."
            )
    return torch.tensor(positions, dtype=torch.long)


def _check_partition(groups: Sequence[Tensor], labels: Tensor) -> None:
    listed = [position for group in groups for position in group.tolist()]
    if len(set(listed)) < len(listed):
        raise InputError("tasks lists a class twice. Put each class in one task.")
    if unlisted := set(labels.tolist()) - set(listed):
        raise InputError(f"tasks leaves out the label {min(unlisted)}. Put each class in one task.")
