"""The optimizer, its schedule, and its state as named tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from derpll.config import Recipe

_MOMENTUM = 0.9
_WARM_UP = 0.25
# SGD keeps one tensor for each parameter, which goes by the parameter's name alone.
_SGD_STATE = "momentum_buffer"


def create_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    weights, decay = [*model.parameters()], recipe.weight_decay
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(weights, recipe.lr, weight_decay=decay, fused=True)
    # Only a fused step can be skipped, after an overflow in fp16, without a read from the GPU.
    kernel: dict[str, Any] = {"fused" if weights[0].is_cuda else "foreach": True}
    sgd = torch.optim.SGD(
        weights, recipe.lr, _MOMENTUM, weight_decay=decay, nesterov=True, **kernel
    )
    # A first step that is skipped would leave these unset.
    for weight in (each for each in weights if each.is_cuda):
        sgd.state[weight][_SGD_STATE] = torch.zeros_like(weight)
    return sgd


def one_cycle(progress: float) -> float:
    """The share of the peak learning rate: straight up from 0, then straight down to 0."""
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def momenta_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    return {
        name if kind == _SGD_STATE else f"{name}:{kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in optimizer.state.get(parameter, {}).items()
    }


def restore_momenta(model: nn.Module, optimizer: Optimizer, momenta: dict[str, Tensor]) -> None:
    for key, tensor in momenta.items():
        name, _, kind = key.partition(":")
        parameter = model.get_parameter(name)
        home = tensor.to(parameter.device) if kind == "step" else parameter
        optimizer.state[parameter][kind or _SGD_STATE] = torch.empty_like(home).copy_(tensor)
