"""The stages of each level of attack. A stage works on the images that are still standing.

Apart from PGD-20, every loss is a difference of two logits, and every choice rests on a ratio of
such differences. So scaling or shifting the logits changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from derpll.attacks import PGD, Rows, Threat, through_steps, without_gradients
from derpll.evaluation import autoattack
from derpll.evaluation.siege import Siege, lead
from derpll.evaluation.subject import Network, input_gradient

Stage = Callable[[Siege, Threat], None]

PAPER_STEPS = 20

_MOST_TARGETS = 9
_TRIES_AT_ONCE = 256
_PROBES = 24


@dataclass(frozen=True)
class _Round:
    """Targeted runs, on each target whose distance is within `reach`. See `_Targets`."""

    reach: float
    steps: int
    first_step: float
    restarts: int = 1
    is_exact: bool = False


_ROUNDS = (
    _Round(torch.inf, steps=2, first_step=2.0),
    _Round(1.5, steps=10, first_step=2.0),
    _Round(0.15, steps=40, first_step=2.0, restarts=2),
    _Round(0.02, steps=60, first_step=1.0, is_exact=True),
)


def pgd(siege: Siege, threat: Threat) -> None:
    """The paper's attack, on the cross-entropy."""
    rows = siege.standing_rows()

    def loss(logits: Tensor, tries: Rows) -> Tensor:
        return F.cross_entropy(logits, siege.labels[rows[tries]], reduction="none")

    points = siege.attack(PGD.with_steps(threat, PAPER_STEPS), rows, loss)
    siege.points[siege.standing] = points[siege.standing[rows]]


def targeted(siege: Siege, threat: Threat) -> None:
    """Short runs at the likeliest rivals, then ever longer ones at those that came close."""
    if not siege.standing.any():
        return
    targets = _Targets.of(siege)
    at_once = min(_TRIES_AT_ONCE, max(len(siege.images), 32))
    for each in _ROUNDS:
        attack = PGD(threat, each.steps, each.first_step * threat.eps, anneals=True)
        network = siege.subject.decide if each.is_exact else siege.subject.search
        waiting = targets.within(each.reach).repeat(each.restarts)
        while len(waiting := waiting[siege.standing[targets.rows[waiting]]]):
            targets.pursue(waiting[:at_once], siege, attack, network)
            waiting = waiting[at_once:]


def unmasking(siege: Siege, threat: Threat) -> None:
    """For a model without gradients: targeted runs through any rounding, then the black box."""
    if len(flat_rows(siege)):
        subject, other = siege.subject, siege.fork()
        other.subject = replace(
            subject, decide=through_steps(subject.decide), search=through_steps(subject.search)
        )
        targeted(other, threat)
        siege.follow(other)
        black_box(siege, threat, flat_rows(other))


def black_box(siege: Siege, threat: Threat, rows: Tensor) -> None:
    """PGD on estimated gradients."""
    if not len(rows):
        return

    def shortfall(points: Tensor, tries: Rows) -> Tensor:
        return -lead(siege.subject.search(points), siege.labels[rows[tries]])

    estimate = without_gradients(shortfall, threat, _PROBES, siege.generator)

    def loss(points: Tensor, tries: Rows) -> Tensor:
        fooled = siege.offer(rows[tries], points.detach())
        return estimate(points, tries).masked_fill(fooled, torch.inf)

    images, attack = siege.images[rows], PGD(threat, PAPER_STEPS, threat.eps / 2, anneals=True)
    siege.offer(rows, attack(loss, images, siege.generator, start=images, stop_at_infinity=True))


def is_flat(siege: Siege, rows: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Whether the gradient of `loss`, of logits and labels, is zero or NaN at each clean image."""
    if not len(rows):
        return rows.bool()
    labels, images = siege.labels[rows], siege.images[rows]
    gradient = input_gradient(lambda x: loss(siege.subject.search(x), labels), images)
    return ~gradient.nan_to_num().flatten(1).any(1)


def flat_rows(siege: Siege) -> Tensor:
    rows = siege.standing_rows()
    return rows[is_flat(siege, rows, lead)]


AFTER_PGD: dict[str, tuple[Stage, ...]] = {
    "pgd20": (),
    "strong": (targeted, unmasking),
    "autoattack": (autoattack.autoattack,),
}


def attack_name(level: str) -> str:
    """What results call the attack that `--attack` asks for, which must be there to run."""
    if level == "autoattack":
        autoattack.library()
    return "pgd20" if level == "pgd" else level


def members(attack: str, class_count: int) -> list[str]:
    if attack == "autoattack":
        return ["pgd20", *autoattack.members(class_count)]
    return ["pgd20", *(stage.__name__ for stage in AFTER_PGD[attack])]


@dataclass(frozen=True)
class _Targets:
    """Pairs of an image's row and a rival class, and by how much the right class leads the rival.

    A pair's distance is the least lead reached, over what the attack has gained to reach it.
    """

    rows: Tensor
    rivals: Tensor
    clean_leads: Tensor
    least_leads: Tensor

    @classmethod
    def of(cls, siege: Siege) -> Self:
        rows = siege.standing_rows()
        labels = siege.labels[rows, None]
        with torch.no_grad():
            logits = siege.subject.decide(siege.images[rows])
        count = min(_MOST_TARGETS, logits.shape[1] - 1)
        nearest = logits.scatter(1, labels, -torch.inf).topk(count)
        # Every image's nearest rival goes first, as that is the one that most often wins.
        leads = (logits.gather(1, labels) - nearest.values).T.flatten()
        return cls(rows.repeat(count), nearest.indices.T.flatten(), leads, leads.clone())

    def within(self, reach: float) -> Tensor:
        gained = self.clean_leads - self.least_leads
        # Where nothing was gained, the distance is unknown.
        return (~(self.least_leads > reach * gained) | (gained == 0)).nonzero()[:, 0]

    def pursue(self, pairs: Tensor, siege: Siege, attack: PGD, network: Network) -> None:
        rows = self.rows[pairs]
        sides = torch.stack([siege.labels[rows], self.rivals[pairs]], dim=1)

        def loss(logits: Tensor, tries: Rows) -> Tensor:
            right, rival = logits.gather(1, sides[tries]).unbind(1)
            leads = (right - rival).detach().nan_to_num(torch.inf)
            self.least_leads.scatter_reduce_(0, pairs[tries], leads, "amin")
            return (rival - right).masked_fill(~siege.standing[rows[tries]], torch.inf)

        siege.attack(attack, rows, loss, network=network)
