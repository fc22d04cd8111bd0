"""Each selector's time and memory on two pools, beside the time that `quick` trains on the first.

The pools are CIFAR-10's first two classes, 5,000 images each, and ten shifted copies of those.
Each measurement has its own process, so that its peak memory is its own. Linux only.
"""

import argparse
import multiprocessing
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from derpll.config.resolve import resolve
from derpll.data import ImageSet, open_dataset
from derpll.data.augment import crop
from derpll.learner import Learner
from derpll.models import Classifier
from derpll.runtime import Runtime, derive_generator
from derpll.selection import SELECTORS, Pool, choose_from

MOST_OF_TRAINING = 0.25
COPIES = 10
# Linear growth, with room for noise in the timings.
MOST_GROWTH = 1.3 * COPIES
QUICK = {"preset": "quick", "augment": "crop,flip"}


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def measure(selector: str, model: Classifier, task: ImageSet) -> tuple[float, float]:
    recipe = resolve(QUICK | {"selector": selector})
    pool = Pool(task.images, task.labels, model, Runtime.select(), derive_generator(0), recipe)
    task.images.max()  # Brings the images into this process.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start, held = time.perf_counter(), megabytes("VmRSS")
    choose_from(pool)
    return time.perf_counter() - start, megabytes("VmHWM") - held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    images = open_dataset("cifar10", parser.parse_args().data_dir).train
    small = images.only(images.classes[:2])
    shifted = crop(small.images.repeat(COPIES, 1, 1, 1), derive_generator(0))
    large = replace(small, images=shifted, labels=small.labels.repeat(COPIES))
    # A first task, which has no replay and no teacher, is the shortest.
    recipe = resolve(QUICK | {"selector": "random"})
    learner = Learner.create(small.image_shape, recipe, Runtime.select())
    start = time.perf_counter()
    learner.learn(small)
    training = time.perf_counter() - start
    print(f"training: {training:.1f} s")
    print("selector          5,000 a class  of training    50,000 a class  growth in time")
    missed = False
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as workers:
        for name in SELECTORS:
            (seconds, memory), (more_seconds, more_memory) = (
                workers.apply(measure, (name, learner.model, task)) for task in (small, large)
            )
            share, growth = seconds / training, more_seconds / seconds
            print(
                f"{name:15} {seconds:5.1f} s {memory:4.0f} MB {share:12.0%} "
                f"{more_seconds:7.1f} s {more_memory:4.0f} MB {growth:14.1f}x",
                flush=True,
            )
            missed |= share > MOST_OF_TRAINING or growth > MOST_GROWTH
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
