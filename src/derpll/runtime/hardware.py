"""The device and the precision, chosen from the hardware and never from a timing."""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from derpll.errors import InputError, choose, unknown
from derpll.runtime.frozen import FrozenCopy, precision

_PRECISIONS = {"auto": None, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    """In bf16, the tuned path: mixed precision, channels-last, and folded copies for attacks.

    In fp32, the plain path, which does none of that.
    """

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> Self:
        found = _find_device(device)
        dtype = choose("precision", precision, _PRECISIONS)
        return cls(found, dtype or (torch.bfloat16 if _has_fast_bf16(found) else torch.float32))

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.dtype == torch.bfloat16 else torch.contiguous_format

    def describe(self) -> dict[str, str | int]:
        is_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if is_gpu else self.device.type,
            "precision": self.precision,
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
        }

    def suited_to(self, model: nn.Module, image_shape: Sequence[int]) -> Self:
        """This runtime, or the plain one for a model that cannot take the tuned path.

        A user's network may call `view` on a feature map, which channels-last does not allow.
        """
        try:
            self.freeze(deepcopy(model).to(self.device))(self.pixels(torch.zeros(2, *image_shape)))
        except RuntimeError:
            return type(self)(self.device, torch.float32)
        return self

    def place(self, model: nn.Module) -> None:
        model.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def pixels(self, images: Tensor) -> Tensor:
        """Images, uint8 or in [0, 1], as fp32 in [0, 1] on the device."""
        placed = images.to(self.device).to(torch.float32, memory_format=self.layout, copy=True)
        return placed.div_(255) if images.dtype == torch.uint8 else placed

    def forward(self, model: nn.Module, images: Tensor) -> Tensor:
        with precision(self.device, self.dtype):
            return model(images).float()

    def freeze(self, model: nn.Module) -> FrozenCopy:
        return FrozenCopy(model, self.dtype, self.layout)

    def wait(self) -> None:
        """Return once the device has done all that it was given."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Set aside the caller's autograd mode, autocast and random state until the work is done.

        cuDNN is held to repeatable kernels, and to true fp32 where fp32 is asked for.
        """
        gpus = [self.device] if self.device.type == "cuda" else []
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            precision(self.device, torch.float32),
            torch.random.fork_rng(gpus),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        ):
            yield


def images_per_pass(image_shape: Sequence[int], device: torch.device) -> int:
    """How many images to score or attack at once: memory stays the same at any image size."""
    pixels = 2**20 if device.type == "cuda" else 2**18
    return max(1, pixels // math.prod(image_shape[-2:]))


def _find_device(name: str) -> torch.device:
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, colon, index = name.partition(":")
    if kind not in present or (colon and not index.isdecimal()):
        raise unknown("device", name, ["auto", *present])
    if int(index or 0) >= present[kind]:
        raise InputError(f"PyTorch finds no device {name!r} on this machine. Use --device cpu.")
    return torch.device(kind, int(index)) if colon else torch.device(kind)


def _has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 natively. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = not limit.startswith(("SSE", "AVX")) or any(
        name in limit for name in ("BF16", "FP16", "AMX", "AVX10")
    )
    return allowed and torch.cpu._is_avx512_bf16_supported()
