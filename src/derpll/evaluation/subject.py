"""Any model, as attacks and verdicts need it."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from derpll.data import Images
from derpll.errors import InputError
from derpll.runtime import FrozenCopy, Runtime, foldable_pairs, logits_of

Network = Callable[[Tensor], Tensor]

NO_ANSWER = -1

_SIZE_STEP = 8
_PROBED_IMAGES = 8
# A sound copy in bf16 stays far within these, and one that is folded wrongly does not.
_MOST_LOGIT_ERROR = 0.05
_LEAST_GRADIENT_COSINE = 0.95


@dataclass(frozen=True)
class Subject:
    """`search` steers attacks and may be approximate. `decide`, in fp32, gives every verdict.

    Both give logits: probabilities are replaced by their logarithms.
    """

    decide: Network
    search: Network
    runtime: Runtime
    class_count: int

    @classmethod
    def of(cls, model: nn.Module, runtime: Runtime, images: Images) -> Self:
        """For a model in eval mode, which is left as it is. `images` are some that it takes."""
        model = model.module if isinstance(model, nn.DataParallel) else model
        plain = Runtime(runtime.device)
        probe, outputs = plain.pixels(images[:_PROBED_IMAGES]), _exact(model, runtime.device)
        try:
            with torch.no_grad():
                sample = outputs(probe.clone())
        except RuntimeError as error:
            raise InputError(
                f"The model fails on images of the shape {tuple(probe.shape)}: {error}. Give "
                "images of the size that it takes."
            ) from error
        if sample.ndim != 2 or len(sample) != len(probe):
            raise InputError(
                f"The model answers {len(probe)} images with the shape {tuple(sample.shape)}. "
                "Wrap it so that it returns one row of logits for each image."
            )
        is_distribution = bool((sample >= 0).all() and ((sample.sum(1) - 1).abs() < 1e-4).all())
        decide = _as_logits(outputs, is_distribution)
        # Only convolutions gain from the tuned path.
        if runtime.is_tuned and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
            # A user's model may be impossible to copy, or may refuse bf16 or channels-last.
            with suppress(Exception):
                copy = _copied(model, runtime.device)
                for pairs in (foldable_pairs(copy, probe[:1]), []):
                    frozen = FrozenCopy(copy, runtime.dtype, runtime.layout, pairs)
                    search = _as_logits(frozen, is_distribution)
                    if _agree(decide, search, runtime.pixels(probe)):
                        return cls(_padded(decide), _padded(search), runtime, sample.shape[1])
        return cls(decide, decide, plain, sample.shape[1])

    def among(self, positions: list[int]) -> Self:
        """The model with only some of its logits. Masking the rest would corrupt margins."""
        columns = torch.tensor(positions, device=self.runtime.device)
        return replace(
            self,
            decide=lambda images: self.decide(images)[:, columns],
            search=lambda images: self.search(images)[:, columns],
            class_count=len(positions),
        )

    @torch.no_grad()
    def answers(self, images: Tensor) -> Tensor:
        logits = self.decide(images)
        return logits.argmax(1).masked_fill_(logits.isnan().any(1), NO_ANSWER)


def input_gradient(loss: Network, images: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(loss(images).sum(), images)[0]


@torch.no_grad()
def _copied(model: nn.Module, device: torch.device) -> nn.Module:
    return deepcopy(model).to(device, torch.float32)


def _exact(model: nn.Module, device: torch.device) -> Network:
    """The model on fp32 copies of its tensors."""
    state = {
        name: each.detach().to(
            device, torch.float32 if each.is_floating_point() else None, copy=True
        )
        for name, each in (*model.named_parameters(), *model.named_buffers())
    }

    def outputs(images: Tensor) -> Tensor:
        output = torch.func.functional_call(model, state, images)
        if not isinstance(getattr(output, "logits", output), Tensor):
            raise InputError(
                f"The model returns a {type(output).__name__}. Wrap it so that it returns only "
                "its logits, as a tensor."
            )
        return logits_of(output)

    return outputs


def _as_logits(network: Network, is_distribution: bool) -> Network:
    def logits(images: Tensor) -> Tensor:
        # A copy, since a model may normalise its input in place.
        output = network(images.clone())
        if is_distribution:
            output = output.clamp(min=torch.finfo(output.dtype).tiny).log()
        if images.requires_grad and not output.requires_grad:
            output = output + 0 * images.flatten(1)[:, :1]
        return output

    return logits


def _agree(exact: Network, fast: Network, images: Tensor) -> bool:
    with torch.no_grad():
        logits = exact(images)
        error = (fast(images) - logits).norm() / (logits - logits.mean(1, keepdim=True)).norm()
    weights = logits.softmax(1) - 1 / logits.shape[1]
    first, second = (
        F.normalize(input_gradient(lambda x, f=f: f(x) * weights, images).flatten(1), eps=1e-30)  # type: ignore[misc]
        for f in (exact, fast)
    )
    cosine = (first * second).sum(1).mean()
    return bool(error < _MOST_LOGIT_ERROR and cosine > _LEAST_GRADIENT_COSINE)


def _padded(network: Network) -> Network:
    """Batches shrink as images break, and each new size costs a set of compiled kernels."""

    def answer(images: Tensor) -> Tensor:
        # On a GPU, filling up to a power of two costs less than more sizes would.
        step = 1 << (len(images) - 1).bit_length() if images.is_cuda else 1
        if missing := -len(images) % max(step, _SIZE_STEP):
            return network(torch.cat([images, *[images[:1].detach()] * missing]))[: len(images)]
        return network(images)

    return answer
