"""Reading photos beside a plain Pillow loop, `learn` on ten times the images, and `predict`.

Each is a ratio within this run. The images are made here. Linux only.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from derpll.config.resolve import usual_size
from derpll.data.reading import read
from derpll.data.sources import list_path
from derpll.events import ignore

LEAST_SPEED_UP = 3
COUNTS = (20_000, 200_000)
# Linear growth, with room for noise in the timings.
MOST_GROWTH = 12
# Of what the larger folder's decoded images add, the share that the peak memory may add.
MOST_HELD = 0.5
MOST_SECONDS_BEYOND_TORCH = 1.0
CLASSES = 10
SIDE = 64


def write_photos(root: Path, count: int, size: tuple[int, int], grain: int) -> None:
    """Smooth colour under fine noise, which compresses about as a photo does."""
    random = np.random.default_rng(0)
    noise = random.integers(0, grain, (size[1], size[0], 1), dtype=np.uint8)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 255 - grain, (6, 8, 3), dtype=np.uint8))
        path = root / str(index % CLASSES) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(coarse.resize(size)) + noise).save(path, quality=90)


def command(*arguments: object) -> tuple[float, float]:
    """Its seconds and its peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def reading_is_fast(root: Path) -> bool:
    write_photos(root, 40, (4000, 3000), grain=20)
    files, shape = list(root.glob("*/*")), (3, *[usual_size("small")] * 2)
    start = time.perf_counter()
    for file in files:
        Image.open(file).convert("RGB").resize(shape[1:])
    middle = time.perf_counter()
    read([list_path(root, frozenset(), ignore)["train"]], shape, (), False, ignore)
    plain, ours = middle - start, time.perf_counter() - middle
    megabytes = files[0].stat().st_size / 1e6
    print(
        f"12-megapixel JPEGs of {megabytes:.1f} MB: {len(files) / ours:.0f} a second, "
        f"{plain / ours:.1f} times the plain loop (target {LEAST_SPEED_UP})"
    )
    return plain / ours >= LEAST_SPEED_UP


def learning_scales(root: Path) -> bool:
    costs = []
    for count in COUNTS:
        images, model = root / f"images-{count}", root / f"model-{count}"
        write_photos(images, count, (SIDE, SIDE), grain=20)
        flags = f"--image-size={SIDE}", "--epochs=1", "--memory=130", "--quiet"
        costs.append(command("-m", "derpll", "learn", model, images, *flags))
        decoded = count * 3 * SIDE**2 / 1e6
        print(
            f"learn, {count:,} images ({decoded:,.0f} MB decoded), one epoch: "
            f"{costs[-1][0]:.0f} s, {costs[-1][1]:,.0f} MB at the peak",
            flush=True,
        )
    (seconds, peak), (more_seconds, higher_peak) = costs
    held = (higher_peak - peak) / (decoded * (1 - COUNTS[0] / COUNTS[1]))
    print(f"{more_seconds / seconds:.1f} times as long; memory grows by {held:.0%} of the images")
    return more_seconds / seconds <= MOST_GROWTH and held <= MOST_HELD


def predicting_starts_fast(model: Path, images: Path) -> bool:
    def least(*arguments: object) -> float:
        return min(command(*arguments)[0] for _ in range(5))

    predict = "-m", "derpll", "predict", model
    beyond = least(*predict, images / "0/0.jpg") - least("-c", "import torch")
    print(f"predict, one image: {beyond:.2f} s beyond importing torch")
    for folder in (images / "0", images):
        count, (seconds, peak) = len(list(folder.rglob("*.jpg"))), command(*predict, folder)
        print(f"predict, {count:,} images: {seconds:.1f} s, {peak:,.0f} MB at the peak")
    return beyond < MOST_SECONDS_BEYOND_TORCH


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        root, count = Path(name), COUNTS[0]
        met = [
            reading_is_fast(root / "photos"),
            learning_scales(root),
            predicting_starts_fast(root / f"model-{count}", root / f"images-{count}"),
        ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
