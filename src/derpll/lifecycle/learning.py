"""`derpll.learn`: one update of a model directory, from images to a new version."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from derpll.config import Update
from derpll.data import ClassName
from derpll.data.reading import read
from derpll.data.sources import Listing
from derpll.data.splits import training_split
from derpll.errors import InputError, UpdateRefused, some
from derpll.events import Listener, Notice, TaskBegan
from derpll.learner import Learner
from derpll.lifecycle.appraisal import appraise
from derpll.lifecycle.eviction import make_way
from derpll.lifecycle.holdout import Division, divide
from derpll.lifecycle.inputs import list_images, refuse_positions
from derpll.lifecycle.planning import (
    adopted_classes,
    first_history,
    first_model,
    given_settings,
    lasting_flags,
    refuse_late_adoption,
    settle_update,
)
from derpll.lifecycle.resuming import checkpoints, lesson_of
from derpll.memory import Allowance, require_room
from derpll.models import BACKBONES
from derpll.reporting import show_progress
from derpll.reporting.updates import limits_text, refusal
from derpll.reporting.wording import threat_text
from derpll.runtime import Runtime, team
from derpll.storage import History, Limits, ModelDirectory, Version, damaged
from derpll.storage.directory import recipe_fields


def learn(
    directory: str | os.PathLike[str],
    images: Any,
    labels: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Teach the model in `directory` the classes of `images`, and return how each class fared.

    Args:
        directory: The model. The first call creates it.
        images: The path of a folder, a CSV, an `.npz` or Parquet; a `Dataset` of (image, label)
            pairs; or, with `labels`, a tensor, an array or a list of images.
        labels: For each image, its class's name: text or a whole number.
        config: A TOML file of settings.
        quiet: Show no progress on standard error.
        **flags: The flags of `derpll learn`, such as `eps="4/255"` or `max_drop=5`.

    Raises:
        UpdateRefused: The old classes lost more than `max_drop`. The model in use stays.
    """
    given, stored = given_settings(flags, config), ModelDirectory(directory)
    return team.as_one(lambda: _learn(stored, images, labels, given, quiet))


def _learn(
    stored: ModelDirectory, images: Any, labels: Any, given: Mapping[str, Any], quiet: bool
) -> dict[str, Any]:
    runtime = Runtime.select(given.get("device", "auto"), given.get("precision", "auto"))
    with runtime.isolated(), show_progress(quiet) as listen, _claiming(stored):
        history = History.open(stored) if stored.model.exists() else None
        settings = settle_update(given, history)
        runtime = Runtime.select(settings.device, settings.precision, settings.attack_steps)
        known = history.current.classes if history else adopted_classes(settings)
        if history is None:
            listen(Notice(f"There is no model in {stored.path} yet: this call creates one."))
        splits = list_images(images, labels, known, listen)
        listing = training_split(images, splits)
        if len(splits) > 1:
            listen(Notice("Learning from the train split. `derpll evaluate` scores the other."))
        model = (
            history.model(settings.backbone) if history else first_model(settings, listing, runtime)
        )
        history = history or first_history(stored, model, settings)
        if settings.backbone not in BACKBONES:
            runtime = runtime.suited_to(model, model.image_shape, settings.precision)
        learner = Learner(model, history.memory, settings, runtime)
        return _update(history, learner, settings, listing, given, listen)


@contextmanager
def _claiming(directory: ModelDirectory) -> Iterator[None]:
    """Hold the lock. A first call that is refused leaves nothing behind."""
    path, is_new = directory.path, not directory.path.exists()
    if path.is_dir() and not directory.model.exists():
        ours = (".", "model.", "checkpoint.", "lost+found")
        if strangers := sorted(p.name for p in path.iterdir() if not p.name.startswith(ours)):
            raise InputError(
                f"{path} holds {some(strangers)}, and no model. Give the model's directory first "
                "and the images second; a new model needs a new or empty directory."
            )
        if directory.model.leftovers() and not directory.checkpoint.exists():
            raise damaged(directory.model.path, "is missing")
    directory.require_finished_run()
    with directory.writing():
        try:
            directory.model.tidy()
            yield
        finally:
            if is_new and {item.name for item in path.iterdir()} <= {".lock"}:
                with suppress(OSError):
                    (path / ".lock").unlink(missing_ok=True)
                    path.rmdir()


