"""Augmentation of whole batches, on the device that holds them."""

import torch
from torch import Tensor
from torch.nn import functional as F

AUGMENTATIONS = ("crop", "zoom", "flip", "paste", "mix")

_SHIFT = 1 / 16
_SMALLEST_WINDOW = 0.7
_PASTED_SHARE = 0.5
_MIXED_SHARE = 0.7
_PATCH_SIDES = (0.3, 0.7)


def crop(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image by up to a sixteenth of its size, and fill the gap by reflection."""
    count, _, height, width = images.shape
    down, across = (round(side * _SHIFT) for side in (height, width))
    padded = F.pad(images, (across, across, down, down), mode="reflect")
    top, left = (
        torch.randint(2 * reach + 1, (count,), generator=generator, device=images.device)
        for reach in (down, across)
    )
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def zoom(images: Tensor, generator: torch.Generator) -> Tensor:
    """Enlarge a random window of each image to fill it."""
    draws = torch.rand(2, len(images), 2, generator=generator, device=images.device)
    sides = 1 - (1 - _SMALLEST_WINDOW) * draws[0]
    centres = (1 - sides) * (2 * draws[1] - 1)
    windows = torch.cat([sides.diag_embed(), centres[:, :, None]], dim=2)
    grid = F.affine_grid(windows, list(images.shape), align_corners=False)
    # Anything but pixels is a map of positions, which must not be blended.
    mode = "bilinear" if images.dtype == torch.uint8 else "nearest"
    enlarged = F.grid_sample(images.float(), grid, mode, "border", align_corners=False)
    return enlarged.round_().to(images.dtype)


def flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Mirror half of the images."""
    mirrored = _uniform(images, generator) < 0.5
    return torch.where(mirrored, images.flip(3), images)


def paste(images: Tensor, donors: Tensor, generator: torch.Generator) -> Tensor:
    """Cover a random patch of half of the images with the same patch of a donor."""
    smallest, largest = _PATCH_SIDES
    sides = smallest + (largest - smallest) * _uniform(images, generator)
    covered = _patches(images, sides, _PASTED_SHARE, generator)
    rows = torch.arange(len(images), device=images.device) % len(donors)
    return torch.where(covered, donors[rows], images)


def mix(images: Tensor, targets: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """CutMix (Yun et al., 2019): a patch of another image brings its area's share of the target."""
    sides = _PATCH_SIDES[1] * _uniform(images, generator).sqrt()
    covered = _patches(images, sides, _MIXED_SHARE, generator)
    rows = torch.randperm(len(images), generator=generator, device=images.device)
    areas = covered.flatten(1).float().mean(1, keepdim=True)
    return torch.where(covered, images[rows], images), targets.lerp(targets[rows], areas)


def _patches(images: Tensor, sides: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """A mask that has, for a `share` of the images, a patch with `sides` of their size."""

    def span(length: int) -> Tensor:
        start = (1 - sides) * _uniform(images, generator)
        centres = (torch.arange(length, device=images.device) + 0.5) / length
        return (start <= centres) & (centres < start + sides)

    height, width = images.shape[2:]
    return span(height).mT & span(width) & (_uniform(images, generator) < share)


def _uniform(images: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, generator=generator, device=images.device)
