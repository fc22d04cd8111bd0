"""A copy of a model that only answers and passes gradients to its input."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain, pairwise

import torch
from torch import Tensor, nn


class FrozenCopy:
    """`source` in eval mode, without weight gradients. `refresh` catches up with the source.

    Below fp32, batch norm is folded into the convolution before it and the weights are cast once,
    not at every pass. Images go in and logits come out in fp32.
    """

    def __init__(self, source: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> None:
        self._dtype = dtype
        self._copy = deepcopy(source).eval().requires_grad_(False)
        self._copy.to(memory_format=layout)
        self._folds: list[tuple[nn.Conv2d, nn.Conv2d, nn.BatchNorm2d]] = []
        if dtype != torch.float32:
            for path, conv_name, norm_name in _foldable_pairs(source):
                original, copy = source.get_submodule(path), self._copy.get_submodule(path)
                folded = getattr(copy, conv_name)
                folded.bias = nn.Parameter(folded.weight.new_empty(folded.out_channels), False)
                setattr(copy, norm_name, nn.Identity())
                conv, norm = getattr(original, conv_name), getattr(original, norm_name)
                self._folds.append((folded.to(dtype), conv, norm))
        sources = dict(_tensors(source))
        refolded = {tensor for folded, _, _ in self._folds for tensor in folded.parameters()}
        self._mirrored = [
            (tensor, sources[name])
            for name, tensor in _tensors(self._copy)
            if tensor not in refolded
        ]
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for tensor, source in self._mirrored:
            tensor.copy_(source)
        for folded, conv, norm in self._folds:
            _fold(conv, norm, into=folded)

    def __call__(self, images: Tensor) -> Tensor:
        with precision(images.device, self._dtype):
            return self._copy(images).float()


def precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Run convolutions and matrix products in `dtype`, whatever autocast the caller is in."""
    # The cache outlives a nested autocast, and would go on serving weights from before a step.
    enabled = dtype == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d, into: nn.Conv2d) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert into.bias is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    torch.mul(conv.weight, scale.view(-1, 1, 1, 1), out=into.weight)
    torch.addcmul(norm.bias, offset, scale, out=into.bias)


def _foldable_pairs(model: nn.Module) -> Iterator[tuple[str, str, str]]:
    """Each plain `Sequential`'s path, with the names of a convolution and the norm after it."""
    for path, module in model.named_modules():
        if type(module) is nn.Sequential:
            for (conv_name, conv), (norm_name, norm) in pairwise(module.named_children()):
                is_pair = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d
                if is_pair and norm.affine and norm.track_running_stats:
                    yield path, conv_name, norm_name


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())
