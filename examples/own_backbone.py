"""Three stages of one convolution and a pooling layer each.

derpll run --backbone examples.own_backbone:pooling_net
"""

from itertools import pairwise

from torch import nn


def pooling_net(channels: int) -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(width), nn.GELU(), nn.AvgPool2d(2))

    return nn.Sequential(*(stage(*widths) for widths in pairwise((channels, 16, 32, 64))))
