"""Convolutions in int8, for attacks in training, which need little more than a gradient's sign."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

_LEVELS = 127
# With fewer input channels or taps, quantising takes longer than the multiplications it saves.
_FEWEST_CHANNELS = 32


class Int8Convolution(nn.Module):
    """`conv` and its input gradient. `refresh` catches up with its weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.refresh()

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and layer.out_channels >= _FEWEST_CHANNELS
            and layer.kernel_size > (1, 1)
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(layer.padding, str)
            and all(a == b for a, b in (layer.kernel_size, layer.stride, layer.padding))
        )

    def refresh(self) -> None:
        conv = self.conv
        self._stride, self._padding = conv.stride[0], int(conv.padding[0])
        self._kernel: _Kernel | None = None
        self._adjoint: Callable[..., Tensor] | None = None
        if conv.in_channels < _FEWEST_CHANNELS:
            # In a stem, rounding errors would land on the pixels with no later layer to blur them.
            weight = _adjoint(conv.weight, self._stride, self._padding)
            self._adjoint = partial(F.conv2d, weight=weight)
        else:
            self._kernel = _Kernel(conv.weight, conv.bias, self._stride)
            # At a stride, too much of the adjoint is zeros.
            if self._stride == 1:
                self._adjoint = _Kernel(_adjoint(conv.weight, 1, self._padding), None, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return _Linearly.apply(inputs, self)

    def output(self, inputs: Tensor) -> Tensor:
        return self._kernel(inputs, self._padding) if self._kernel else self.conv(inputs)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        weight, stride, (height, width) = self.conv.weight, self._stride, shape[2:]
        gradient = gradient.to(weight.dtype)
        if self._adjoint is None:
            return conv2d_input(shape, weight, gradient, stride, self._padding)
        lead = math.ceil(self._padding / stride)
        reach = math.ceil((weight.shape[2] + -self._padding % stride) / stride) - 1
        rows, columns = math.ceil(height / stride), math.ceil(width / stride)
        missing = max(rows - gradient.shape[2], columns - gradient.shape[3])
        padding = max(reach - lead, lead + missing, 0)
        start = lead - reach + padding
        phases = self._adjoint(gradient, padding=padding)
        phases = phases[:, :, start : start + rows, start : start + columns]
        # Each position holds the stride x stride pixels of a block, in channels-last order.
        blocks = phases.permute(0, 2, 3, 1).unflatten(3, (stride, -1)).transpose(2, 3)
        pixels = blocks.reshape(len(gradient), rows * stride, columns * stride, -1)
        return pixels[:, :height, :width].permute(0, 3, 1, 2)


class _Linearly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Int8Convolution) -> Tensor:
        context.layer, context.shape = layer, inputs.shape
        return layer.output(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.input_gradient(gradient, context.shape), None


class _Kernel:
    """Weights with a scale for each output channel. Inputs get one scale for the whole batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        weight = weight.float()
        self._stride = [stride] * 2
        self._bias = None if bias is None else bias.float()
        self._scales = weight.abs().amax((1, 2, 3)).clamp_(min=1e-20).div_(_LEVELS)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._levels = (weight / self._scales.view(-1, 1, 1, 1)).round_().char()
        self._packed: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, inputs: Tensor, padding: int) -> Tensor:
        levels, scale, zero = _quantised(inputs)
        geometry = self._stride, [padding] * 2, [1, 1], 1
        if (key := (zero, *levels.shape)) not in self._packed:
            self._packed[key] = torch.ops.onednn.qconv_prepack(
                self._levels, self._scales, scale, zero, *geometry, levels.shape
            )
        return torch.ops.onednn.qconv2d_pointwise(
            *(levels, scale, zero),
            *(self._packed[key], self._scales, self._zeros, self._bias),
            *geometry,
            *(1.0, 0, torch.bfloat16, "none", [], ""),
        )


def _quantised(values: Tensor) -> tuple[Tensor, float, int]:
    """uint8 levels, the size of a level, and the level of zero."""
    values = values.permute(0, 2, 3, 1).contiguous()
    least, most = map(float, values.aminmax())
    scale = max(-least, most, 1e-20) / _LEVELS
    # Through int8, since PyTorch converts to uint8 six times more slowly.
    if least >= 0:
        levels, zero = torch.add(values.new_tensor(0.5), values, alpha=0.99 / scale).char(), 0
    else:
        levels, zero = values.mul(0.99 / scale).round_().char().bitwise_xor_(-128), 128
    return levels.view(torch.uint8).permute(0, 3, 1, 2), scale / 0.99, zero


def _adjoint(weight: Tensor, stride: int, padding: int) -> Tensor:
    """The kernel at stride 1 whose output channels are the phases of `weight`'s input gradient."""
    front = -padding % stride
    back = -(front + weight.shape[2]) % stride
    taps = F.pad(weight, (front, back) * 2).unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
