"""Recognise an update that was begun or finished before, and keep checkpoints of it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from derpll.config.plugins import Plugin
from derpll.data.reading import Keyed
from derpll.errors import InputError
from derpll.events import Checkpoint, EpochEnded, Event, Listener, Notice
from derpll.learner import Learner
from derpll.storage import History
from derpll.storage.directory import recipe_fields
from derpll.storage.evaluations import weights_digest
from derpll.storage.pacing import paced

# None of these changes what is learned, or else it shows in the weights.
_INCIDENTAL = ("attack", "max_drop", "skip_unreadable", "device", "weights")


def lesson_of(new: Keyed, given: Mapping[str, Any]) -> str:
    """The same for the same images and flags, wherever the images lie."""
    digest = hashlib.sha256(_text(given) + repr(new.images.classes).encode())
    for tensor in (new.keys, new.images.labels):
        digest.update(tensor.numpy().data)
    return digest.hexdigest()[:16]


def checkpoints(
    history: History, learner: Learner, lesson: str, listen: Listener
) -> tuple[Listener, Checkpoint | None]:
    """A listener that saves them as often as is cheap, and the last that it saved before."""
    directory = history.directory
    digest = hashlib.sha256(_text(recipe_fields(learner.recipe)))
    weights = weights_digest(learner.model.state_dict())
    path = str(learner.runtime.device), learner.runtime.precision
    digest.update(repr((lesson, history.limits, path, weights)).encode())
    key = digest.hexdigest()[:16]
    keep = paced(lambda epoch: directory.save_checkpoint(key, epoch.checkpoint))

    def save(event: Event) -> None:
        if isinstance(event, EpochEnded):
            keep(event)
        listen(event)

    try:
        checkpoint = directory.open_checkpoint(key)
    except InputError:
        listen(Notice(f"{directory.checkpoint.path} is damaged: this update starts afresh."))
        directory.checkpoint.remove()
        return save, None
    if checkpoint:
        listen(Notice(f"Continuing after epoch {checkpoint.epochs_done}."))
    elif directory.checkpoint.exists():
        other = "other images, settings, device or precision"
        listen(Notice(f"The unfinished update had {other}: this one starts afresh."))
    return save, checkpoint


def _text(settings: Mapping[str, Any]) -> bytes:
    decisive = {
        name: value.digest if isinstance(value, Plugin) else value
        for name, value in settings.items()
        if name not in _INCIDENTAL
    }
    return json.dumps(decisive, sort_keys=True).encode()
