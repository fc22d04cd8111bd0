"""Rows of small images with captions, as PNG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from derpll.reporting.wording import Figures, threat_text

_MOST_CLASSES = 100
_MOST_OF_A_CLASS = 20
_LONGEST_SIDE = 96


class Twin(NamedTuple):
    clean: Tensor
    attacked: Tensor
    truth: str
    clean_answer: str
    attacked_answer: str


class Strip(NamedTuple):
    """`length` images side by side. `is_fooled` marks a wrong answer."""

    caption: str
    png: bytes
    length: int
    is_fooled: bool = False


@dataclass(frozen=True)
class Gallery:
    kind: str
    title: str
    note: str
    strips: list[Strip]


def memory_gallery(
    images: Tensor, labels: Tensor, classes: Sequence[object], whose: str
) -> Gallery:
    strips = [
        _strip(str(name), images[labels == label][:_MOST_OF_A_CLASS] / 255)
        for label, name in enumerate(classes[:_MOST_CLASSES])
    ]
    note = (
        f"{sum(strip.length for strip in strips):,} of the {len(labels):,} remembered images, "
        "best first within each class."
    )
    return Gallery("memory", f"Remembered images{whose}", note, strips)


def twins_gallery(twins: Sequence[Twin], threat: Figures, whose: str) -> Gallery:
    strips = [
        _strip(
            f"{twin.truth}: {twin.clean_answer} → {twin.attacked_answer}",
            torch.stack([twin.clean, twin.attacked]),
        )._replace(is_fooled=twin.attacked_answer != twin.truth)
        for twin in twins
    ]
    note = (
        f"Remembered images, clean on the left and after PGD-20 at {threat_text(threat)} on the "
        "right. Captions read true class: clean answer → attacked answer, class-incremental, and "
        "are red where the last is wrong. The model has trained on these images, so they are "
        "harder to attack than test images."
        if twins
        else "The model has a custom backbone. Give it as --backbone to see these."
    )
    return Gallery("twins", f"Adversarial twins{whose}", note, strips)


def _strip(caption: str, images: Tensor) -> Strip:
    if (side := max(images.shape[2:])) > _LONGEST_SIDE:
        size = [max(1, length * _LONGEST_SIDE // side) for length in images.shape[2:]]
        images = F.interpolate(images, size, mode="area")
    colours = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    pixels = torch.cat(colours.unbind(), dim=2).mul(255).round().byte().permute(1, 2, 0)
    png = io.BytesIO()
    Image.fromarray(pixels.contiguous().numpy()).save(png, "png")
    return Strip(caption, png.getvalue(), len(images))
