"""Which images a model gets right, clean and under attack, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.data import Images, ImageSet
from derpll.evaluation.assault import Assault, Target
from derpll.evaluation.subject import Subject
from derpll.events import Listener, Progressed, ignore
from derpll.runtime import images_per_pass, team

PROTOCOLS = ("class_incremental", "task_aware")

Tasks = Sequence[Sequence[int]]
"""The positions of each task's logits."""


class Verdicts(NamedTuple):
    """For each image, whether the model is right on it: clean, under PGD-20, and under the whole
    attack. `answers` is the logit that won at the point where the image fell, or else its label.
    """

    clean: Tensor
    pgd20: Tensor
    robust: Tensor
    answers: Tensor

    @classmethod
    def from_table(cls, table: Tensor) -> Self:
        clean, pgd20, robust, answers = table
        return cls(clean.bool(), pgd20.bool(), robust.bool(), answers.long())

    def take(self, rows: Tensor) -> Self:
        return type(self)(*(column[rows] for column in self))


class Ledger:
    """Keeps the work of an evaluation. This one keeps nothing."""

    wants_points = False

    def recall(self, batch: str) -> Tensor | None:
        return None

    def note(self, batch: str, verdicts: Tensor) -> None:
        """Called once all of the batch's points have been given to `keep`."""

    def keep(self, protocol: str, threat: Threat, rows: Tensor, points: Tensor) -> None:
        """For each row, the point at which it fell, or else the one at which PGD-20 ended."""


@dataclass(frozen=True)
class Judge:
    """Its verdicts follow from the model, the images and the seed, whichever command asks."""

    subject: Subject
    attack: str
    seed: int
    listen: Listener = ignore
    ledger: Ledger = field(default_factory=Ledger)

    def __call__(
        self, images: Images, labels: Tensor, threat: Threat, tasks: Tasks | None = None
    ) -> Verdicts:
        """With `tasks`, the model chooses only among the logits of each image's task."""
        return self.sweep(images, labels, [threat], tasks)[0]

    def under(
        self,
        protocols: Sequence[str],
        images: ImageSet,
        threats: Sequence[Threat],
        tasks: Tasks | None,
    ) -> dict[str, list[Verdicts]]:
        """A `sweep` for each protocol."""
        found: dict[str, list[Verdicts]] = {}
        for protocol in protocols:
            among = tasks if protocol == "task_aware" else None
            # With one task, the two protocols ask the same question.
            same = found.get("class_incremental") if among and len(among) == 1 else None
            found[protocol] = same or self.sweep(images.images, images.labels, threats, among)
        return found

    def sweep(
        self, images: Images, labels: Tensor, threats: Sequence[Threat], tasks: Tasks | None = None
    ) -> list[Verdicts]:
        """Under threats of growing radius. An image that falls to one has fallen to the rest."""
        protocol = PROTOCOLS[tasks is not None]
        table = torch.zeros(len(threats), len(Verdicts._fields), len(labels), dtype=torch.int32)
        activity, done = f"evaluating ({protocol.replace('_', '-')}, {self.attack})", 0
        batches = {f"{protocol}.{n}": b for n, b in enumerate(self._batches(images, labels, tasks))}
        known = {name: self.ledger.recall(name) for name in batches}
        assault = Assault(self.subject, self.attack, threats, self.seed, self.ledger.wants_points)
        fresh = team.spread(
            assault,
            (
                Target(name, images[rows], labels[rows], among)
                for name, (rows, among) in batches.items()
                if known[name] is None
            ),
        )
        with self.subject.runtime.stepping():
            for name, (rows, _) in batches.items():
                if (found := known[name]) is None:
                    found, points = next(fresh)
                    for threat, each in zip(threats, points, strict=False):
                        self.ledger.keep(protocol, threat, rows, each)
                    self.ledger.note(name, found)
                table[:, :, rows] = found
                self.listen(Progressed(activity, done := done + len(rows), len(labels)))
        return list(map(Verdicts.from_table, table))

    def _batches(
        self, images: Images, labels: Tensor, tasks: Tasks | None
    ) -> Iterator[tuple[Tensor, Sequence[int] | None]]:
        size = images_per_pass(images.shape, self.subject.runtime.device)
        groups: Iterable[Sequence[int] | None] = [None] if tasks is None else tasks
        for among in groups:
            rows = torch.arange(len(labels))
            if among is not None:
                rows = rows[torch.isin(labels, torch.tensor(among))]
            yield from ((part, among) for part in rows.split(size) if len(part))
