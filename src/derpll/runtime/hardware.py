"""The device and the precision, chosen from the hardware and never from a timing."""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from derpll.errors import InputError, unknown
from derpll.runtime import team
from derpll.runtime.allocator import reusing_memory
from derpll.runtime.folding import foldable_pairs
from derpll.runtime.frozen import FrozenCopy, arithmetic, precision

# What each path trains in. int8 is only for the attack within a step.
_DTYPES = {
    "int8": torch.bfloat16,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tuned32": torch.float32,
    "fp32": torch.float32,
}


@dataclass(frozen=True)
class Runtime:
    """`fp32` is the plain path. The others are tuned: channels-last, with folded copies."""

    device: torch.device
    precision: str = "fp32"

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto", attack_steps: int = 1) -> Self:
        """A single step of attack in training would not repay quantising the weights."""
        found = _find_device(device)
        native = _native_precision(found)
        has_int8 = found.type == "cpu" and native == "bf16"
        if precision == "auto":
            return cls(found, "int8" if has_int8 and attack_steps > 1 else native)
        if precision not in _DTYPES:
            raise unknown("precision", precision, ["auto", *_DTYPES])
        if precision == "int8" and not has_int8:
            raise InputError("int8 needs a CPU with AVX-512 bf16. Set precision to auto.")
        return cls(found, precision)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def is_tuned(self) -> bool:
        return self.precision != "fp32"

    def without_int8(self) -> Self:
        return replace(self, precision="bf16") if self.precision == "int8" else self

    @property
    def has_graphs(self) -> bool:
        return self.dtype != torch.float32 and self.device.type == "cuda"

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.is_tuned else torch.contiguous_format

    def describe(self) -> dict[str, str | int]:
        is_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if is_gpu else self.device.type,
            "precision": self.precision,
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
            "processes": team.headcount(),
        }

    def suited_to(self, model: nn.Module, image_shape: Sequence[int], asked: str) -> Self:
        """This runtime, or if `auto` was asked for, the fastest below it that the model can take.

        A user's network may call `view` on a feature map, which channels-last does not allow, or
        read the weights of a convolution, which int8 does not.
        """
        if not self.is_tuned:
            return self
        try:
            frozen = self.freeze(deepcopy(model).to(self.device), for_training=True)
            frozen(self.pixels(torch.zeros(2, *image_shape)))
        except (RuntimeError, AttributeError) as error:
            if asked != "auto":
                raise InputError(
                    f"The backbone fails in {self.precision}: {error} Set precision to auto."
                ) from error
            slower = self.without_int8() if self.precision == "int8" else type(self)(self.device)
            return slower.suited_to(model, image_shape, asked)
        return self

    def place(self, model: nn.Module) -> None:
        model.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def pixels(self, images: Tensor) -> Tensor:
        """Images, uint8 or in [0, 1], as fp32 in [0, 1] on the device."""
        placed = images.to(self.device).to(torch.float32, memory_format=self.layout, copy=True)
        return placed.div_(255) if images.dtype == torch.uint8 else placed

    def forward(self, model: nn.Module, images: Tensor) -> Tensor:
        with arithmetic(images, self.dtype, self.layout):
            return model(images).float()

    def freeze(self, model: Any, *, for_training: bool = False) -> FrozenCopy:
        """Of a model that knows its `image_shape`. Only an attack in training may use int8."""
        blank = torch.zeros(1, *model.image_shape, device=self.device)
        pairs = foldable_pairs(model, blank) if self.is_tuned else []
        in_int8 = for_training and self.precision == "int8"
        return FrozenCopy(model, self.dtype, self.layout, pairs, in_int8=in_int8)

    def stepping(self) -> AbstractContextManager[object]:
        """For work that repeats one step many times."""
        if self.device.type == "cuda":
            return torch.cuda.device(self.device)
        return reusing_memory()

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
    if colon and team.headcount() > 1:
        raise InputError(f"Under torchrun each process takes its own GPU. Use --device {kind}.")
    return torch.device(kind, int(index)) if colon else torch.device(kind)


def _native_precision(device: torch.device) -> str:
    """The fastest that the hardware multiplies natively. Emulated, 16 bits are slower than 32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type != "cpu":
        return "fp32"
    if _has_bf16():
        return "bf16"
    # Convolutions on x86 prefer channels-last in fp32 too.
    return "tuned32" if torch.backends.cpu.get_cpu_capability().startswith("AVX") else "fp32"


def _has_bf16() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = not limit.startswith(("SSE", "AVX")) or any(
        name in limit for name in ("BF16", "FP16", "AMX", "AVX10")
    )
    return (
        allowed and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    )
