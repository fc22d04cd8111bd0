"""`derpll.info`, `rollback` and `forget`: see and change a directory, without training."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from derpll.data.sources.listing import class_name
from derpll.errors import InputError, choose, some
from derpll.storage import History, ModelDirectory
from derpll.storage.evaluations import RESULT


def info(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The model's classes, versions and settings, and exactly how many images it holds."""
    return describe(History.open(ModelDirectory(directory)))


def rollback(directory: str | os.PathLike[str], *, to: int | str | None = None) -> dict[str, Any]:
    """Put the previous version in use, or the kept version `to`, and return `info`.

    Later versions are kept until the next update, so that `to` can return to them.
    """
    with _changing(directory) as history:
        kept = sorted(history.weights)
        earlier = [number for number in kept if number < history.in_use]
        if to is None and not earlier:
            raise InputError(
                f"{history.directory.path} keeps no version before {history.in_use}, which stays "
                "in use. `derpll learn --keep N` keeps more from then on."
            )
        if to is not None and str(to) not in map(str, kept):
            raise InputError(f"Version {to} is not kept. Choose from: {some(kept)}.")
        history.in_use = earlier[-1] if to is None else int(to)
        # A damaged version must not take the place of a whole one.
        history.weights_of(history.in_use)
    return describe(history)


def forget(directory: str | os.PathLike[str], name: str | int) -> dict[str, Any]:
    """Remove a class's output and stored images from every kept version, and return `info`.

    The other weights keep what they learned from it: this is not unlearning.
    """
    with _changing(directory) as history:
        known = {str(each): each for each in history.versions[-1].classes}
        found = choose("class", class_name(str(name)), known)
        if history.current.classes == [found]:
            raise InputError(f"{found!r} is the model's only class. Delete {directory} instead.")
        before = history.image_count
        history.forget(found)
        # A run's report shows remembered images, and a checkpoint has the class's output.
        (history.directory.path / "report" / "report.html").unlink(missing_ok=True)
        history.directory.checkpoint.remove()
        # Kept evaluations name the class, and are of a model that no longer exists.
        for result in history.directory.evaluations.glob(f"*/{RESULT}"):
            result.unlink()
    after = describe(history)
    return after | {"forgotten": {"class": found, "images": before - history.image_count}}


def describe(history: History) -> dict[str, Any]:
    newest, current = history.versions[-1], history.current
    count, stores = len(newest.classes), (history.memory, history.held_out)
    remembered, held_out = (each.sizes(count).tolist() for each in stores)
    sizes = torch.add(*(each.bytes_by_class(count) for each in stores)).tolist()
    tasks = [number for number, task in enumerate(newest.tasks, start=1) for _ in task]
    return {
        "version": history.in_use,
        "classes": current.classes,
        "tasks": current.tasks,
        "image_shape": list(history.image_shape),
        "recipe": current.recipe,
        "limits": asdict(history.limits)
        | {"holdout": history.limits.most_held_out(history.image_shape, count)},
        "images": {
            "total": history.image_count,
            "remembered": sum(remembered),
            "held_out": sum(held_out),
            "bytes": sum(sizes),
            "classes": [
                dict(zip(("class", "task", "remembered", "held_out", "bytes"), row, strict=True))
                for row in zip(newest.classes, tasks, remembered, held_out, sizes, strict=True)
            ],
        },
        "unlisted_files": sorted(path.name for path in history.directory.model.leftovers()),
        "versions": [
            {
                "version": version.number,
                "date": version.date,
                "kept": version.number in history.weights,
                "classes": len(version.classes),
                "update": version.update,
            }
            for version in history.versions
        ],
    }


@contextmanager
def _changing(directory: str | os.PathLike[str]) -> Iterator[History]:
    stored = ModelDirectory(directory)
    stored.require_model()
    with stored.writing():
        stored.require_finished_run()
        stored.model.tidy()
        history = History.open(stored)
        yield history
        history.write()
