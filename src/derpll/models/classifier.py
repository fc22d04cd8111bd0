"""A backbone under a head that grows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from derpll.errors import InputError


class Classifier(nn.Module):
    """From N x C x H x W images in [0, 1] to one logit for each class learned so far.

    `classes` names the logits in the order learned, and `tasks` groups their positions by the
    task that brought them. The backbone gives a feature map or a feature vector. If it is a
    `Sequential`, its children are its stages; otherwise it is a single stage.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, image_shape: Sequence[int]) -> None:
        super().__init__()
        self.image_shape = tuple(image_shape)
        self.classes: list[str | int] = []
        self.tasks: list[list[int]] = []
        self.register_buffer("mean", torch.full((image_shape[0], 1, 1), 0.5))
        self.register_buffer("std", torch.full((image_shape[0], 1, 1), 0.25))
        self.backbone = backbone if type(backbone) is nn.Sequential else nn.Sequential(backbone)
        with torch.no_grad():
            width = self.backbone.eval()(torch.zeros(1, *image_shape)).shape[1]
        self.head_weight = nn.Parameter(torch.zeros(0, width))
        self.head_bias = nn.Parameter(torch.zeros(0))
        self.eval()

    def add_task(self, classes: Sequence[str | int]) -> None:
        """Give each of `classes` a logit, which starts at zero. The old logits do not change."""
        known = len(self.classes)
        self.tasks.append(list(range(known, known + len(classes))))
        self.classes.extend(classes)
        self.head_weight = nn.Parameter(F.pad(self.head_weight.detach(), (0, 0, 0, len(classes))))
        self.head_bias = nn.Parameter(F.pad(self.head_bias.detach(), (0, len(classes))))

    def named_tasks(self) -> list[list[str | int]]:
        return [[self.classes[position] for position in task] for task in self.tasks]

    def drop_classes(self) -> None:
        self.classes, self.tasks = [], []
        self.head_weight = nn.Parameter(self.head_weight.detach()[:0].clone())
        self.head_bias = nn.Parameter(self.head_bias.detach()[:0].clone())

    def normalise_by(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """One value for each channel, or one for all."""
        self.mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        self.std.copy_(torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return F.linear(self.trunk(images), self.head_weight, self.head_bias)

    def trunk(self, images: Tensor, without_stages: int = 0) -> Tensor:
        """What `Tail(self, without_stages)` takes. With every stage, the pooled features."""
        if not images.is_floating_point() or images.shape[-3:-2] != self.image_shape[:1]:
            raise InputError(
                f"The model takes floats in [0, 1], N x {self.image_shape[0]} x H x W, and got "
                f"{images.dtype}, {tuple(images.shape)}. Divide uint8 by 255; put channels first."
            )
        # As whole images, since broadcasting over a few innermost channels is five times slower.
        mean, std = (torch.zeros_like(images[:1]) + part for part in (self.mean, self.std))
        normalised = (images - mean) / std
        if without_stages:
            return self.backbone[:-without_stages](normalised)
        return _pooled(self.backbone(normalised))

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the pooled features, and the last stage's input averaged to 2x2."""
        layout = self.trunk(images, without_stages=1)
        features = _pooled(self.backbone[-1](layout))
        if len(self.backbone) == 1 or layout.ndim != 4:
            layout = features
        else:
            # MPS pools adaptively only to sizes that divide the input's.
            layout = F.adaptive_avg_pool2d(layout.cpu(), 2).flatten(1).to(layout.device)
        return F.linear(features, self.head_weight, self.head_bias), features, layout


class Tail(nn.Module):
    """The head of `model` and the last `stages` before it, on the model's own weights."""

    def __init__(self, model: Classifier, stages: int) -> None:
        super().__init__()
        self.stages = model.backbone[-stages:] if stages else nn.Identity()
        self.head_weight, self.head_bias = model.head_weight, model.head_bias

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(_pooled(self.stages(inputs)), self.head_weight, self.head_bias)


def _pooled(features: Tensor) -> Tensor:
    if features.ndim == 2:
        return features
    # Not `mean`, whose gradient leaves channels-last and slows the layers before it.
    return features.sum(tuple(range(2, features.ndim))) / math.prod(features.shape[2:])
