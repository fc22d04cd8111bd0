"""`derpll.evaluate`: score a model directory, or a network on images that the caller holds."""

import os
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import nn

from derpll.config.resolve import validate
from derpll.data import ImageSet
from derpll.data.reading import keys_of, read
from derpll.errors import InputError, some
from derpll.evaluation import ATTACK, Score, evaluate_network
from derpll.evaluation.figures import score
from derpll.events import Listener, Notice
from derpll.lifecycle.appraisal import Examiner, class_scores
from derpll.lifecycle.inputs import list_images, refuse_positions
from derpll.reporting import show_progress
from derpll.runtime import Runtime
from derpll.storage import Backbone, History, ModelDirectory, given_backbone


@overload
def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any,
    *,
    eps: float | str = ...,
    tasks: Sequence[Sequence[int | str]] | None = None,
    seed: int = ...,
    precision: str = ...,
) -> Score: ...
@overload
def evaluate(
    model: str | os.PathLike[str], images: Any = None, labels: Any = None, **flags: Any
) -> dict[str, Any]: ...
def evaluate(model: Any, images: Any = None, labels: Any = None, **options: Any) -> Any:
    """Clean and PGD-20 accuracy. The model is not changed.

    For an `nn.Module`, a `Score` on `images`, N x C x H x W, and `labels`, which are positions of
    logits or names in `model.classes`. It takes `eps`, `seed`, `precision`, and `tasks`, which
    makes the score task-aware.

    For a model directory, what `derpll evaluate --json` prints, on its held-out images or on
    `images` in any form that `learn` takes. It takes that command's flags.
    """
    if isinstance(model, str | os.PathLike):
        return _evaluate_directory(model, images, labels, **options)
    if images is None or labels is None:
        raise InputError("Give images and labels with a network, or give the model's directory.")
    return evaluate_network(model, images, labels, **options)


def _evaluate_directory(
    directory: str | os.PathLike[str],
    images: Any,
    labels: Any,
    *,
    eps: float | str | None = None,
    seed: int | str | None = None,
    backbone: Backbone = None,
    device: str = "auto",
    precision: str = "auto",
    skip_unreadable: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    runtime = Runtime.select(device, precision)
    with runtime.isolated(), show_progress(quiet) as listen:
        history = History.open(ModelDirectory(directory))
        model, recipe = history.model(given_backbone(backbone)), history.current.recipe
        eps = validate("eps", recipe["eps"] if eps is None else eps)
        seed = validate("seed", recipe["seed"] if seed is None else seed)
        if images is None:
            split, scored = "held-out", _held_out(history)
        else:
            split, scored = _read(history, images, labels, skip_unreadable, listen)
        runtime = runtime.suited_to(model, model.image_shape)
        examine = Examiner.of(model, runtime, eps, seed, listen)
        verdicts = examine(scored)
        aware = examine.task_aware(scored, model.tasks) if len(model.tasks) > 1 else verdicts
    scores = class_scores(verdicts, scored.labels, len(model.classes))
    return {
        "version": history.in_use,
        "split": split,
        "attack": ATTACK,
        "eps": eps,
        "class_incremental": score(verdicts),
        "task_aware": score(aware),
        "classes": [
            {"class": name, "class_incremental": figures}
            for name, figures in zip(model.classes, scores, strict=True)
        ],
    }


def _held_out(history: History) -> ImageSet:
    held = history.held_out.take(slice(history.current.held_out))
    if not len(held):
        raise InputError(
            f"Version {history.in_use} of {history.directory.path} has no held-out images. Give "
            "images to score it on: derpll evaluate DIR IMAGES."
        )
    return ImageSet(held.images, held.labels, tuple(history.current.classes))


def _read(
    history: History, images: Any, labels: Any, skip_unreadable: bool, listen: Listener
) -> tuple[str, ImageSet]:
    classes = history.current.classes
    splits = list_images(images, labels, classes, listen)
    split = next(name for name in ("test", "val", "train") if name in splits)
    (found,) = read([splits[split]], history.image_shape, classes, skip_unreadable, listen)
    name = splits[split].name
    refuse_positions(name, found.images.classes, classes)
    strangers = [repr(each) for each in found.images.classes if each not in classes]
    if len(strangers) == len(found.images.classes):
        raise InputError(
            f"{name} has the classes {some(strangers)}, and the model knows "
            f"{some(map(repr, classes))}. Give images of those."
        )
    if strangers:
        listen(Notice(f"Leaving out {some(strangers)}, which the model has not learned."))
    if seen := int(torch.isin(found.keys, keys_of(history.memory.images)).sum()):
        listen(
            Notice(f"The model trained on at least {seen:,} of these images, which flatters it.")
        )
    return "given" if split == "train" else split, found.images.only(classes)
