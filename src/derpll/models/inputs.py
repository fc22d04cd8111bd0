"""Check the images and labels that a caller passes with a model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from derpll.errors import InputError, choose
from derpll.models.classifier import Classifier


def checked_images(given: Any, model: nn.Module) -> Tensor:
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


def positions_of(setting: str, given: Any, model: nn.Module, logit_count: int) -> Tensor:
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


def checked_labels(given: Any, images: Tensor, model: nn.Module, logit_count: int) -> Tensor:
    labels = positions_of("labels", given, model, logit_count)
    if len(labels) != len(images):
        raise InputError(f"There are {len(images)} images and {len(labels)} labels.")
    return labels
