"""Decoded images that are too many for memory, kept in a temporary file."""

from dataclasses import dataclass, replace
from typing import IO, Self

import torch
from torch import Tensor

BYTES_IN_MEMORY = 2**28


@dataclass(frozen=True)
class DiskImages:
    """Reads like a uint8 tensor, N x C x H x W. Image i is record `records[i]` of `file`.

    The file is read, not mapped, so that a process is never charged for the pages it has seen.
    """

    file: IO[bytes]
    records: Tensor
    image_shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.records)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.image_shape))

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        records = self.records[rows.cpu() if isinstance(rows, Tensor) else rows]
        images = torch.empty(len(records), *self.image_shape, dtype=torch.uint8)
        for record, image in zip(records.tolist(), images.numpy(), strict=True):
            self.file.seek(record * image.nbytes)
            self.file.readinto(image.data)  # type: ignore[attr-defined]
        return images

    def take(self, rows: Tensor) -> Self | Tensor:
        """Those images, in memory if they are few enough."""
        part = replace(self, records=self.records[rows])
        return part[:] if part.shape.numel() <= BYTES_IN_MEMORY else part


Images = Tensor | DiskImages


def take(images: Images, rows: Tensor) -> Images:
    return images[rows] if isinstance(images, Tensor) else images.take(rows)
