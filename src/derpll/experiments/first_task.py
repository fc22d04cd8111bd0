"""The first task's training, done once for all the runs of a comparison that share it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from filelock import FileLock

from derpll.config import Selection
from derpll.config.settings import MEMORY_LIMITS
from derpll.data import ClassName
from derpll.objectives import METHODS, adversarial, dark_replay, derpll
from derpll.storage import ModelDirectory

# These act only once there is a memory or a teacher, or only through the first task's classes.
_LATER = (
    *("selector", *MEMORY_LIMITS, "replay_size", "averaging", "class_order", "num_tasks"),
    *(setting.name for setting in fields(Selection)),
)


def first_task_key(identity: dict[str, Any], classes: Sequence[ClassName]) -> str:
    """Equal for runs whose weights are equal after their first task, which has `classes`."""
    decisive = {name: value for name, value in identity.items() if name not in _LATER}
    decisive["augment"] = [name for name in identity["augment"] if name != "paste"]
    if method := METHODS.get(identity["method"]):
        del decisive["gamma"]
        # Without a teacher, these are all plain adversarial training.
        if method.objective in (adversarial, dark_replay, derpll):
            del decisive["method"]
    return hashlib.sha256(json.dumps([decisive, classes]).encode()).hexdigest()[:16]


@contextmanager
def shared_first_task(path: Path) -> Iterator[ModelDirectory]:
    """Where the first task's last checkpoint is kept. If it is not there, others wait for us."""
    path.mkdir(parents=True, exist_ok=True)
    shared = ModelDirectory(path)
    with FileLock(path / ".lock") as lock:
        if shared.checkpoint.exists():
            lock.release()
        yield shared
