"""What an update starts from: its settings, and the model as it stands or a new one."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from derpll.config import Recipe, Update
from derpll.config.plugins import PLUGGABLE, Plugin
from derpll.config.resolve import gather, overridden, usual_size, validate, with_preset
from derpll.config.settings import MEMORY_LIMITS, Adoption
from derpll.data.reading import check_case, suited_shape
from derpll.data.sources import Listing
from derpll.data.sources.listing import class_name
from derpll.errors import InputError
from derpll.learner import Learner, check_names
from derpll.memory import Memory
from derpll.models import Classifier
from derpll.models.adoption import load_classifier
from derpll.objectives import find_method
from derpll.reporting.wording import value_text
from derpll.runtime import Runtime, seeded
from derpll.storage import History, Limits, ModelDirectory, Version
from derpll.storage.directory import recipe_fields
from derpll.training import augmentations

_ADOPTION = [setting.name for setting in fields(Adoption)]


def given_settings(
    flags: Mapping[str, Any], config: str | os.PathLike[str] | None
) -> dict[str, Any]:
    return gather(flags, config, partial(validate, kind=Update))


def settle_update(given: Mapping[str, Any], history: History | None) -> Update:
    """A flag overrides what the model remembers of its earlier flags, and that the defaults."""
    remembered = {} if history is None else _remembered(given, history)
    is_adopted = history.is_adopted if history else "weights" in given
    settings = Update(**with_preset("photos", overridden(remembered, given), is_adopted))
    if find_method(settings.method).all_at_once:
        raise InputError("joint needs every class at once. Use it with `derpll run`.")
    check_names(settings)
    if history is None:
        _check_adoption(settings)
    return replace(settings, augment=augmentations(settings, "these images", mirrorable=None))


def lasting_flags(given: Mapping[str, Any], history: History) -> dict[str, Any]:
    """Those that later updates follow. Epochs are not: the next folder may be any size."""
    earlier = history.current.flags if history.versions else {}
    lasting = {setting.name for setting in fields(Recipe)} - {"epochs", *MEMORY_LIMITS}
    return earlier | {name: value for name, value in given.items() if name in lasting}


def refuse_late_adoption(given: Mapping[str, Any], directory: ModelDirectory) -> None:
    if directory.model.exists() and (late := [name for name in _ADOPTION if name in given]):
        raise InputError(
            f"{late[0]} is for the call that creates a model, and {directory.path} exists. Leave "
            "it out, or start a new directory."
        )


def adopted_classes(settings: Update) -> list[str | int]:
    names = () if settings.classes == ("none",) else settings.classes or ()
    return [class_name(name) if isinstance(name, str) else name for name in names]


def first_model(settings: Update, listing: Listing, runtime: Runtime) -> Classifier:
    if settings.weights is None:
        usual = usual_size(settings.backbone, runtime.device.type)
        shape = suited_shape(listing, settings.image_size, usual)
        return Learner.create(shape, settings, runtime).model
    assert isinstance(settings.backbone, Plugin)
    assert settings.image_size is not None
    with seeded(settings.seed, "weights"):
        path = Path(settings.weights).expanduser()
        model = load_classifier(settings.backbone, path, settings.image_size)
    for name in ("mean", "std"):
        if len(values := getattr(settings, name) or [0]) not in (1, model.image_shape[0]):
            raise InputError(f"{name} has {len(values)} values. Give one for each channel.")
    model.normalise_by(settings.mean or [0], settings.std or [1])
    if not (names := adopted_classes(settings)):
        model.drop_classes()
    elif len(set(map(str, names))) != len(names) or len(names) != len(model.classes):
        raise InputError(
            f"{path} has {len(model.classes)} outputs, and classes has "
            f"{len(set(map(str, names)))} different names. Name each output once, in order."
        )
    check_case("classes", names, ())
    model.classes = names
    return model.requires_grad_()


def first_history(directory: ModelDirectory, model: Classifier, settings: Update) -> History:
    """An adopted classifier is version 1, as it came."""
    empty, is_adopted = Memory.empty(model.image_shape), settings.weights is not None
    history = History(
        directory, model.image_shape, is_adopted, Limits.among(vars(settings)), empty, empty
    )
    if model.classes:
        version = Version(1, model.named_tasks(), recipe_fields(settings))
        history.append(version, model.state_dict())
    return history


def _remembered(given: Mapping[str, Any], history: History) -> dict[str, Any]:
    recipe, path = history.current.recipe, history.directory.path
    fixed = {
        "norm": recipe["norm"],
        "eps": recipe["eps"],
        "backbone": recipe["backbone"],
        "image_size": max(history.image_shape[1:]),
    }
    for name, value in fixed.items():
        # A function may have moved. Whether it is the same network shows when the weights load.
        is_own = name == "backbone" and ":" in value and isinstance(given.get(name), Plugin)
        if name in given and not is_own and not _is_same(given[name], value):
            raise InputError(
                f"{path} was created with {name} {value_text(name, value)}, which cannot change. "
                f"Leave {name} out, or start a new directory."
            )
    for name in PLUGGABLE:
        if ":" in recipe[name] and name not in given:
            raise InputError(
                f"{path} has a custom {name}, {recipe[name]!r}, and opening a model never imports "
                f"code. Give it again, as `{name}` or --{name}."
            )
    kept = {
        name: recipe[name] for name in ("eps", "norm", "backbone", "method", "selector", "seed")
    }
    flags = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in history.current.flags.items()
    }
    return flags | kept | vars(history.limits)


def _is_same(given: Any, value: Any) -> bool:
    """0.0157 is 4/255."""
    return abs(given - value) < 1e-4 if isinstance(value, float) else bool(given == value)


def _check_adoption(settings: Update) -> None:
    if settings.weights is None:
        if stray := [name for name in _ADOPTION if getattr(settings, name) is not None]:
            raise InputError(f"{stray[0]} describes your own classifier. Give its weights too.")
    elif not isinstance(settings.backbone, Plugin):
        raise InputError(
            "weights needs the function that builds their classifier: --backbone module:function."
        )
    elif not settings.classes:
        raise InputError(
            "weights needs the names of the classifier's outputs, in order: --classes cat,dog. "
            "To keep only its features, give --classes none."
        )
    elif settings.image_size is None:
        raise InputError("weights needs the size of the classifier's images: give --image-size.")
