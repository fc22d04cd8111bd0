"""Coreset selection as bi-level optimisation: the paper's Eq. 2."""

import math

import torch
from torch import Tensor

from derpll.selection.pool import Pool
from derpll.selection.problem import Problem
from derpll.selection.simplex import project

_FIRST_STEP = 0.1


def bilevel_paper(pool: Pool, quota: int) -> Tensor:
    """min_w mean_pool loss(θ(w)), where θ(w) is trained on each class's top `quota` weights.

    Each class's weights lie in [0, 1] and add up to its quota. Projected descent moves them along
    the straight-through hypergradient, and the best coreset that it passes is kept.
    """
    problem, classes = Problem(pool), pool.classes()
    # Unequal at the start, so that the first coreset is a random one.
    weights = 1e-3 * torch.rand(len(pool), generator=pool.generator)
    lowest, best = math.inf, _top(weights, classes, quota)
    for done in range(pool.recipe.selection_rounds):
        coreset = _top(weights, classes, quota)
        rows = torch.cat([coreset, problem.sample()]).unique()
        loss, slopes = hypergradient(problem, coreset, rows)
        if loss < lowest:
            lowest, best = loss, coreset
        # Scaled, since the hypergradient shrinks with the loss and the weights' range does not.
        size = _FIRST_STEP / math.sqrt(1 + done) / slopes.abs().max().clamp(min=1e-30)
        weights[rows] -= size * slopes.nan_to_num()
        for members in classes:
            weights[members] = project(weights[members], min(quota, len(members)))
    return best


def hypergradient(problem: Problem, coreset: Tensor, rows: Tensor) -> tuple[float, Tensor]:
    """The upper loss, and its derivative with respect to the 0-or-1 weight of each of `rows`.

    An image's weight acts through the gradient of every unrolled step. So one backward pass through
    the coreset's steps gives directions along which any image can be scored, chosen or not.
    """
    share = 1 / len(coreset)
    theta, steps = problem.train(problem.examples(coreset), share, unroll=True)
    loss, upper_gradient = problem.judge(theta)
    directions = torch.autograd.grad(theta, [step.gradient for step in steps], upper_gradient)
    moves = [(step.theta, direction) for step, direction in zip(steps, directions, strict=True)]
    return loss, share * problem.slopes(rows, moves)


def _top(weights: Tensor, classes: list[Tensor], quota: int) -> Tensor:
    return torch.cat(
        [rows[weights[rows].argsort(descending=True, stable=True)[:quota]] for rows in classes]
    )