def _update(
    history: History,
    learner: Learner,
    settings: Update,
    listing: Listing,
    given: Mapping[str, Any],
    listen: Listener,
) -> dict[str, Any]:
    old = learner.model
    (new,) = read([listing], old.image_shape, old.classes, settings.skip_unreadable, listen)
    refuse_positions(listing.name, new.images.classes, old.classes)
    lesson = lesson_of(new, given)
    for done in history.versions:
        if done.number <= history.in_use and done.lesson == lesson and done.update:
            return _repeat(done, history, settings, listen)
    refuse_late_adoption(given, history.directory)
    classes = learner.classes_after(new.images)
    require_room(settings, new.images, len(classes))
    number = history.versions[-1].number + 1 if history.versions else 1
    if history.versions:
        make_way(history, Limits.among(vars(settings)), len(classes), listen)
    division = divide(new, listing, classes, history, listen)
    _check(division, history, settings, old.classes, listing)
    _announce(division, history, learner, listen)
    del new

    learner.memory = history.memory
    save, checkpoint = checkpoints(history, learner, lesson, listen)
    learner.learn(division.train, save, checkpoint, division.held_out)

    update = {"version": number, **appraise(old, learner, division, settings.attack, listen)}
    report = _gated(update, settings.max_drop, history.in_use)
    history.remember(learner.memory)
    history.held_out = division.held_out
    earlier = history.current.partly_stored if history.versions else []
    version = Version(
        number,
        learner.model.named_tasks(),
        recipe_fields(settings),
        partly_stored=division.partly_stored(learner.memory, earlier),
        flags=lasting_flags(given, history),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        lesson=lesson,
        update=update,
    )
    history.append(version, learner.model.state_dict())
    history.write()
    return report


def _repeat(done: Version, history: History, settings: Update, listen: Listener) -> dict[str, Any]:
    """Nothing changes, so that a script of several updates can run again from its start."""
    assert done.update
    listen(Notice(f"Version {done.number} has learned these images: nothing is trained."))
    if (limits := limits_text(vars(history.limits))) != limits_text(vars(settings)):
        listen(Notice(f"The limit stays {limits}. To learn them under yours, change --seed."))
    is_ungated = done is not history.versions[0] and done.update["old_classes"] is None
    if is_ungated and settings.max_drop is not None:
        raise InputError(
            f"max_drop needs held-out images of the old classes, and version {done.number} was "
            "scored on none. Leave it out, and compare versions with `derpll evaluate DIR IMAGES`."
        )
    if done.number == history.in_use:
        history.directory.checkpoint.remove()
    return _gated(done.update, settings.max_drop, history.in_use)


def _check(
    division: Division, history: History, settings: Update, old: list[ClassName], listing: Listing
) -> None:
    if not len(division.train):
        raise InputError(f"Every image of {listing.name} is a held-out image. Give others.")
    seen = division.train.class_sizes() + history.memory.sizes(len(division.train.classes))
    lacking = [repr(name) for name, size in zip(old, seen, strict=False) if not size]
    if lacking and not history.directory.model.exists():
        raise InputError(
            f"{listing.name} has no images of the adopted classes {some(lacking)}, so nothing "
            "would keep them from being forgotten. Add some of each, this once. To drop those "
            "classes instead, give --classes none."
        )
    if old and settings.max_drop is not None and not (division.held_out.labels < len(old)).any():
        raise InputError(
            f"max_drop needs held-out images of the old classes, and {history.directory.path} has "
            "none within this update's limits. If you have lowered those, raise them. Otherwise "
            "leave max_drop out, and compare the versions with `derpll evaluate DIR IMAGES`."
        )


def _announce(division: Division, history: History, learner: Learner, listen: Listener) -> None:
    recipe, runtime, train = learner.recipe, learner.runtime, division.train
    if division.copies:
        listen(Notice(f"Not training on {division.copies:,} copies of held-out images."))
    allowance = Allowance.of(recipe, train.image_shape, len(train.classes))
    room = allowance.room_beside(history.memory, history.held_out)
    usual_cost = history.memory.costs().median() if len(history.memory) else 0
    is_full = (room.images <= 0) | (room.bytes < usual_cost)
    if full := [repr(train.classes[i]) for i in train.labels.unique() if is_full[i]]:
        listen(Notice(f"The memory of {some(full)} is full: new images displace none."))
    listen(
        Notice(
            f"Learning {len(train):,} images with {recipe.backbone} at "
            f"{' x '.join(map(str, train.image_shape[1:]))} pixels, {threat_text(vars(recipe))} "
            f"({runtime.device}, {runtime.precision})."
        )
    )
    listen(TaskBegan(0, 1))


def _gated(update: Mapping[str, Any], max_drop: float | None, in_use: int) -> dict[str, Any]:
    old = update["old_classes"]
    accepted = max_drop is None or old is None or old["drop"] <= max_drop
    in_use = max(in_use, update["version"]) if accepted else in_use
    report = {**update, "max_drop": max_drop, "accepted": accepted, "in_use": in_use}
    if not accepted:
        raise UpdateRefused(refusal(report), report)
    return report
