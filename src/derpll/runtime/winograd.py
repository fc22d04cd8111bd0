"""3 x 3 convolutions in a quarter of the multiplications: F(4, 3) of Lavin and Gray (2016).

Each 4 x 4 tile of the output is part of a product of polynomials. It is found by evaluating the
factors at six points along each axis, multiplying there, and interpolating. All three steps are
matrix products, so autograd's gradients are as cheap as the convolution.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TILE = 4
# With infinity, which stands for a polynomial's leading coefficient.
_POINTS = (0, 1, -1, 2, -0.5)
_SPAN = len(_POINTS) + 1
# The stride, padding, dilation and groups that it computes, as nn.Conv2d passes them.
_PLAIN = [((1, 1), padding, (1, 1), 1) for padding in ((1, 1), "same")]
# Past these, moving to the points and back takes longer than the multiplications it saves.
_FEWEST_CHANNELS = 64
_FEWEST_CHANNELS_PER_SIDE = 8
_FEWEST_TILES = 32
_FEWEST_VALUES = 2**17
_LEAST_FILL = 0.75
_FEWEST_PIXELS = 2**14


class Winograd(TorchFunctionMode):
    """Within it, the convolutions that gain are computed by `convolve`."""

    @staticmethod
    def suits(images: Tensor) -> bool:
        """It looks at every call to PyTorch, which a pass over few pixels would feel."""
        return images[:, :1].numel() >= _FEWEST_PIXELS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and args[3:] in _PLAIN and _gains(*args[:2]):
            return convolve(*args[:3])
        return func(*args, **(kwargs or {}))


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`conv2d` with a padding of 1, to within rounding, and in channels-last."""
    count, channels, height, width = inputs.shape
    rows, columns = _axis(height, inputs.dtype), _axis(width, inputs.dtype)
    # Flat on the way, so that the gradient comes back in channels-last, which batch norm needs.
    planes = inputs.permute(0, 2, 3, 1).flatten().view(count, height, width, channels)
    values = _separably(rows.to_points, planes.permute(1, 2, 0, 3), columns.to_points)
    kernels = _kernel_to_points(weight.dtype) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    kernels = kernels.view(_SPAN, 1, _SPAN, channels, -1).expand(-1, _tiles(height), -1, -1, -1)
    products = values.view(-1, _tiles(width) * count, channels) @ kernels.flatten(0, 2)
    products = products.view(*values.shape[:2], count, -1)
    outputs = _separably(rows.from_points, products, columns.from_points).permute(2, 3, 0, 1)
    outputs = outputs.clone(memory_format=torch.channels_last)
    return outputs if bias is None else outputs.add_(bias[:, None, None])


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    if inputs.ndim != 4 or weight.shape[1:] != (inputs.shape[1], 3, 3):
        return False
    count, _, height, width = inputs.shape
    tiles, channels = _tiles(height) * _tiles(width), min(weight.shape[:2])
    fill = height * width / (tiles * _TILE**2)
    return (
        fill >= _LEAST_FILL
        and fill * channels >= _FEWEST_CHANNELS
        and channels >= _FEWEST_CHANNELS_PER_SIDE * max(height, width)
        and count * tiles >= _FEWEST_TILES
        and inputs.numel() >= _FEWEST_VALUES
    )


def _tiles(length: int) -> int:
    return math.ceil(length / _TILE)


def _separably(down: Tensor, planes: Tensor, across: Tensor) -> Tensor:
    """One matrix applied to the first dimension of `planes`, and one to the second."""
    height, width, *rest = planes.shape
    halfway = (down @ planes.reshape(height, -1)).view(len(down), width, -1)
    return torch.bmm(across.expand(len(down), -1, -1), halfway).unflatten(2, rest)


class _Axis(NamedTuple):
    """For a whole side of an image, whose padding is in them. Points go before tiles."""

    to_points: Tensor
    from_points: Tensor


@cache
@torch.inference_mode(False)
def _axis(length: int, dtype: torch.dtype) -> _Axis:
    tiles, interpolation = _tiles(length), _evaluation(_SPAN).inverse()
    windows = torch.eye(tiles * _TILE + 2, dtype=torch.double).unfold(1, _SPAN, _TILE)
    to_points = (windows[1 : length + 1] @ interpolation).permute(2, 1, 0).flatten(0, 1)
    places = torch.eye(tiles * _TILE, dtype=torch.double).unfold(1, _TILE, _TILE)
    from_points = (places[:length] @ _evaluation(_TILE).T).transpose(1, 2).flatten(1)
    return _Axis(to_points.to(dtype).contiguous(), from_points.to(dtype).contiguous())


@cache
@torch.inference_mode(False)
def _kernel_to_points(dtype: torch.dtype) -> Tensor:
    return torch.kron(_evaluation(3), _evaluation(3)).to(dtype)


def _evaluation(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points."""
    finite = torch.vander(torch.tensor(_POINTS, dtype=torch.double), terms, increasing=True)
    return torch.cat([finite, torch.eye(terms, dtype=torch.double)[-1:]])
