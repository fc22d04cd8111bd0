"""A task and the memory, held on the device and dealt out as augmented batches."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.data.augment import AUGMENTATIONS, crop, flip, mix, paste, zoom
from derpll.errors import InputError, unknown
from derpll.memory import Allowance, Memory
from derpll.objectives import Batch, Method, find_method
from derpll.runtime import Runtime, derive_generator
from derpll.training.vigilance import RESCUE_STEPS

_MOST_SPARED = 0.02
_USUAL_REPLAY_SIZE = 32
# The bytes of one raw image hold about so many compressed ones.
_COMPRESSION = 10


class Batches:
    """All batches have one size: the last of an epoch is filled up from a fresh shuffle.

    `watched` are the images and labels on which the attack is checked. A task that can spare them
    does not train on them. `trail` holds each image's last perturbation, if attacks start there.
    """

    def __init__(
        self, task: ImageSet, memory: Memory, method: Method, recipe: Recipe, runtime: Runtime
    ) -> None:
        self._runtime = runtime
        self._augment = recipe.augment or ()
        images, labels, rows = task.images, task.labels, _evened_out(task.labels)
        watched = _watched(len(labels), recipe)
        self.watched = runtime.pixels(images[watched]), labels[watched].to(runtime.device)
        is_guarded = recipe.guard > 0 and recipe.attack_steps < RESCUE_STEPS
        if is_guarded and len(watched) <= _MOST_SPARED * len(labels):
            # A small class cannot spare any.
            is_spare = labels.bincount()[labels[watched]] * _MOST_SPARED >= 1
            rows = rows[~torch.isin(rows, watched[is_spare])]
        if method.memory == "pooled":
            rows = torch.cat([rows, len(labels) + torch.arange(len(memory))])
            images = torch.cat([images[:], memory.images])
            labels = torch.cat([labels, memory.labels])
        self._images = images.to(runtime.device) if isinstance(images, Tensor) else images
        self._rows, self._labels = rows.to(runtime.device), labels.to(runtime.device)
        self._memory_images, self._memory_labels, self._memory_logits = (
            tensor.to(runtime.device) for tensor in (memory.images, memory.labels, memory.logits)
        )
        self.trail: dict[str, Tensor] = {}
        if recipe.attack_start == "previous":
            self.trail["offsets"] = torch.zeros(
                images.shape, dtype=torch.half, device=runtime.device
            )
        # Batch norm needs two images.
        self._size = max(2, min(recipe.batch_size, len(rows)))
        allowance = Allowance.of(recipe, task.image_shape, len(task.classes))
        is_replayed = len(memory) and method.memory != "none"
        self._replay_size = replay_size(recipe, allowance, task) if is_replayed else 0
        counts = _expected_counts(labels[rows], self._size, len(task.classes))
        counts += _expected_counts(memory.labels, self._replay_size, len(task.classes))
        # A class with no images gets a finite share, as a target of 0 times log 0 would be NaN.
        self._log_shares = (counts / counts.sum()).clamp(min=1e-30).log().to(runtime.device)

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._size)

    def epoch(self, *key: int) -> Iterator[Batch]:
        """The batches for a (seed, task, epoch). Those of the task do not depend on the memory."""
        new, old = (
            derive_generator(*key, purpose, device=self._runtime.device)
            for purpose in ("task", "memory")
        )
        task_rows = self._rows[self._deal(len(self._rows), self._size, new)]
        memory_rows = self._deal(len(self._memory_labels), self._replay_size, old)
        for rows, recalled in zip(task_rows, memory_rows, strict=True):
            places = self._places(rows, new.clone_state()) if self.trail else rows[:0]
            images = self._augmented(self._images[rows].to(self._runtime.device), new)
            memory_images = self._augmented(self._memory_images[recalled], old)
            if "paste" in self._augment and self._replay_size:
                memory_images = paste(memory_images, images, old)
            batch = Batch(
                self._runtime.pixels(images),
                self._labels[rows],
                self._runtime.pixels(memory_images),
                self._memory_labels[recalled],
                self._log_shares,
                self.trail["offsets"].take(places).float() if self.trail else places.float(),
                self._memory_logits[recalled].float(),
            )
            yield self._mixed(batch, old) if "mix" in self._augment else batch
            for trail in self.trail.values():
                # A pixel may come up twice, and a maximum does not depend on the order.
                trail.view(-1).scatter_reduce_(
                    0, places.flatten(), batch.offsets.half().flatten(), "amax", include_self=False
                )

    def _places(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """For each pixel of the augmented images, where in the task it comes from."""
        channels, height, width = self._images.shape[1:]
        grid = torch.arange(height * width, dtype=torch.float32, device=rows.device)
        moved = self._augmented(grid.view(height, width).expand(len(rows), 1, -1, -1), generator)
        planes = rows[:, None] * channels + torch.arange(channels, device=rows.device)
        return planes[:, :, None, None] * (height * width) + moved.long()

    def _mixed(self, batch: Batch, generator: torch.Generator) -> Batch:
        images, labels = batch.joined()
        classes = torch.arange(len(self._log_shares), device=labels.device)
        images, targets = mix(images, (labels[:, None] == classes).float(), generator)
        images, new = self._runtime.pixels(images), self._size
        parts = images[:new], targets[:new], images[new:], targets[new:]
        return Batch(*parts, self._log_shares, batch.offsets, batch.memory_logits)

    def _deal(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        """An epoch's rows of `size` indices below `count`, which all come up equally often."""
        needed = len(self) * size
        rounds = math.ceil(needed / max(count, 1))
        order = torch.rand(rounds, count, generator=generator, device=generator.device).argsort(1)
        return order.flatten()[:needed].view(len(self), size)

    def _augmented(self, images: Tensor, generator: torch.Generator) -> Tensor:
        for name, transform in (("crop", crop), ("zoom", zoom), ("flip", flip)):
            if name in self._augment and len(images):
                images = transform(images, generator)
        return images


