"""A task and the memory, held on the device and dealt out as augmented batches."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.data.augment import crop, flip, paste
from derpll.memory import Memory
from derpll.objectives import Batch, Method
from derpll.runtime import Runtime, derive_generator


class Batches:
    """All batches have one size: the last of an epoch is filled up from a fresh shuffle."""

    def __init__(
        self, task: ImageSet, memory: Memory, method: Method, recipe: Recipe, runtime: Runtime
    ) -> None:
        self._runtime = runtime
        self._augment = recipe.augment or ()
        images, labels = task.images, task.labels
        if method.memory == "pooled":
            images, labels = torch.cat([images, memory.images]), torch.cat([labels, memory.labels])
        self._images, self._labels, self._memory_images, self._memory_labels = (
            tensor.to(runtime.device) for tensor in (images, labels, memory.images, memory.labels)
        )
        # Batch norm needs two images.
        self._size = max(2, min(recipe.batch_size, len(labels)))
        self._replay_size = recipe.replay_size if len(memory) and method.memory != "none" else 0
        counts = _expected_counts(labels, self._size, len(task.classes))
        counts += _expected_counts(memory.labels, self._replay_size, len(task.classes))
        self._log_shares = (counts / counts.sum()).log().to(runtime.device)

    def __len__(self) -> int:
        return math.ceil(len(self._labels) / self._size)

    def epoch(self, *key: int) -> Iterator[Batch]:
        """The batches for a (seed, task, epoch). Those of the task do not depend on the memory."""
        new, old = (
            derive_generator(*key, purpose, device=self._runtime.device)
            for purpose in ("task", "memory")
        )
        task_rows = self._deal(len(self._labels), self._size, new)
        memory_rows = self._deal(len(self._memory_labels), self._replay_size, old)
        for rows, recalled in zip(task_rows, memory_rows, strict=True):
            images = self._augmented(self._images[rows], new)
            memory_images = self._augmented(self._memory_images[recalled], old)
            if "paste" in self._augment and self._replay_size:
                memory_images = paste(memory_images, images, old)
            yield Batch(
                self._runtime.pixels(images),
                self._labels[rows],
                self._runtime.pixels(memory_images),
                self._memory_labels[recalled],
                self._log_shares,
            )

    def _deal(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        """An epoch's rows of `size` indices below `count`, which all come up equally often."""
        needed = len(self) * size
        rounds = math.ceil(needed / max(count, 1))
        order = torch.rand(rounds, count, generator=generator, device=generator.device).argsort(1)
        return order.flatten()[:needed].view(len(self), size)

    def _augmented(self, images: Tensor, generator: torch.Generator) -> Tensor:
        for name, transform in (("crop", crop), ("flip", flip)):
            if name in self._augment and len(images):
                images = transform(images, generator)
        return images


def _expected_counts(labels: Tensor, drawn: int, class_count: int) -> Tensor:
    return drawn * labels.bincount(minlength=class_count) / max(len(labels), 1)
