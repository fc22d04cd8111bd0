"""Look for masked gradients: the signs of Athalye, Carlini and Wagner (2018), image by image."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.evaluation import Judge, Subject, stratified
from derpll.evaluation.cascade import PAPER_STEPS, black_box, flat_rows, is_flat, pgd, targeted
from derpll.evaluation.siege import Siege
from derpll.evaluation.subject import Network
from derpll.events import Progressed
from derpll.learner import Learner
from derpll.runtime import derive_generator, images_per_pass

_GLANCED_IMAGES, _AUDITED_IMAGES = 16, 256
# A sound model shows each sign on a stray image or two.
_FEWEST_IMAGES, _LEAST_SHARE = 3, 0.02
_ROUNDING = 1e-4

_SURROGATE_IMAGES = 2048
_SURROGATE = Recipe(
    method="finetune",
    eps=0.0,
    epochs=None,
    steps=100,
    batch_size=32,
    optimizer="adamw",
    lr=3e-3,
    augment=(),
    guard=0,
)


def cautions(subject: Subject, images: ImageSet) -> list[str]:
    """The two signs that are cheap enough to look for in every evaluation."""
    rows = stratified(_GLANCED_IMAGES, 0, images.labels)
    pixels, labels = subject.runtime.pixels(images.images[rows]), images.labels[rows]
    siege = Siege(subject, pixels, labels.to(pixels.device), torch.Generator())
    signs = {
        "The model's outputs are random": bool(_is_random(siege).any()),
        "The model has no gradient at some images": len(flat_rows(siege)) > 0,
    }
    remedy = "so the figures may be too high. The audit looks further."
    return [f"{text}, {remedy}" for text, shown in signs.items() if shown]


def audit(judge: Judge, images: ImageSet, threat: Threat, others: ImageSet) -> dict[str, Any]:
    """For each check, on how many `images` it showed its sign, of those on which it could.

    The network that attacks are transferred from learns from `others`.
    """
    subject, runtime = judge.subject, judge.subject.runtime
    audited = stratified(_AUDITED_IMAGES, judge.seed, images.labels)
    surrogate = _surrogate(judge, others)
    shown: Counter[str] = Counter()
    tried: Counter[str] = Counter()
    batches = audited.split(images_per_pass(images.images.shape, runtime.device))
    for index, rows in enumerate(batches):
        noise = derive_generator(judge.seed, "audit", index, device=runtime.device)
        labels = images.labels[rows].to(runtime.device)
        clean = Siege(subject, runtime.pixels(images.images[rows]), labels, noise)
        for check, signs in _signs(clean, threat, surrogate):
            shown[check] += int(signs.sum())
            tried[check] += len(signs)
        judge.listen(Progressed("auditing", index + 1, len(batches)))
    least = min(max(_FEWEST_IMAGES, _LEAST_SHARE * len(audited)), len(audited))
    return {
        "images": len(audited),
        "findings": [check for check in tried if shown[check] >= least],
        "checks": {check: {"images": shown[check], "of": tried[check]} for check in tried},
    }


def _signs(clean: Siege, threat: Threat, surrogate: Network) -> Iterator[tuple[str, Tensor]]:
    yield "random_outputs", _is_random(clean)

    right = clean.standing_rows()
    yield "zero_gradients", is_flat(clean, right, partial(F.cross_entropy, reduction="none"))

    huge = clean.fork()
    pgd(huge, Threat(1.0))
    yield "accuracy_at_huge_eps", huge.standing[right]

    white_box = clean.fork()
    pgd(white_box, threat)
    yield "one_step_beats_many", _falls(white_box, PGD(threat, 1, threat.eps), clean.subject.search)

    targeted(white_box, threat)
    attack = PGD.with_steps(threat, PAPER_STEPS)
    yield "transfer_beats_white_box", _falls(white_box, attack, surrogate)

    rows = white_box.standing_rows()
    black_box(white_box, threat, rows)
    yield "black_box_beats_white_box", ~white_box.standing[rows]


@torch.no_grad()
def _is_random(siege: Siege) -> Tensor:
    first, second = (siege.subject.decide(siege.images) for _ in range(2))
    return (first - second).norm(dim=1) > _ROUNDING * first.norm(dim=1)


def _falls(siege: Siege, attack: PGD, network: Network) -> Tensor:
    """Which standing images fall to `attack` on `network`, from the clean image."""
    rows = siege.standing_rows()
    if not len(rows):
        return rows.bool()
    images, loss = siege.images[rows], cross_entropy(network, siege.labels[rows])
    return siege.fork().offer(rows, attack(loss, images, siege.generator, start=images))


def _surrogate(judge: Judge, images: ImageSet) -> Network:
    """A small, smooth network that has learned the same classes, and never seen the model."""
    taught = images.take(stratified(_SURROGATE_IMAGES, judge.seed, images.labels))
    recipe, runtime = replace(_SURROGATE, seed=judge.seed), judge.subject.runtime
    learner = Learner.create(taught.image_shape, recipe, runtime)
    learner.learn(replace(taught, classes=tuple(range(max(len(taught.classes), 2)))))
    return runtime.freeze(learner.model)
