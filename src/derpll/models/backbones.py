"""Backbones: sequences of stages from normalised images to a feature map."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn


def small(channels: int, widths: Sequence[int] = (32, 64, 128)) -> nn.Sequential:
    """Six convolutions in three stages, each of which halves the resolution. Made for CPUs."""
    return nn.Sequential(
        *(
            nn.Sequential(
                _conv_norm(inputs, width, stride=2), nn.SiLU(), _conv_norm(width, width), nn.SiLU()
            )
            for inputs, width in pairwise((channels, *widths))
        )
    )


def wide(channels: int) -> nn.Sequential:
    return small(channels, (64, 128, 256))


def resnet18(channels: int) -> nn.Sequential:
    """ResNet-18 (He et al., 2016) in its CIFAR form: a 3x3 stem and no max pooling."""
    stem = nn.Sequential(_conv_norm(channels, 64), nn.ReLU(inplace=True))
    stages = (
        nn.Sequential(ResidualBlock(inputs, width), ResidualBlock(width, width))
        for inputs, width in pairwise((64, 64, 128, 256, 512))
    )
    return nn.Sequential(stem, *stages)


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut. A block that widens also halves the resolution."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        widens = width != inputs
        self.body = nn.Sequential(
            _conv_norm(inputs, width, stride=2 if widens else 1),
            nn.ReLU(inplace=True),
            _conv_norm(width, width),
        )
        self.shortcut = _conv_norm(inputs, width, stride=2, size=1) if widens else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features).add_(self.shortcut(features)).relu_()


def _conv_norm(inputs: int, width: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(inputs, width, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


BACKBONES: dict[str, Callable[[int], nn.Sequential]] = {
    "small": small,
    "wide": wide,
    "resnet18": resnet18,
}
