"""Random streams that depend on nothing but their key, so that a resumed run repeats exactly."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """The generator for a key such as (seed, task, epoch, purpose)."""
    return torch.Generator(device).manual_seed(_hash(key))


@contextmanager
def seeded(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which new layers and dropout draw from, then restore them."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(_hash(key))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(_hash(key))
        yield


def _hash(key: tuple[int | str, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8])
