"""A copy of a model that only answers and passes gradients to its input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from derpll.runtime.folding import Pair, fold
from derpll.runtime.quantised import Int8Convolution
from derpll.runtime.winograd import Winograd


class FrozenCopy:
    """`source` in eval mode, without weight gradients. `refresh` catches up with the source.

    The batch norm of each of `pairs` is folded into its convolution, whose weights are cast once,
    not at every pass. Images go in and logits come out in fp32.
    """

    def __init__(
        self,
        source: nn.Module,
        dtype: torch.dtype,
        layout: torch.memory_format,
        pairs: Sequence[Pair] = (),
        *,
        in_int8: bool = False,
    ) -> None:
        self._dtype, self._layout = dtype, layout
        self._has_narrow_range = in_int8 or dtype == torch.float16
        self.module = deepcopy(source).eval().requires_grad_(False)
        self.module.to(memory_format=layout)
        self._folds: list[tuple[nn.Conv2d, nn.Conv2d, nn.BatchNorm2d]] = []
        copies = dict(self.module.named_modules())
        for pair in pairs:
            folded = copies[pair[0]]
            folded.bias = nn.Parameter(folded.weight.new_empty(folded.out_channels), False)
            self.module.set_submodule(pair[1], nn.Identity())
            conv, norm = map(source.get_submodule, pair)
            self._folds.append((folded.to(dtype), conv, norm))  # type: ignore[arg-type]
        sources = dict(_tensors(source))
        refolded = {tensor for folded, _, _ in self._folds for tensor in folded.parameters()}
        self._mirrored = [
            (tensor, sources[name])
            for name, tensor in _tensors(self.module)
            if tensor not in refolded
        ]
        self._quantised: list[Int8Convolution] = []
        for path, _ in pairs if in_int8 else ():
            if Int8Convolution.suits(copies[path]):
                self._quantised.append(Int8Convolution(copies[path]))
                self.module.set_submodule(path, self._quantised[-1])
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for tensor, source in self._mirrored:
            tensor.copy_(source)
        for folded, conv, norm in self._folds:
            fold(conv, norm, into=folded)
        for layer in self._quantised:
            layer.refresh()

    def __call__(self, images: Tensor) -> Tensor:
        rescales = self._has_narrow_range and images.requires_grad and torch.is_grad_enabled()
        images = images.view_as(images) if rescales else images
        with arithmetic(images, self._dtype, self._layout):
            logits = logits_of(self.module(images))
        if rescales:
            _pass_back_at_unit_scale(logits, images)
        return logits


def logits_of(output: Any) -> Tensor:
    """In fp32. Hugging Face's classifiers return them as an attribute."""
    return getattr(output, "logits", output).float()


@contextmanager
def arithmetic(images: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Iterator[None]:
    """For a pass through a network. A tuned path that has no 16 bits multiplies less instead."""
    is_tuned32 = images.is_cpu and (dtype, layout) == (torch.float32, torch.channels_last)
    convolutions = Winograd() if is_tuned32 and Winograd.suits(images) else nullcontext()
    with precision(images.device, dtype), convolutions:
        yield


def precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Run convolutions and matrix products in `dtype`, whatever autocast the caller is in."""
    enabled = dtype != torch.float32
    # The cache outlives a nested autocast, and would go on serving weights from before a step.
    return torch.autocast(
        device.type, dtype if enabled else torch.bfloat16, enabled, cache_enabled=False
    )


def _pass_back_at_unit_scale(logits: Tensor, images: Tensor) -> None:
    """The gradient of an image that the model is sure of would otherwise be rounded to nothing."""
    scales = torch.ones_like(logits[:, :1], requires_grad=False)

    def shrink(gradient: Tensor) -> Tensor:
        return gradient / scales.copy_(gradient.abs().amax(1, keepdim=True)).clamp_(min=1e-30)

    logits.register_hook(shrink)
    images.register_hook(lambda gradient: gradient * scales[:, :, None, None])


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())
