"""Find the batch norms that can be folded into the convolution before them, and fold them."""

from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from derpll.runtime.modes import eval_mode

Pair = tuple[str, str]
"""The paths of a convolution and of the batch norm that takes its output."""


def foldable_pairs(model: nn.Module, images: Tensor) -> list[Pair]:
    """Those whose layers a pass calls once each, with nothing else using the output between."""
    calls: list[tuple[str, nn.Module, Node | None, Node | None]] = []

    def note(path: str, layer: nn.Module, taken: tuple[Tensor, ...], made: Tensor) -> None:
        calls.append((path, layer, taken[0].grad_fn if taken else None, made.grad_fn))

    with ExitStack() as hooks, torch.enable_grad(), eval_mode(model):
        for path, layer in model.named_modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(lambda *c, at=path: note(at, *c)))
        output: Any = model(images.clone().requires_grad_().clone())
    users = _users(getattr(output, "logits", output).grad_fn)
    uses = Counter(path for path, *_ in calls)
    return [
        (conv_path, norm_path)
        for (conv_path, conv, _, made), (norm_path, norm, taken, _) in pairwise(calls)
        if _can_fold(conv, norm) and uses[conv_path] == uses[norm_path] == 1
        if made is taken and users[made] == 1
    ]


def fold(conv: nn.Conv2d, norm: nn.BatchNorm2d, into: nn.Conv2d) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert into.bias is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    torch.mul(conv.weight, scale.view(-1, 1, 1, 1), out=into.weight)
    torch.addcmul(norm.bias, offset, scale, out=into.bias)


def _users(last: Node | None) -> Counter[Node | None]:
    """For each operation of a pass, how many others take its result."""
    users: Counter[Node | None] = Counter()
    waiting = [last] if last else []
    while waiting:
        for earlier, _ in waiting.pop().next_functions:
            if earlier is not None:
                users[earlier] += 1
                waiting += [earlier] * (users[earlier] == 1)
    return users


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
        return norm.affine and norm.track_running_stats
    return False
