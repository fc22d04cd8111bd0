"""Selection by influence scores (Borsos, Mutný and Krause, 2020): the paper's baseline."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from derpll.selection.pool import Pool, each_class, random
from derpll.selection.problem import Problem

DAMPING = 0.01

_ROBUST_SHARE = 0.65
_MOST_ITERATIONS = 50
_TOLERANCE = 1e-4


def influence(pool: Pool, quota: int) -> Tensor:
    """In each round, train on the images chosen so far and add those that score highest.

    A random coreset stands in for the empty one of the first round. The least robust images of
    each class come last: a score grows with the image's own loss, so they would fill the memory.
    """
    problem, classes = Problem(pool), pool.classes()
    order, doubtful = pool.most_robust_first(), torch.zeros(len(pool), dtype=torch.bool)
    for rows in classes:
        doubtful[order[torch.isin(order, rows)][math.ceil(_ROBUST_SHARE * len(rows)) :]] = True
    coreset = each_class(random)(pool, quota)
    chosen = [rows[:0] for rows in classes]
    rounds = min(pool.recipe.selection_rounds, quota, max(map(len, classes)))
    for done in range(rounds):
        size = math.ceil(min(quota, max(map(len, classes))) * (done + 1) / rounds)
        looked_at, gains = problem.sample(), torch.full((len(pool),), -math.inf)
        gains[looked_at] = scores(problem, coreset, looked_at)
        for index, rows in enumerate(classes):
            left = rows[~torch.isin(rows, chosen[index])]
            left = left[gains[left].argsort(descending=True, stable=True)]
            left = left[doubtful[left].argsort(stable=True)]
            chosen[index] = torch.cat([chosen[index], left])[:size]
        coreset = torch.cat(chosen)
    return coreset


def scores(problem: Problem, coreset: Tensor, rows: Tensor) -> Tensor:
    """∇F · (H + λI)⁻¹ ∇loss for each row: how fast the upper loss F falls as that image is added.

    H is the Hessian of the coreset's mean loss, at the θ trained on it, and λ is `DAMPING`.
    """
    examples = problem.examples(coreset)
    theta = problem.train(examples, 1 / len(coreset))[0].detach().requires_grad_()
    loss = problem.losses(theta, examples).mean()
    (gradient,) = torch.autograd.grad(loss, theta, create_graph=True)

    def curvature(vector: Tensor) -> Tensor:
        return torch.autograd.grad(gradient, theta, vector, retain_graph=True)[0] + DAMPING * vector

    direction = conjugate_gradients(curvature, problem.judge(theta)[1])
    return problem.slopes(rows, [(theta.detach(), direction)])


def conjugate_gradients(multiply: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    """The x for which multiply(x) = target. It stops early where the matrix is not positive."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = residual @ residual
    for iteration in range(_MOST_ITERATIONS):
        product = multiply(direction)
        if not (curvature := direction @ product) > 0:
            return solution if iteration else target
        solution = solution + error / curvature * direction
        residual = residual - error / curvature * product
        previous, error = error, residual @ residual
        if error <= _TOLERANCE**2 * (target @ target):
            break
        direction = residual + error / previous * direction
    return solution
