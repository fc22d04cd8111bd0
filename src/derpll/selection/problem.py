"""The two levels of the paper's coreset problem, shared by the selectors that differentiate it."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.functional import jvp
from torch.nn import functional as F

from derpll.errors import InputError
from derpll.models import Classifier, Tail
from derpll.runtime import seeded
from derpll.selection.pool import Pool

_MOMENTUM = 0.9


class Examples(NamedTuple):
    """What the frozen layers make of some images, and their labels."""

    inputs: Tensor
    labels: Tensor


class Step(NamedTuple):
    """A point that the lower level passed, and its gradient there."""

    theta: Tensor
    gradient: Tensor


class Problem:
    """Below, θ is trained on a coreset. Above, it is judged on the pool.

    θ is one vector, of the head and the last `unroll_stages` stages. Batch norm is in eval mode,
    so that each image's loss depends on that image alone.
    """

    def __init__(self, pool: Pool) -> None:
        self._recipe = pool.recipe
        self._pool = pool.attacked() if pool.recipe.selection_loss == "adversarial" else pool
        self._model = _starting_model(pool)
        self._tail = Tail(self._model, pool.recipe.unroll_stages)
        self._shapes = {name: tensor.shape for name, tensor in self._tail.named_parameters()}
        self.start = torch.cat([tensor.detach().flatten() for tensor in self._tail.parameters()])
        # Pooled features are small enough to keep for every image. Feature maps are not.
        head_only = pool.recipe.unroll_stages == 0
        self._features = self._trunk(torch.arange(len(pool)), 0) if head_only else None
        self._chunk_size = len(pool) if head_only else pool.chunk_size
        sample = self.sample()
        self._judged = [self.examples(rows) for rows in sample.split(self._chunk_size)]
        # The head's loss has a curvature of at most half of its input's squared length.
        self._rate = 2 / (1 + self._trunk(sample[: pool.chunk_size], 0).square().sum(1).mean())

    def sample(self) -> Tensor:
        """The rows for one round to look at."""
        order = torch.randperm(len(self._pool), generator=self._pool.generator)
        return order[: self._recipe.selection_sample]

    def examples(self, rows: Tensor) -> Examples:
        stages = self._recipe.unroll_stages
        inputs = self._trunk(rows, stages) if self._features is None else self._features[rows]
        return Examples(inputs, self._pool.labels[rows].to(inputs.device))

    def losses(self, theta: Tensor, examples: Examples) -> Tensor:
        pieces = theta.split([shape.numel() for shape in self._shapes.values()])
        weights = {
            name: piece.view(shape)
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }
        logits = torch.func.functional_call(self._tail, weights, examples.inputs)
        return F.cross_entropy(logits, examples.labels, reduction="none")

    def train(
        self, coreset: Examples, shares: Tensor | float, *, unroll: bool = False
    ) -> tuple[Tensor, list[Step]]:
        """θ after SGD with momentum on Σ shares · losses, and the steps that led to it.

        With `unroll`, θ can be differentiated with respect to each step's gradient.
        """
        theta, velocity = self.start.clone().requires_grad_(), torch.zeros_like(self.start)
        steps = []
        for _ in range(self._recipe.unroll_steps):
            loss = (shares * self.losses(theta, coreset)).sum()
            (gradient,) = torch.autograd.grad(loss, theta, create_graph=unroll)
            steps.append(Step(theta.detach(), gradient))
            velocity = _MOMENTUM * velocity + gradient
            theta = theta - self._rate * velocity
        return theta, steps

    def judge(self, theta: Tensor) -> tuple[float, Tensor]:
        """The upper level's mean loss, and its gradient with respect to θ."""
        theta = theta.detach().requires_grad_()
        total, gradient = theta.new_zeros(()), torch.zeros_like(theta)
        for examples in self._judged:
            loss = self.losses(theta, examples).sum()
            gradient += torch.autograd.grad(loss, theta)[0]
            total += loss.detach()
        count = sum(len(examples.labels) for examples in self._judged)
        return total.item() / count, gradient / count

    def slopes(self, rows: Tensor, moves: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """For each row, Σ ∇loss(θ) · v over the pairs (θ, v), without a gradient for each."""

        def along_moves(examples: Examples) -> Tensor:
            losses = partial(self.losses, examples=examples)
            return torch.stack([jvp(losses, theta, v)[1] for theta, v in moves]).sum(0).cpu()

        return torch.cat([along_moves(self.examples(r)) for r in rows.split(self._chunk_size)])

    @torch.no_grad()
    def _trunk(self, rows: Tensor, without_stages: int) -> Tensor:
        pool = self._pool
        chunks = (pool.runtime.pixels(pool.images[part]) for part in rows.split(pool.chunk_size))
        return torch.cat([self._model.trunk(chunk, without_stages) for chunk in chunks])


def _starting_model(pool: Pool) -> Classifier:
    if pool.recipe.unroll_from == "after":
        return pool.model
    if pool.recipe.unroll_from == "before":
        if pool.before is None:
            raise InputError(
                "There is no model from before a task. Set unroll_from to new or after."
            )
        return pool.before
    model = deepcopy(pool.model).cpu()
    tail = Tail(model, pool.recipe.unroll_stages)
    with seeded(pool.generator.initial_seed()):
        for layer in tail.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.reset_parameters()
    nn.init.zeros_(tail.head_weight)
    nn.init.zeros_(tail.head_bias)
    pool.runtime.place(model)
    return model