def augmentations(recipe: Recipe, source: str, mirrorable: bool | None) -> tuple[str, ...]:
    """The recipe's own, checked, or else those that are safe for its method and its images."""
    if recipe.augment is None:
        suits = {"crop": True, "flip": mirrorable, "paste": find_method(recipe.method).pastes}
        return tuple(name for name in AUGMENTATIONS if suits.get(name))
    if recipe.augment == ("none",):
        return ()
    if "none" in recipe.augment:
        raise InputError("augment lists none beside other names. Give one or the other.")
    if strangers := [name for name in recipe.augment if name not in AUGMENTATIONS]:
        raise unknown("augmentation", strangers[0], [*AUGMENTATIONS, "none"])
    if "flip" in recipe.augment and mirrorable is False:
        raise InputError(f"Mirroring changes what {source} shows. Take flip out of augment.")
    return tuple(name for name in AUGMENTATIONS if name in recipe.augment)


def replay_size(recipe: Recipe, allowance: Allowance, images: ImageSet) -> int:
    """The recipe's own, or under a limit in bytes the more, the more of a class it holds."""
    if recipe.replay_size or not allowance.counts_bytes:
        return recipe.replay_size or _USUAL_REPLAY_SIZE
    count = min(allowance.images, _COMPRESSION * allowance.bytes / math.prod(images.image_shape))
    share = count * len(images.labels.unique()) / len(images)
    # 64 for a fiftieth of a class, in steps of 16.
    grown = 16 * round(4 * math.sqrt(50 * share))
    return max(_USUAL_REPLAY_SIZE, min(grown, recipe.batch_size))


def _watched(count: int, recipe: Recipe) -> Tensor:
    order = torch.randperm(count, generator=derive_generator(recipe.seed, "watched"))
    return order[: recipe.guard or Recipe.guard]


def _evened_out(labels: Tensor) -> Tensor:
    """Every row, with a class that is k times smaller than the largest repeated √k times."""
    sizes = labels.bincount()
    repeats = (sizes.max() / sizes[labels]).sqrt().round().long()
    return torch.arange(len(labels)).repeat_interleave(repeats)


def _expected_counts(labels: Tensor, drawn: int, class_count: int) -> Tensor:
    return drawn * labels.bincount(minlength=class_count) / max(len(labels), 1)
