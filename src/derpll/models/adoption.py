"""Someone else's classifier, as a `Classifier`."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from derpll.errors import InputError
from derpll.models.classifier import Classifier


@torch.no_grad()
def adopt(model: nn.Module, images: Tensor) -> Classifier:
    """A copy on the CPU, in eval mode, whose head is the last linear layer that `images` pass."""
    copy = deepcopy(model).cpu().float().eval().requires_grad_(False)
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
        adopted.mean.zero_()
        adopted.std.fill_(1)
        adopted.head_weight.copy_(head.weight)
        adopted.head_bias.add_(0 if head.bias is None else head.bias)
        if torch.allclose(adopted(images), answers, rtol=1e-3, atol=1e-4):
            return adopted
    raise InputError(
        "The model's output must be the logits of its last nn.Linear layer, whose input the "
        "selectors use as features. Take off any softmax or wrapper after that layer."
    )
