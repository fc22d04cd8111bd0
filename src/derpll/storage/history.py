"""A model's versions and the images that they share, changed in one step or not at all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from derpll import __version__
from derpll.config import Update
from derpll.config.settings import MemoryLimits
from derpll.data import ClassName
from derpll.errors import InputError
from derpll.memory import Allowance, Memory, ranks_in_class, squeeze
from derpll.memory.store import BYTES_BESIDE_AN_IMAGE
from derpll.models import Classifier
from derpll.storage.directory import ModelDirectory
from derpll.storage.records import Stored, Tensors, damaged

_USUAL_HOLDOUT = 30
_HOLDOUT_SHARE = 0.3
_HEAD = ("head_weight", "head_bias")


@dataclass(frozen=True)
class Limits(MemoryLimits):
    """Those on the memory count every stored image, remembered or held out."""

    holdout: int | None = None
    keep: int = Update.keep

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> Self:
        return cls(
            **{each.name: settings[each.name] for each in fields(cls) if each.name in settings}
        )

    def most_held_out(self, image_shape: Sequence[int], class_count: int) -> int:
        """They are raw, so that scores are of true images, and must leave room for others."""
        allowance = Allowance.of(self, image_shape, class_count)
        pixels = math.prod(image_shape)
        if self.holdout is None:
            worth = min(allowance.images, max(round(allowance.bytes / pixels), 0))
            return min(_USUAL_HOLDOUT, int(_HOLDOUT_SHARE * worth))
        fitting = max(min(allowance.images, allowance.bytes // (pixels + BYTES_BESIDE_AN_IMAGE)), 0)
        if self.holdout and self.holdout >= fitting:
            raise InputError(
                f"The memory's limits count the held-out images too, and have room for {fitting} "
                f"of each class, so holdout = {self.holdout} would leave none to remember. Raise "
                "them, or lower holdout."
            )
        return self.holdout


@dataclass
class Version:
    """Images are only ever appended, so a version's own are the first `remembered` and `held_out`.

    `partly_stored` classes were trained on images that are not among those. `flags` are those of
    the recipe that the user chose. `lesson` is a hash of the images and flags that made this
    version, and `update` the figures that it reported.
    """

    number: int
    tasks: list[list[ClassName]]
    recipe: dict[str, Any]
    remembered: int = 0
    held_out: int = 0
    partly_stored: list[ClassName] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    date: str | None = None
    lesson: str | None = None
    update: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        # The format lets a recipe leave the norm out.
        self.recipe = self.recipe | {"norm": self.recipe.get("norm", "linf")}

    @property
    def classes(self) -> list[ClassName]:
        return [name for task in self.tasks for name in task]


@dataclass
class History:
    """Each version has its predecessor's classes first, so a label means the same in all of them.

    `weights` are those of the versions that are kept, by number. The others leave only figures.
    """

    directory: ModelDirectory
    image_shape: tuple[int, ...]
    is_adopted: bool
    limits: Limits
    memory: Memory
    held_out: Memory
    versions: list[Version] = field(default_factory=list)
    in_use: int = 0
    weights: dict[int, Tensors | Stored] = field(default_factory=dict)

    @classmethod
    def open(cls, directory: ModelDirectory) -> Self:
        """What `derpll run` left counts as version 1."""
        directory.require_model()
        parts = ("weights", "memory", "held_out")
        about, (weights, memory, held_out) = directory.model.read(*parts, optional="held_out")
        try:
            shape, in_use = tuple(about["image_shape"]), about.get("in_use", 1)
            first = Version(1, about["tasks"], about["recipe"], len(memory["labels"]))
            first.partly_stored = first.classes
            kept: dict[int, Tensors | Stored] = {
                int(part.removeprefix("weights-")): Stored(entry)
                for part, entry in about["parts"].items()
                if part.startswith("weights-")
            }
            return cls(
                directory,
                shape,
                about.get("adopted", False),
                Limits.among(about.get("limits") or about["recipe"]),
                Memory.from_tensors(memory, shape),
                Memory.from_tensors(held_out, shape) if held_out else Memory.empty(shape),
                [Version(**version) for version in about.get("versions", [vars(first)])],
                in_use,
                kept | {in_use: weights},
            )
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(directory.model.path, f"was not written by derpll ({error})") from error

    def write(self) -> None:
        self.directory.model.write(
            self._description(),
            weights=self.weights[self.in_use],
            **{f"weights-{n}": each for n, each in self.weights.items() if n != self.in_use},
            memory=self.memory.tensors(),
            held_out=self.held_out.tensors(),
        )
        self.directory.checkpoint.remove()

    @property
    def current(self) -> Version:
        return next(version for version in self.versions if version.number == self.in_use)

    @property
    def image_count(self) -> int:
        return len(self.memory) + len(self.held_out)

    def model(self, backbone: str | None) -> Classifier:
        return self.directory.assemble(self._description(), self.weights_of(self.in_use), backbone)

    def weights_of(self, number: int) -> Tensors:
        if isinstance(weights := self.weights[number], Stored):
            return self.directory.model.read_part("weights", weights.entry)
        return weights

    def append(self, version: Version, weights: Tensors) -> None:
        """Put `version` in use, with all the images that are now stored."""
        version.remembered, version.held_out = len(self.memory), len(self.held_out)
        self.versions.append(version)
        self.in_use = version.number
        self.weights[version.number] = weights
        self.weights = dict(sorted(self.weights.items())[-self.limits.keep :])

    def remember(self, memory: Memory) -> None:
        """`memory` has what is left of the present one, whose logits may have grown, then more."""
        self._keep_images(
            torch.isin(self.memory.keys, memory.keys),
            torch.ones(len(self.held_out), dtype=torch.bool),
        )
        self.memory = memory

    def drop_later_versions(self) -> None:
        """Those that were rolled back from, with the images that came with them."""
        self.versions = [each for each in self.versions if each.number <= self.in_use]
        self.weights = {n: each for n, each in self.weights.items() if n <= self.in_use}
        self.memory = self.memory.take(slice(self.current.remembered))
        self.held_out = self.held_out.take(slice(self.current.held_out))

    def limit_to(self, limits: Limits, class_count: int) -> None:
        """A class that is over its share of the new limits is compressed, then loses its last."""
        self.limits, shape = limits, self.image_shape
        allowance = Allowance.of(limits, shape, class_count)
        held = ranks_in_class(self.held_out.labels) < limits.most_held_out(shape, class_count)
        if limits.holdout is None:
            held |= allowance.admits(self.held_out, self.memory)
        reserved = self.held_out.take(held)
        self.memory = squeeze(self.memory, allowance, reserved)
        self._keep_images(allowance.admits(self.memory, reserved), held)

    def forget(self, name: ClassName) -> None:
        position = self.versions[-1].classes.index(name)
        self._keep_images(self.memory.labels != position, self.held_out.labels != position)
        self.memory = self.memory.without_class(position)
        self.held_out = self.held_out.without_class(position)
        for version in [each for each in self.versions if name in each.classes]:
            tasks = ([other for other in task if other != name] for task in version.tasks)
            version.tasks = [task for task in tasks if task]
            version.partly_stored = [other for other in version.partly_stored if other != name]
            if version.update:
                rows = version.update["classes"]
                if any(row["class"] == name and row["trained"] for row in rows):
                    version.lesson = None
                version.update["classes"] = [row for row in rows if row["class"] != name]
            if not version.tasks:
                self.versions.remove(version)
                self.weights.pop(version.number, None)
            elif version.number in self.weights:
                weights = self.weights_of(version.number)
                rest = torch.arange(len(version.classes) + 1) != position
                self.weights[version.number] = weights | {k: weights[k][rest] for k in _HEAD}

    def _keep_images(self, remembered: Tensor, held_out: Tensor) -> None:
        cut = [self.versions[-1].classes[i] for i in self.memory.labels[~remembered].unique()]
        for version in self.versions:
            closed = {*cut, *version.partly_stored}
            version.partly_stored = [name for name in version.classes if name in closed]
        self.memory, self.held_out = self.memory.take(remembered), self.held_out.take(held_out)
        for version in self.versions:
            version.remembered = int(remembered[: version.remembered].sum())
            version.held_out = int(held_out[: version.held_out].sum())

    def _description(self) -> dict[str, Any]:
        return {
            "derpll": __version__,
            "image_shape": self.image_shape,
            "tasks": self.current.tasks,
            "recipe": self.current.recipe,
            "adopted": self.is_adopted,
            "limits": asdict(self.limits),
            "in_use": self.in_use,
            "versions": [vars(version) for version in self.versions],
        }
