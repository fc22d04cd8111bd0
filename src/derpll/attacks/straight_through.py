"""Gradients through rounding, as if it were not there (BPDA; Athalye, Carlini and Wagner, 2018)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign")


def through_steps(network: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`network` with the same outputs, and a slope of 1 for every step function within it."""

    def smoothed(images: Tensor) -> Tensor:
        with _StraightThrough():
            return network(images)

    return smoothed


class _StraightThrough(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) in _STEP_FUNCTIONS and args and args[0].requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result
