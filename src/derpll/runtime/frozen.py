"""A copy of a model that only answers and passes gradients to its input."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

Pair = tuple[str, str]
"""The paths of a convolution and of the batch norm that takes its output."""


class FrozenCopy:
    """`source` in eval mode, without weight gradients. `refresh` catches up with the source.

    Below fp32, batch norm is folded into the convolution before it and the weights are cast once,
    not at every pass. Images go in and logits come out in fp32.
    """

    def __init__(
        self,
        source: nn.Module,
        dtype: torch.dtype,
        layout: torch.memory_format,
        pairs: Sequence[Pair] | None = None,
    ) -> None:
        """`pairs` are those to fold. Default: the ones that a `Sequential` makes certain."""
        self._dtype = dtype
        self._copy = deepcopy(source).eval().requires_grad_(False)
        self._copy.to(memory_format=layout)
        self._folds: list[tuple[nn.Conv2d, nn.Conv2d, nn.BatchNorm2d]] = []
        if dtype != torch.float32:
            copies = dict(self._copy.named_modules())
            for pair in _sequential_pairs(source) if pairs is None else pairs:
                folded = copies[pair[0]]
                folded.bias = nn.Parameter(folded.weight.new_empty(folded.out_channels), False)
                self._copy.set_submodule(pair[1], nn.Identity())
                conv, norm = map(source.get_submodule, pair)
                self._folds.append((folded.to(dtype), conv, norm))  # type: ignore[arg-type]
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
            return logits_of(self._copy(images))


def logits_of(output: Any) -> Tensor:
    """In fp32. Hugging Face's classifiers return them as an attribute."""
    return getattr(output, "logits", output).float()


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


def observed_pairs(model: nn.Module, images: Tensor) -> list[Pair]:
    """The pairs that a pass shows. The output may be used elsewhere too, so check the copy."""
    calls: list[tuple[str, nn.Module, Any, Any]] = []
    with ExitStack() as hooks, torch.no_grad():
        for path, layer in model.named_modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hook = layer.register_forward_hook(lambda *call, at=path: calls.append((at, *call)))
                hooks.enter_context(hook)
        model(images)
    uses = Counter(path for path, *_ in calls)
    return [
        (conv_path, norm_path)
        for (conv_path, conv, _, made), (norm_path, norm, taken, _) in pairwise(calls)
        if _can_fold(conv, norm) and uses[conv_path] == uses[norm_path] == 1
        if any(each is made for each in taken)
    ]


def _sequential_pairs(model: nn.Module) -> Iterator[Pair]:
    for path, module in model.named_modules():
        if type(module) is nn.Sequential:
            prefix = f"{path}." if path else ""
            for (conv_name, conv), (norm_name, norm) in pairwise(module.named_children()):
                if _can_fold(conv, norm):
                    yield prefix + conv_name, prefix + norm_name


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
        return norm.affine and norm.track_running_stats
    return False


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())
