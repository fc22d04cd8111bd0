"""Save checkpoints as often as is cheap."""

import time
from collections.abc import Callable

from derpll.events import EpochEnded

Saver = Callable[[EpochEnded], None]

_WORK_FOR_EACH_CHECKPOINT = 20


def paced(save: Saver) -> Saver:
    """`save` after the first and last epochs, and between them in a twentieth of the time."""
    due = 0.0

    def save_if_due(epoch: EpochEnded) -> None:
        nonlocal due
        start = time.monotonic()
        if start >= due or epoch.checkpoint.epochs_done == epoch.epochs:
            save(epoch)
            due = start + _WORK_FOR_EACH_CHECKPOINT * (time.monotonic() - start)

    return save_if_due
