"""Which images a model gets right, clean and under PGD-20."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from derpll.attacks import PGD, Rows, Threat
from derpll.data import Images
from derpll.models import Classifier
from derpll.runtime import Runtime, images_per_pass

ATTACK = "pgd20"
PROTOCOLS = ("class_incremental", "task_aware")

_STEPS = 20
_SIZE_STEP = 8
# In bf16, a lead under this share of the largest logit may be rounding alone.
_CLOSE_CALL = 2.0**-7


class Verdicts(NamedTuple):
    """For each image, whether the model is right on it, and whether at every point attacked too."""

    clean: Tensor
    robust: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Verdicts"]) -> Self:
        return cls(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.clean[rows], self.robust[rows])


@dataclass(frozen=True)
class Judge:
    """`search` steers the attack and may be approximate. `decide`, in fp32, gives every verdict."""

    decide: Callable[[Tensor], Tensor]
    search: Callable[[Tensor], Tensor]
    runtime: Runtime

    @classmethod
    def of(cls, model: nn.Module, runtime: Runtime) -> Self:
        """A judge for a model in eval mode. It runs on copies of the model's tensors."""
        state = {
            name: tensor.detach().to(runtime.device, copy=True)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }

        def decide(images: Tensor) -> Tensor:
            return torch.func.functional_call(model, state, images)

        # Only our own networks are known to survive folding and channels-last.
        if not isinstance(model, Classifier):
            return cls(decide, decide, Runtime(runtime.device, torch.float32))
        runtime = runtime.suited_to(model, model.image_shape)
        return cls(_padded(decide), _padded(runtime.freeze(model)), runtime)

    def __call__(
        self,
        images: Images,
        labels: Tensor,
        threat: Threat,
        generator: torch.Generator,
        among: list[int] | None = None,
        advance: Callable[[int], object] = lambda count: None,
    ) -> Verdicts:
        """Judge `images` when the model chooses `among` some logits, or among all of them."""
        judge, labels = self, labels.to(self.runtime.device)
        if among is not None:
            columns = torch.tensor(among, device=self.runtime.device)
            labels = (labels[:, None] == columns).int().argmax(1)
            judge = type(self)(
                lambda x: self.decide(x)[:, columns],
                lambda x: self.search(x)[:, columns],
                self.runtime,
            )
        size = images_per_pass(images.shape, self.runtime.device)
        parts = []
        for start in range(0, len(labels), size):
            chunk, truth = images[start : start + size], labels[start : start + size]
            parts.append(judge._attack(self.runtime.pixels(chunk), truth, threat, generator))
            advance(len(chunk))
        return Verdicts.joined(parts)

    def _attack(
        self, images: Tensor, labels: Tensor, threat: Threat, generator: torch.Generator
    ) -> Verdicts:
        clean = self._is_right(images, labels)
        robust = clean.clone()
        if threat.eps == 0 or not clean.any():
            return Verdicts(clean, robust)
        images, labels = images[clean], labels[clean]
        standing = torch.ones_like(labels, dtype=torch.bool)

        def loss(points: Tensor, rows: Rows) -> Tensor:
            logits, truth = self.search(points), labels[rows]
            broken = _is_close(logits.detach(), truth)
            if broken.any():
                broken[broken.clone()] = ~self._is_right(points[broken], truth[broken])
            standing[rows] = ~broken
            return F.cross_entropy(logits, truth, reduction="none").masked_fill(broken, torch.inf)

        points = PGD.with_steps(threat, _STEPS)(loss, images, generator, stop_at_infinity=True)
        if standing.any():
            standing[standing.clone()] = self._is_right(points[standing], labels[standing])
        robust[clean] = standing
        return Verdicts(clean, robust)

    @torch.no_grad()
    def _is_right(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.decide(images)
        return (logits.argmax(1) == labels) & ~logits.isnan().any(1)


def _padded(network: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Batches shrink as images break, and each new size costs a set of compiled kernels."""

    def answer(images: Tensor) -> Tensor:
        filler = torch.zeros_like(images[:1])
        return network(torch.cat([images, *[filler] * (-len(images) % _SIZE_STEP)]))[: len(images)]

    return answer


def _is_close(logits: Tensor, labels: Tensor) -> Tensor:
    """Whether the right class is behind, or too little ahead to trust a search in low precision."""
    right = logits.gather(1, labels[:, None])[:, 0]
    rival = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return ~(right - rival > _CLOSE_CALL * logits.abs().amax(1))
