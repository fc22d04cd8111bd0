"""Score a model directory: on its held-out images, its run's test images, or others."""

import os
from typing import Any

import torch

from derpll.assessment.request import Request
from derpll.assessment.sitting import Sitting
from derpll.attacks import Threat
from derpll.config.resolve import resolve
from derpll.data import ImageSet, Source, open_dataset
from derpll.data.reading import read
from derpll.data.splits import hold_out
from derpll.errors import InputError, some
from derpll.evaluation import PROTOCOLS, Subject
from derpll.events import Listener, Notice
from derpll.lifecycle.inputs import list_images, refuse_positions
from derpll.reporting import show_progress
from derpll.runtime import Runtime
from derpll.storage import Backbone, History, ModelDirectory, damaged, given_backbone, read_json

_DATA_SETTINGS = ("dataset", "data_dir", "skip_unreadable", "validation")


def evaluate_directory(
    directory: str | os.PathLike[str],
    images: Any,
    labels: Any,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    backbone: Backbone = None,
    device: str = "auto",
    precision: str = "auto",
    skip_unreadable: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    runtime, stored = Runtime.select(device, precision), ModelDirectory(directory)
    with runtime.isolated(), show_progress(quiet) as listen:
        history = History.open(stored)
        recipe = history.current.recipe
        request = Request.of(Threat(recipe["eps"], recipe["norm"]), recipe["seed"], **options)
        model = history.model(given_backbone(backbone))
        is_run = images is None and history.in_use == 1 and (stored.path / "results.json").exists()
        doubts: list[str] = []
        if is_run:
            split, scored = _scored_by_run(history, data_dir, listen)
        elif data_dir is not None:
            raise InputError("data_dir is for a run's own test images. Leave it out, or IMAGES.")
        elif images is None:
            split, scored = "held-out", _held_out(history)
        else:
            split, scored, doubts = _read(history, images, labels, skip_unreadable, listen)
        subject = Subject.of(model, runtime, scored.images)
        sitting = Sitting(
            request, model, subject, model.tasks, PROTOCOLS, listen, stored.evaluations
        )
        return sitting.assess(scored, {"version": history.in_use, "split": split}, doubts).figures


def _scored_by_run(
    history: History, data_dir: str | os.PathLike[str] | None, listen: Listener
) -> tuple[str, ImageSet]:
    path = history.directory.path / "results.json"
    results = read_json(path)
    try:
        config, fingerprint = results["config"], results["data_sha256"]
        given = {name: config.get(name) for name in (*_DATA_SETTINGS, "image_size")}
    except (KeyError, AttributeError) as error:
        raise damaged(path, f"was not written by derpll ({error})") from error
    settings = resolve(given | ({} if data_dir is None else {"data_dir": data_dir}))
    source = Source.of(settings)._replace(usual_side=max(history.image_shape[1:]))
    remedy = "Say where it is with --data-dir, or give other images: derpll evaluate DIR IMAGES."
    try:
        dataset = open_dataset(*source, listen=listen)
    except InputError as error:
        raise InputError(f"The run's data cannot be opened. {error} {remedy}") from error
    if dataset.fingerprint() != fingerprint:
        raise InputError(f"{settings.dataset} is no longer the data of this run. {remedy}")
    scored = (
        hold_out(dataset.train, settings.validation)[1] if settings.validation else dataset.test
    )
    return "validation" if settings.validation else "test", scored.only(history.current.classes)


def _held_out(history: History) -> ImageSet:
    held = history.held_out.take(slice(history.current.held_out))
    if not len(held):
        raise InputError(
            f"Version {history.in_use} of {history.directory.path} has no held-out images. Give "
            "images to score it on: derpll evaluate DIR IMAGES."
        )
    return ImageSet(held.images, held.labels, tuple(history.current.classes))


def _read(
    history: History, images: Any, labels: Any, skip_unreadable: bool, listen: Listener
) -> tuple[str, ImageSet, list[str]]:
    classes = history.current.classes
    splits = list_images(images, labels, classes, listen)
    split = next(name for name in ("test", "val", "train") if name in splits)
    (found,) = read([splits[split]], history.image_shape, classes, skip_unreadable, listen)
    name = splits[split].name
    refuse_positions(name, found.images.classes, classes)
    strangers = [repr(each) for each in found.images.classes if each not in classes]
    if len(strangers) == len(found.images.classes):
        raise InputError(
            f"{name} has the classes {some(strangers)}, and the model knows "
            f"{some(map(repr, classes))}. Give images of those."
        )
    if strangers:
        listen(Notice(f"Leaving out {some(strangers)}, which the model has not learned."))
    seen = int(torch.isin(found.keys, history.memory.keys).sum())
    doubts = [f"The model trained on at least {seen:,} of these images, which flatters it."]
    return (
        "given" if split == "train" else split,
        found.images.only(classes),
        doubts if seen else [],
    )
