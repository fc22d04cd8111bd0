"""Check the images and labels that a caller passes with a model."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from derpll.errors import InputError, choose
from derpll.models.classifier import Classifier

_LABELS_CHECKED = 128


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
    given = given.tolist() if hasattr(given, "tolist") else list(given)
    labels = positions_of("labels", given, model, logit_count)
    if len(labels) != len(images):
        raise InputError(f"There are {len(images)} images and {len(labels)} labels.")
    if isinstance(model, Classifier) and not isinstance(given[0], str):
        _refuse_data_set_labels(labels, images, model)
    return labels


@torch.no_grad()
def _refuse_data_set_labels(labels: Tensor, images: Tensor, model: Classifier) -> None:
    """Numbers that index the data set's classes pass for positions, and give a wrong result.

    They are told apart by which reading the model's answers bear out. A data set numbers its
    classes in sorted order, unless the classes are numbers themselves.
    """
    names = [name for name in model.classes if isinstance(name, str)]
    own = [sorted(names).index(name) if isinstance(name, str) else name for name in model.classes]
    if own == list(range(len(own))):
        return
    rows = torch.arange(0, len(labels), -(-len(labels) // _LABELS_CHECKED))
    pixels = images[rows] / (255 if images.dtype == torch.uint8 else 1)
    answers = deepcopy(model).cpu().float().eval()(pixels.cpu().float()).argmax(1)
    as_positions = int((answers == labels[rows]).sum())
    as_own = int((torch.tensor(own)[answers] == labels[rows]).sum())
    if as_own - as_positions > 3 * math.sqrt(as_own + as_positions):
        raise InputError(
            "labels looks like the data set's own numbering, but integers here are positions in "
            f"`model.classes`, which starts {model.classes[:3]}. Give the class names as text: "
            "`[str(names[label]) for label in labels]`."
        )
