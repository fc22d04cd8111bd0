"""Someone else's classifier, as a `Classifier`."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from derpll.config.plugins import Plugin
from derpll.errors import InputError
from derpll.models.classifier import Classifier


@torch.no_grad()
def adopt(model: nn.Module, images: Tensor) -> Classifier:
    """A copy on the CPU, in eval mode, whose head is the last linear layer that `images` pass."""
    copy = copy_of(model).cpu().float().eval().requires_grad_(False)
    if isinstance(copy, Classifier):
        return copy
    called: list[str] = []
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, layer in copy.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    answers = copy(images)
    for hook in hooks:
        hook.remove()
    if called and called[-1] and isinstance(answers, Tensor):
        head = copy.get_submodule(called[-1])
        parent, _, name = called[-1].rpartition(".")
        setattr(copy.get_submodule(parent), name, nn.Identity())
        assert isinstance(head, nn.Linear)
        adopted = Classifier(nn.Sequential(copy), images.shape[1:])
        adopted.add_task(range(head.out_features))
        adopted.normalise_by([0], [1])
        adopted.head_weight.copy_(head.weight)
        adopted.head_bias.add_(0 if head.bias is None else head.bias)
        if torch.allclose(adopted(images), answers, rtol=1e-3, atol=1e-4):
            return adopted
    raise InputError(
        "The model's output must be the logits of its last nn.Linear layer, whose input serves "
        "as features. Take off any softmax or wrapper after that layer."
    )


def copy_of(network: nn.Module) -> nn.Module:
    try:
        return deepcopy(network)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            "Training needs copies of the backbone, and deepcopy fails on it: "
            f"{textwrap.shorten(str(error), 150)} Take out what cannot be copied. For weight_norm, "
            "use the one in torch.nn.utils.parametrizations."
        ) from error


def call_for_classifier(function: Callable[..., Any], channels: int) -> nn.Module:
    """A function that needs no argument gets none."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return function(channels)
    return function()


def load_classifier(backbone: Plugin, path: Path, size: int) -> Classifier:
    """The user's classifier with the weights at `path`. Its classes are numbered."""
    try:
        weights = safetensors.torch.load_file(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}. Check --weights.") from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not a safetensors file, or is cut short. Save the weights with "
            "`safetensors.torch.save_model(model, path)`."
        ) from error
    kernels = [tensor.shape[1] for tensor in weights.values() if tensor.ndim == 4]
    channels = 3 if 3 in kernels or 1 not in kernels else 1
    model = call_for_classifier(backbone.function, channels)
    try:
        safetensors.torch.load_model(model, path)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit the network that {backbone} builds. Give a function that builds "
            "the whole classifier as it was saved, from no argument or the number of channels. "
            f"{textwrap.shorten(str(error), 400)}"
        ) from error
    with trying_size(backbone, size):
        return adopt(model, torch.rand(2, channels, size, size))


@contextmanager
def trying_size(backbone: str, size: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The backbone {backbone} fails on images of {size} pixels: {error}. Give the "
            "--image-size that it was made for."
        ) from error
