"""One batch under attack: which images still stand, and the point at which each other one fell."""

from collections.abc import Callable
from copy import copy
from typing import Self

import torch
from torch import Tensor

from derpll.attacks import PGD, Rows
from derpll.evaluation.subject import Network, Subject
from derpll.runtime import derive_generator

LogitLoss = Callable[[Tensor, Rows], Tensor]
"""From logits, and the tries that they belong to, to a loss for each. +∞ gives a try up."""

# In bf16, a lead under this share of the largest logit may be rounding alone.
_CLOSE_CALL = 2.0**-7


class Siege:
    """An image falls at the first point, of any attack, that the fp32 model gets wrong."""

    def __init__(
        self, subject: Subject, images: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        self.subject, self.images, self.labels, self.generator = subject, images, labels, generator
        self.points, self.answers = images.clone(), subject.answers(images)

    @property
    def standing(self) -> Tensor:
        return self.answers == self.labels

    def standing_rows(self) -> Tensor:
        return self.standing.nonzero()[:, 0]

    def fork(self) -> Self:
        """A siege that goes on from here by itself, and leaves this one's random draws alone."""
        other = copy(self)
        other.points, other.answers = self.points.clone(), self.answers.clone()
        seed = self.generator.initial_seed()
        other.generator = derive_generator(seed, "fork", device=self.images.device)
        return other

    def follow(self, other: Self) -> None:
        """Take over what `other` has found, for the images that still stand here."""
        rows = self.standing_rows()
        self.points[rows], self.answers[rows] = other.points[rows], other.answers[rows]

    def offer(self, rows: Tensor, points: Tensor) -> Tensor:
        """Whether the model is wrong at each point. `rows` are their images, and may repeat."""
        if not len(rows):
            return rows.bool()
        answers = self.subject.answers(points)
        wrong = answers != self.labels[rows]
        fell = (wrong & self.standing[rows]).nonzero()[:, 0]
        # One try for each image, so that its point and its answer belong together.
        fell = fell[~(rows[fell, None] == rows[fell]).tril(-1).any(1)]
        self.points[rows[fell]], self.answers[rows[fell]] = points[fell], answers[fell]
        return wrong

    def attack(
        self,
        pgd: PGD,
        rows: Tensor,
        loss: LogitLoss,
        *,
        network: Network | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """One try on each of `rows`, and the point at which it ended.

        Every point on the way is checked, and a try ends when it fools the model.
        """
        network = network or self.subject.search
        fooled = torch.zeros_like(rows, dtype=torch.bool)
        if not len(rows):
            return self.images[rows]
        last_tries = torch.arange(len(rows), device=rows.device)

        def watched(points: Tensor, tries: Rows) -> Tensor:
            nonlocal last_tries
            logits, tries = network(points), torch.arange(len(rows), device=rows.device)[tries]
            close = _is_close(logits.detach(), self.labels[rows[tries]])
            fooled[tries[close]] = self.offer(rows[tries[close]], points.detach()[close])
            losses = loss(logits, tries).masked_fill(fooled[tries], torch.inf)
            last_tries = tries[~losses.isposinf()]
            return losses

        points = pgd(watched, self.images[rows], self.generator, start=start, stop_at_infinity=True)
        self.offer(rows[last_tries], points[last_tries])
        return points


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the right class is ahead of its nearest rival."""
    right = logits.gather(1, labels[:, None])[:, 0]
    return right - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def _is_close(logits: Tensor, labels: Tensor) -> Tensor:
    """Whether the right class is behind, or too little ahead to trust a search in low precision."""
    return ~(lead(logits, labels) > _CLOSE_CALL * logits.abs().amax(1))
