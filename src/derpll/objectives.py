"""What each method minimises: from a batch, the student and the teacher to named loss terms.

f is the student; g is the teacher, which is the model from before the task; f_old is f over the
classes that g knows; M is the memory. Every max is over the threat's ball.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks import PGD, cross_entropy
from derpll.config import Recipe
from derpll.config.plugins import Plugin
from derpll.errors import choose

Network = Callable[[Tensor], Tensor]
Losses = dict[str, Tensor]

_TEMPERATURE = 2.0


@dataclass(frozen=True)
class Batch:
    """Images of the task, a draw from the memory, and the log of each class's share of both.

    Labels are positions of logits; under the augmentation `mix`, a distribution over them.
    `offsets` are the perturbations that `images` last had, if attacks start from those.
    `memory_logits` are those kept with `memory_images`, and are NaN for classes that came later.
    """

    images: Tensor
    labels: Tensor
    memory_images: Tensor
    memory_labels: Tensor
    log_shares: Tensor
    offsets: Tensor = field(default_factory=lambda: torch.empty(0))
    memory_logits: Tensor = field(default_factory=lambda: torch.empty(0, 0))

    def joined(self) -> tuple[Tensor, Tensor]:
        images = torch.cat([self.images, self.memory_images])
        return images, torch.cat([self.labels, self.memory_labels])


@dataclass(frozen=True)
class Student:
    """The model in training. `frozen` is the same model as it would be deployed, for attacks."""

    training: Network
    frozen: Network
    pgd: PGD
    generator: torch.Generator
    offsets: Tensor = field(default_factory=lambda: torch.empty(0))

    def __call__(self, images: Tensor) -> Tensor:
        return self.training(images)

    def attack(self, images: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """The perturbed images that maximise `loss`, which gives a value for each image."""
        return self.pgd(lambda points, _: loss(points), images, self.generator)

    def attack_labels(self, images: Tensor, labels: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        """The perturbed images that maximise the cross-entropy of the logits plus `shift`.

        The first of them start from `offsets`, and leave their new perturbations there.
        """
        threat, count = self.pgd.threat, len(self.offsets)
        start = threat.sample(images, self.generator)
        if continues := 0 < count <= len(images):
            start[:count] = threat.project(images[:count] + self.offsets, images[:count])
        loss = cross_entropy(lambda points: self.frozen(points) + shift, labels)
        perturbed = self.pgd(loss, images, self.generator, start=start)
        if continues:
            self.offsets.copy_(perturbed[:count] - images[:count])
        return perturbed


Objective = Callable[[Batch, Student, Network | None], Losses]
"""The loop minimises the sum of the terms, with the one named "distillation" weighted by γ."""


def adversarial(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    """E max CE(f(x + δ), y), over new and remembered images."""
    images, labels = batch.joined()
    return {"label": F.cross_entropy(student(student.attack_labels(images, labels)), labels)}


def calibrated(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    """E [CE(f(x') + log π, y) + γ T² KL(g(x')/T ‖ f_old(x')/T)], over new and remembered images.

    x' maximises the cross-entropy, π is each class's share of the batches, and T = 2.
    """
    images, labels = batch.joined()
    perturbed = student.attack_labels(images, labels, shift=batch.log_shares)
    logits = student(perturbed)
    losses = {"label": F.cross_entropy(logits + batch.log_shares, labels)}
    if teacher is not None:
        drift = divergence(teacher(perturbed) / _TEMPERATURE, logits / _TEMPERATURE)
        losses["distillation"] = _TEMPERATURE**2 * drift.mean()
    return losses


def derpll(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    """E max CE(f(x + δ), y) + γ E_M [d(x) + max d(x + δ)], with d(x) = KL(g(x) ‖ f_old(x)).

    This is the paper's Eq. 3.
    """
    if teacher is None or not len(batch.memory_images):
        return adversarial(batch, student, teacher)
    perturbed = student.attack_labels(batch.images, batch.labels)
    worst = student.attack(batch.memory_images, lambda x: divergence(teacher(x), student.frozen(x)))
    remembered = torch.cat([batch.memory_images, worst])
    # One pass, so that batch norm sees old and new images together, as it will when deployed.
    logits = student(torch.cat([perturbed, remembered]))
    drift = divergence(teacher(remembered), logits[len(perturbed) :])
    return {
        "label": F.cross_entropy(logits[: len(perturbed)], batch.labels),
        "distillation": drift.sum() / len(worst),
    }


def flair(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    """E [BCE(f(x'), [σ(g(x)), y_new]) + γ KL(g(x') - g(x) ‖ f_old(x') - f_old(x))].

    Cho, Lee and Kim (2025), with their CIFAR-10 weights: in the mean BCE, old logits count twice.
    """
    images, labels = batch.joined()
    perturbed = student.attack_labels(images, labels)
    classes = torch.arange(len(batch.log_shares), device=labels.device)
    targets = labels if labels.ndim == 2 else (labels[:, None] == classes).float()
    losses, known = {}, 0
    if teacher is None:
        logits = student(perturbed)
    else:
        both = torch.cat([perturbed, images])
        (logits, clean), (taught, taught_clean) = student(both).chunk(2), teacher(both).chunk(2)
        known = taught.shape[1]
        targets = torch.cat([taught_clean.sigmoid(), targets[:, known:]], dim=1)
        losses["distillation"] = divergence(taught - taught_clean, logits - clean).mean()
    weights = 1.0 + (classes < known)
    losses["label"] = F.binary_cross_entropy_with_logits(logits, targets, weights)
    # Their learning rate is over twice ours.
    return {name: 2 * loss for name, loss in losses.items()}


def dark_replay(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    """[E CE(f(x'), y) + 3 E_M CE(f(x'), y)] / 2 + γ E_M (f(x') - z)², where x was stored with z.

    DER++ (Buzzega et al., 2020), on adversarial images.
    """
    images, labels = batch.joined()
    logits, new = student(student.attack_labels(images, labels)), len(batch.images)
    errors = F.cross_entropy(logits, labels, reduction="none")
    if not (kept := batch.memory_logits).numel():
        return {"label": errors.mean()}
    drift = (logits[new:, : kept.shape[1]] - kept.nan_to_num()).square() * kept.isfinite()
    return {
        "label": (errors[:new].mean() + 3 * errors[new:].mean()) / 2,
        "distillation": drift.sum() / kept.isfinite().sum().clamp(min=1),
    }


def divergence(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """KL(teacher ‖ student) for each image, over the teacher's classes."""
    target = teacher_logits.log_softmax(1)
    actual = student_logits[:, : target.shape[1]].log_softmax(1)
    return (target.exp() * (target - actual)).sum(1)


@dataclass(frozen=True)
class Method:
    """An objective, its default γ, and how it is fed.

    A `drawn` memory gives each batch its `memory_images`. A `pooled` one does too, and is also
    shuffled in among the task's images. `pastes` puts paste among the default augmentations.
    """

    objective: Objective
    memory: Literal["none", "drawn", "pooled"]
    gamma: float = 0.0
    pastes: bool = False
    all_at_once: bool = False
    keeps_logits: bool = False


METHODS = {
    "calibrated": Method(calibrated, "drawn", gamma=1.0, pastes=True),
    "derpll": Method(derpll, "pooled", gamma=0.1),
    "derpll-literal": Method(derpll, "drawn", gamma=0.1),
    "flair": Method(flair, "drawn", gamma=1.0, pastes=True),
    "der++": Method(dark_replay, "drawn", gamma=0.05, pastes=True, keeps_logits=True),
    "finetune": Method(adversarial, "none"),
    "replay": Method(adversarial, "drawn", pastes=True),
    "joint": Method(adversarial, "none", all_at_once=True),
}


def find_method(name: str) -> Method:
    """A user's own objective is fed as `calibrated` is."""
    if isinstance(name, Plugin):
        return replace(METHODS["calibrated"], objective=name.function)
    return choose("method", name, METHODS)


def gamma_of(recipe: Recipe) -> float:
    return find_method(recipe.method).gamma if recipe.gamma is None else recipe.gamma
