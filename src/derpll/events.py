"""What long work tells its listeners. Progress bars, logs and checkpoints are all listeners."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class TaskBegan:
    index: int
    count: int


@dataclass(frozen=True)
class Progressed:
    activity: str
    done: int
    total: int


@dataclass(frozen=True)
class Checkpoint:
    """All that training needs to go on after `epochs_done` epochs of a task.

    The tensors are the live ones: a listener that keeps them must copy them. `attack_steps` is
    more than the recipe's after a collapse.
    """

    epochs_done: int
    attack_steps: int
    weights: dict[str, Tensor]
    momenta: dict[str, Tensor]
    averages: dict[str, Tensor]
    trail: dict[str, Tensor]


@dataclass(frozen=True)
class EpochEnded:
    checkpoint: Checkpoint
    epochs: int
    losses: dict[str, float]
    precision: str


Event = Notice | TaskBegan | Progressed | EpochEnded
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener for callers who want no events."""
