"""A learner on disk: its state after the last whole task, and a checkpoint within the next."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from derpll import __version__
from derpll.config import TIMM, Recipe
from derpll.config.plugins import Plugin
from derpll.config.resolve import validate
from derpll.errors import InputError
from derpll.events import Checkpoint
from derpll.learner import Learner
from derpll.memory import Memory
from derpll.models import BACKBONES, Classifier, build
from derpll.runtime import Runtime, seeded
from derpll.storage.records import Record, Tensors, damaged

Backbone = str | Callable[..., nn.Module] | None

_TRAINING = ("weights", "momenta", "averages", "trail")


class BackboneNeeded(InputError):
    """The directory holds the weights of a user's own backbone, and its code was not given."""


class ModelDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if isinstance(path, nn.Module):
            raise InputError("This takes the model's directory, not a loaded model. Give its path.")
        self.path = Path(path).expanduser()
        self.model = Record(self.path / "model.json")
        self.checkpoint = Record(self.path / "checkpoint.json")
        self.evaluations = self.path / "evaluations"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the directory if need be, and keep other writers out of it."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another derpll is writing to {self.path}. Wait for it, or use another directory."
            ) from None
        with lock:
            yield

    def save(self, learner: Learner) -> None:
        model, memory = learner.model, learner.memory
        description = {
            "derpll": __version__,
            "image_shape": model.image_shape,
            "tasks": model.named_tasks(),
            "recipe": recipe_fields(learner.recipe),
        }
        self.model.write(description, weights=model.state_dict(), memory=memory.tensors())
        self.checkpoint.remove()

    def has_history(self) -> bool:
        return self.model.exists() and "versions" in self.model.read()[0]

    def require_finished_run(self) -> None:
        if (self.path / "run.json").exists() and not (self.path / "results.json").exists():
            raise InputError(f"{self.path} holds an unfinished run. Give its command again first.")

    def require_model(self) -> None:
        if self.model.exists():
            return
        if self.checkpoint.exists():
            raise InputError(
                f"{self.path} has not finished its first task. Give the same `derpll run` or "
                "`derpll learn` command again to continue."
            )
        if (self.path / "cells").is_dir():
            raise InputError(f"{self.path} holds a comparison. Give a directory in its cells/.")
        raise InputError(
            f"There is no {self.model.path}. Give the directory that `derpll learn` or "
            "`derpll run` wrote to."
        )

    def open_model(self, backbone: str | None = None) -> Classifier:
        description, (weights,) = self.model.read("weights")
        return self.assemble(description, weights, backbone)

    def open_memory(self) -> Memory:
        description, (tensors,) = self.model.read("memory")
        return Memory.from_tensors(tensors, description["image_shape"])

    def open_learner(self, recipe: Recipe, runtime: Runtime) -> Learner:
        return Learner(self.open_model(recipe.backbone), self.open_memory(), recipe, runtime)

    def save_checkpoint(self, task: int | str, checkpoint: Checkpoint) -> None:
        """`task` is an index in a run, or the hash of an update."""
        position = {
            "task_index": task,
            "epochs_done": checkpoint.epochs_done,
            "attack_steps": checkpoint.attack_steps,
        }
        self.checkpoint.write(position, **{part: getattr(checkpoint, part) for part in _TRAINING})

    def open_checkpoint(self, task: int | str) -> Checkpoint | None:
        if not self.checkpoint.exists() or self.checkpoint.read()[0]["task_index"] != task:
            return None
        position, parts = self.checkpoint.read(*_TRAINING, optional="trail")
        return Checkpoint(position["epochs_done"], position.get("attack_steps", 1), *parts)

    def assemble(
        self, description: dict[str, Any], weights: Tensors, given: str | None
    ) -> Classifier:
        try:
            shape, backbone = description["image_shape"], description["recipe"]["backbone"]
            if ":" in backbone and not isinstance(given, Plugin):
                raise BackboneNeeded(
                    f"{self.model.path} has a custom backbone, {backbone!r}, and opening a model "
                    "never imports code. Give it again, as `backbone` or --backbone."
                )
            if ":" not in backbone and not backbone.startswith(TIMM) and backbone not in BACKBONES:
                raise KeyError(backbone)
            # Weights made in inference mode could never be attacked or trained.
            with torch.inference_mode(False), seeded("replaced by the stored weights"):
                model = build(
                    given if given and ":" in backbone else backbone,
                    shape,
                    is_adopted=description.get("adopted", False),
                )
                for classes in description["tasks"]:
                    model.add_task(classes)
        except (KeyError, TypeError, IndexError, RuntimeError) as error:
            raise damaged(
                self.model.path, f"describes no model that derpll knows ({error})"
            ) from error
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            cause = (
                f"describes the backbone {backbone!r} with {len(model.classes)} classes, "
                "but its weights are from another network"
            )
            raise damaged(self.model.path, cause) from error
        return model


def recipe_fields(recipe: Recipe) -> dict[str, Any]:
    return {field.name: getattr(recipe, field.name) for field in fields(Recipe)}


def load(directory: str | os.PathLike[str], *, backbone: Backbone = None) -> Classifier:
    """The model in `directory`, as it is in use: fp32, on the CPU, in eval mode.

    It takes N x C x H x W images in [0, 1]. `model.classes` names its logits, in the order learned.
    A model with your own `backbone` needs that function again.
    """
    stored = ModelDirectory(directory)
    stored.require_model()
    return stored.open_model(given_backbone(backbone))


def given_backbone(backbone: Backbone) -> str | None:
    return None if backbone is None else validate("backbone", backbone)
