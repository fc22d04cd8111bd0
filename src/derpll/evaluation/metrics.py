"""Continual-learning metrics, with 95% intervals for the sampling of the test images.

A history is a list of stages, one after each task; a stage is a list, over the tasks seen so far,
of whether each of that task's images was classified rightly.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

Stage = Sequence[Tensor]
History = Sequence[Stage]

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def accuracy(right: Tensor) -> Estimate:
    """The share of images that are right, with Wilson's interval."""
    count = len(right)
    share = int(right.sum()) / count
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(share * (1 - share) * count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(share, max(centre - reach, 0.0), min(centre + reach, 1.0))


def paired_drop(before: Tensor, after: Tensor) -> Estimate:
    """The fall in accuracy on the same images, with Agresti and Min's (2005) interval."""
    lost, won, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    # Half an image is added to each of the four outcomes, so that the interval never vanishes.
    centre = (lost - won) / (count + 2)
    reach = _Z * math.sqrt(((lost + won + 1) / (count + 2) - centre**2) / (count + 2))
    return Estimate((lost - won) / count, max(centre - reach, -1.0), min(centre + reach, 1.0))


def task_average(history: History) -> Estimate:
    """The mean over tasks of their final accuracy."""
    return _mean_over_tasks([right.double() for right in history[-1]], floor=0.0)


def incremental_average(history: History) -> Estimate:
    """The mean over stages of the task average at that stage."""
    tasks = len(history[-1])
    credits = [
        torch.stack([stage[task].double() / len(stage) for stage in history if task < len(stage)])
        for task in range(tasks)
    ]
    return _mean_over_tasks([credit.sum(0) * tasks / len(history) for credit in credits], floor=0.0)


def forgetting(history: History) -> Estimate | None:
    """The mean over old tasks of their best earlier accuracy, less their final one."""
    if len(history) < 2:
        return None
    *earlier, final = history
    peaks = [
        max((stage[task] for stage in earlier[task:]), key=lambda right: int(right.sum()))
        for task in range(len(earlier))
    ]
    return _mean_over_tasks(
        [peak.double() - final[task].double() for task, peak in enumerate(peaks)]
    )


def backward_transfer(history: History) -> Estimate | None:
    """The mean over old tasks of their final accuracy, less that just after they were learned."""
    if len(history) < 2:
        return None
    *earlier, final = history
    return _mean_over_tasks(
        [final[task].double() - stage[task].double() for task, stage in enumerate(earlier)]
    )


def _mean_over_tasks(values: Sequence[Tensor], floor: float = -1.0) -> Estimate:
    """The mean of each task's mean, with a normal interval. Differences stay paired by image."""
    mean = sum(task.mean().item() for task in values) / len(values)
    # Images that all agree show no variance. The floor gives them the reach of Wilson's interval.
    variance = sum(
        max(task.var(correction=0).item() / len(task), (_Z / (len(task) + _Z**2)) ** 2)
        for task in values
    )
    reach = _Z * math.sqrt(variance) / len(values)
    return Estimate(mean, max(mean - reach, floor), min(mean + reach, 1.0))
