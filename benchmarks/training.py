"""PGD-10 training: derpll beside its peers, in interleaved rounds, each in a new process.

Every side takes the same network, batches of 128, ten attack steps of 2/255 within 8/255, and one
SGD step. derpll also augments. Steps that warm the kernels up are not timed.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from sides import SIDES
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.models import build
from derpll.runtime import Runtime

ATTACK_STEPS = 10


class Work(NamedTuple):
    """The targets are ratios to the faster untuned peer, and to the tuned one."""

    backbone: str
    size: int
    cpu_steps: int
    target: float
    tuned_target: float = 1


WORKS = {
    "resnet18": Work("resnet18", 32, 1, 4, 2),
    "small": Work("small", 32, 12, 3),
    "timm": Work("timm/resnet18.a1_in1k", 96, 1, 3),
}


def measure(side: str, work: Work) -> tuple[float, float]:
    """Images a second, and the peak memory in GB: the GPU's, or else the process's."""
    is_gpu = Runtime.select().device.type == "cuda"
    warm_up, steps = (5, 100) if is_gpu else (1, work.cpu_steps * (3 if side == "derpll" else 1))
    recipe = Recipe(
        method="finetune",
        backbone=work.backbone,
        attack_steps=ATTACK_STEPS,
        epochs=1,
        lr=0.01,
        augment=("crop", "flip"),
    )
    count = (warm_up + steps) * recipe.batch_size
    images = torch.randint(256, (count, 3, work.size, work.size), dtype=torch.uint8)
    task = ImageSet(images, torch.arange(count) % 10, tuple(range(10)))
    speed = steps * recipe.batch_size / SIDES[side](task, recipe, warm_up)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return speed, (torch.cuda.max_memory_reserved() if is_gpu else resident) / 1e9


def share_of_peak(work: Work, speed: float) -> str:
    """An attack step is two passes' worth of multiplications, and the training step three.

    They are counted for direct convolutions, so Winograd's may pass 100%.
    """
    runtime, shape = Runtime.select(attack_steps=ATTACK_STEPS), (3, work.size, work.size)
    model = build(work.backbone, shape)
    with FlopCounterMode(display=False) as counter:
        model.trunk(torch.zeros(1, *shape))
    reached = counter.get_total_flops() * (2 * ATTACK_STEPS + 3) * speed
    side, in_int8 = 8192 if runtime.device.type == "cuda" else 2048, runtime.precision == "int8"
    matrix = torch.randn(side, side).to(runtime.device, torch.int8 if in_int8 else runtime.dtype)
    product = "torch._int_mm(m, m)" if in_int8 else "m @ m"
    timer = Timer(product, globals={"m": matrix}, num_threads=torch.get_num_threads())
    peak = 2 * side**3 / timer.blocked_autorange(min_run_time=1).median
    return f"{reached / peak:.0%} of the {peak / 1e12:.2f} TOP/s of a matmul in {runtime.precision}"


def compare(name: str, sides: list[str], rounds: int) -> bool:
    work, spawning = WORKS[name], multiprocessing.get_context("spawn")
    found: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        for _ in range(rounds):
            for side in sides:
                found[side].append(pool.submit(measure, side, work).result())
    ours, peaks = found.pop("derpll"), []
    speed, peak = statistics.median(s for s, _ in ours), max(memory for _, memory in ours)
    print(f"{name}: derpll {speed:.1f} images/s, {peak:.2f} GB; {share_of_peak(work, speed)}")
    is_met, in_fp32 = True, Runtime.select().dtype == torch.float32
    for side, theirs in found.items():
        ratios = [fast / slow for (fast, _), (slow, _) in zip(ours, theirs, strict=True)]
        ratio, tuned = statistics.median(ratios), side.startswith("tuned")
        target = 1 if in_fp32 else work.tuned_target if tuned else work.target
        peaks.append(max(memory for _, memory in theirs))
        print(
            f"  {ratio:.2f}x {side} ({min(ratios):.2f} to {max(ratios):.2f}; target {target}x), "
            f"which takes {peaks[-1]:.2f} GB"
        )
        is_met &= ratio >= target
    return is_met and peak <= min(peaks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="+", choices=list(SIDES)[1:], default=list(SIDES)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(Runtime.select(attack_steps=ATTACK_STEPS).describe())
    sides = ["derpll", *arguments.peers]
    met = [compare(name, sides, arguments.rounds) for name in arguments.work]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
