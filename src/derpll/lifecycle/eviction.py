"""What the stored images give up for an update, and telling the user before it trains."""

import torch

from derpll.errors import InputError, some
from derpll.events import Listener, Notice
from derpll.reporting.updates import limits_text
from derpll.storage import History, Limits


def make_way(history: History, limits: Limits, class_count: int, listen: Listener) -> None:
    """Nothing changes on disk unless the update is accepted."""
    if (now := limits_text(vars(limits))) != (was := limits_text(vars(history.limits))):
        listen(Notice(f"The memory's limit becomes {now}, in place of {was}."))
    if changes := _drop_rolled_back(history) + _fit(history, limits, class_count):
        listen(Notice(f"If it is accepted, this update {', and '.join(changes)}."))


def _drop_rolled_back(history: History) -> list[str]:
    before, newest = history.image_count, history.versions[-1].number
    history.drop_later_versions()
    if newest == history.in_use:
        return []
    gone = before - history.image_count
    return [f"deletes what came after version {history.in_use}, with {gone:,} images"]


def _fit(history: History, limits: Limits, class_count: int) -> list[str]:
    before, held, memory = history.image_count, len(history.held_out), history.memory
    history.limit_to(limits, class_count)
    if len(emptied := memory.labels[~torch.isin(memory.labels, history.memory.labels)].unique()):
        names = some(repr(history.current.classes[label]) for label in emptied)
        raise InputError(
            f"Under these limits, none of the stored images of {names} would fit. Raise them."
        )
    changes = []
    if compressed := len({*history.memory.codes} - {*memory.codes}):
        changes.append(f"compresses {compressed:,} stored images")
    if over := before - history.image_count:
        lost = held - len(history.held_out)
        which = f", {lost:,} of them held out" if lost else ""
        last = ", which leaves none to score the old classes on" if lost == held > 0 else ""
        changes.append(f"deletes {over:,} stored images over the limits{which}{last}")
    return changes
