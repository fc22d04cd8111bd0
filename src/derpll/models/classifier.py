"""A backbone under a head that grows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Classifier(nn.Module):
    """From N x C x H x W images in [0, 1] to one logit for each class learned so far.

    `classes` names the logits in the order learned, and `tasks` groups their positions by the
    task that brought them.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Sequential, image_shape: Sequence[int]) -> None:
        super().__init__()
        self.image_shape = tuple(image_shape)
        self.classes: list[str | int] = []
        self.tasks: list[list[int]] = []
        self.register_buffer("mean", torch.full((image_shape[0], 1, 1), 0.5))
        self.register_buffer("std", torch.full((image_shape[0], 1, 1), 0.25))
        self.backbone = backbone.eval()
        with torch.no_grad():
            width = backbone(torch.zeros(1, *image_shape)).shape[1]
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

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(self._normalise(images)).mean((2, 3))
        return F.linear(features, self.head_weight, self.head_bias)

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the pooled features, and the last stage's input averaged to 2x2."""
        middle = self.backbone[:-1](self._normalise(images))
        features = self.backbone[-1](middle).mean((2, 3))
        # MPS pools adaptively only to sizes that divide the input's.
        layout = F.adaptive_avg_pool2d(middle.cpu(), 2).flatten(1).to(middle.device)
        return F.linear(features, self.head_weight, self.head_bias), features, layout

    def _normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
