"""`derpll.select`: a coreset of images that the caller holds."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from derpll.config import Recipe, Selection
from derpll.config.resolve import resolve, validate
from derpll.errors import InputError, unknown
from derpll.models.adoption import adopt
from derpll.models.inputs import checked_images, checked_labels
from derpll.runtime import Runtime, derive_generator
from derpll.selection.pool import Pool
from derpll.selection.registry import choose_from

_OPTIONS = (
    "seed",
    "eps",
    "norm",
    "attack_steps",
    "augment",
    *(setting.name for setting in fields(Selection)),
)


def select(
    model: nn.Module,
    images: Any,
    labels: Any,
    *,
    per_class: int = 100,
    selector: str | Callable[[Pool, int], Tensor] = Recipe.selector,
    **options: Any,
) -> Tensor:
    """The indices of a coreset: class after class, best first within each.

    Args:
        model: A trained classifier whose logits come from a linear layer. It is not changed.
        images: A tensor or an array, N x C x H x W, of floats in [0, 1] or of uint8.
        labels: For each image, the position of its logit, or as text its name in `model.classes`.
        per_class: How many to keep of each class. A smaller class is kept whole.
        selector: A selector's name, or your own.
        **options: `seed`, `eps`, `norm`, `attack_steps`, `augment`, and the selectors' settings,
            such as `unroll_steps`.
    """
    if strangers := [name for name in options if name not in _OPTIONS]:
        raise unknown("option", strangers[0], ["per_class", *_OPTIONS])
    try:
        quota = validate("memory", per_class)
    except InputError:
        raise InputError(f"per_class cannot be {per_class!r}: give a count of 1 or more.") from None
    recipe = resolve({"preset": "quick", "selector": selector, "memory": quota, **options})
    runtime = Runtime(next(model.parameters(), torch.empty(0)).device)
    with runtime.isolated():
        images = checked_images(images, model).cpu()
        adopted = adopt(model, runtime.pixels(images[:2]).cpu())
        labels = checked_labels(labels, images, model, len(adopted.classes))
        runtime.place(adopted)
        generator = derive_generator(recipe.seed, "selection")
        return choose_from(Pool(images, labels, adopted, runtime, generator, recipe))
