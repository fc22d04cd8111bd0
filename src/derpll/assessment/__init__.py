"""`derpll.evaluate`: score a model directory, or a network on images that the caller holds."""

import os
from typing import Any, overload

from torch import nn

from derpll.assessment.directories import evaluate_directory
from derpll.assessment.networks import Score, evaluate_network
from derpll.errors import InputError

__all__ = ["Score", "evaluate"]


@overload
def evaluate(
    model: nn.Module, images: Any, labels: Any, *, eps: list[Any] | tuple[Any, ...], **options: Any
) -> list[Score]: ...
@overload
def evaluate(model: nn.Module, images: Any, labels: Any, **options: Any) -> Score: ...
@overload
def evaluate(
    model: str | os.PathLike[str], images: Any = None, labels: Any = None, **options: Any
) -> dict[str, Any]: ...
def evaluate(model: Any, images: Any = None, labels: Any = None, **options: Any) -> Any:
    """Clean and robust accuracy. The model is not changed.

    For an `nn.Module`, a `Score` on `images`, N x C x H x W, and `labels`, which are positions of
    logits or names in `model.classes`; for a list as `eps`, a list of them. `tasks`, the classes of
    each task, makes the score task-aware.

    For a model directory, what `derpll evaluate --json` prints, on its held-out images or on
    `images` in any form that `learn` takes.

    Both take that command's flags: `attack`, `eps`, `norm`, `subset`, `audit`, `seed`, `out`,
    `save_adversarial`, `precision` and `quiet`.
    """
    if isinstance(model, str | os.PathLike):
        return evaluate_directory(model, images, labels, **options)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model is a {type(model).__name__}. Give an nn.Module or a directory."
        )
    if images is None or labels is None:
        raise InputError("Give images and labels with a network, or give the model's directory.")
    return evaluate_network(model, images, labels, **options)
