"""One batch through a level of attack, at each radius in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.evaluation.cascade import AFTER_PGD, pgd
from derpll.evaluation.siege import Siege
from derpll.evaluation.subject import NO_ANSWER, Subject
from derpll.runtime import derive_generator


class Target(NamedTuple):
    """`name` seeds the attack. The model chooses `among` those logits, or among all."""

    name: str
    images: Tensor
    labels: Tensor
    among: Sequence[int] | None

    def halves(self) -> list[Self]:
        parts = zip(self.images.tensor_split(2), self.labels.tensor_split(2), strict=True)
        return [type(self)(f"{self.name}.{n}", *part, self.among) for n, part in enumerate(parts)]


@dataclass(frozen=True)
class Assault:
    """Gives the columns of `Verdicts` under each threat, and each threat's points if wanted."""

    subject: Subject
    attack: str
    threats: Sequence[Threat]
    seed: int
    wants_points: bool

    def __call__(self, target: Target) -> tuple[Tensor, list[Tensor]]:
        try:
            with self.subject.runtime.isolated():
                return self._at_once(target)
        except torch.OutOfMemoryError:
            if len(target.labels) == 1:
                raise
        # Out here, the failed attempt's tensors are free again.
        tables, points = zip(*map(self, target.halves()), strict=True)
        return torch.cat(tables, dim=2), [torch.cat(pair) for pair in zip(*points, strict=True)]

    def _at_once(self, target: Target) -> tuple[Tensor, list[Tensor]]:
        among, device = target.among, self.subject.runtime.device
        subject = self.subject if among is None else self.subject.among(list(among))
        positions = range(subject.class_count) if among is None else among
        # The last place is for NO_ANSWER, which indexes from the end.
        columns = torch.tensor([*positions, NO_ANSWER], device=device)
        labels = (target.labels.to(device)[:, None] == columns).int().argmax(1)
        noise = derive_generator(self.seed, target.name, device=device)
        under_pgd = Siege(subject, subject.runtime.pixels(target.images), labels, noise)
        under_all, clean = under_pgd.fork(), under_pgd.standing
        table, points = [], []
        for threat in self.threats:
            if threat.eps > 0 and subject.class_count > 1:
                pgd(under_pgd, threat)
                under_all.follow(under_pgd)
                for stage in AFTER_PGD[self.attack]:
                    stage(under_all, threat)
            answers = columns[under_all.answers]
            table.append(torch.stack([clean, under_pgd.standing, under_all.standing, answers]))
            if self.wants_points:
                points.append(under_all.points.to("cpu", copy=True))
        return torch.stack(table).to("cpu", torch.int32), points
