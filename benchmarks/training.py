"""ResNet-18 PGD-10 training: derpll beside torchattacks in a plain loop, in alternating rounds.

Both sides do the same work: the same network, batches of 128 CIFAR-sized images, ten attack steps
of 2/255 within 8/255, and one SGD step. derpll's time also covers its augmentation and its set-up.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torchattacks
from torch.nn import functional as F

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.events import EpochEnded, Event
from derpll.learner import Learner
from derpll.runtime import Runtime

TARGET = 2.3
RECIPE = Recipe(
    method="finetune",
    backbone="resnet18",
    attack_steps=10,
    epochs=1,
    lr=0.01,
    augment=("crop", "flip"),
)


def ours(task: ImageSet, runtime: Runtime) -> float:
    """Seconds to the end of the epoch. Only so short a task has work after that."""
    learner, moments = Learner.create(task.image_shape, RECIPE, runtime), [time.perf_counter()]

    def mark(event: Event) -> None:
        if isinstance(event, EpochEnded):
            moments.append(time.perf_counter())

    learner.learn(task, mark)
    return moments[1] - moments[0]


def peer(task: ImageSet, runtime: Runtime) -> float:
    model = Learner.create(task.image_shape, RECIPE, runtime).model
    model.add_task(task.classes)
    model.to(runtime.device).train()
    optimizer = torch.optim.SGD(model.parameters(), RECIPE.lr, momentum=0.9, weight_decay=5e-4)
    attack = torchattacks.PGD(model, RECIPE.eps, alpha=2 / 255, steps=RECIPE.attack_steps)
    start = time.perf_counter()
    for rows in torch.arange(len(task)).split(RECIPE.batch_size):
        images = task.images[rows].to(runtime.device) / 255
        labels = task.labels[rows].to(runtime.device)
        loss = F.cross_entropy(model(attack(images, labels)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    runtime.wait()
    return time.perf_counter() - start


def images_a_second(side: Callable[..., float], steps: int, runtime: Runtime) -> float:
    count = steps * RECIPE.batch_size
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return count / side(ImageSet(images, torch.arange(count) % 10, tuple(range(10))), runtime)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in a round; default: 2, or 100 on a GPU")
    arguments = parser.parse_args()
    runtime = Runtime.select()
    steps = arguments.steps or (2 if runtime.device.type == "cpu" else 100)
    print(runtime.describe())
    for side in (ours, peer):
        images_a_second(side, 1, runtime)  # Warms the kernels up.
    ratios = []
    for _ in range(arguments.rounds):
        fast, plain = (images_a_second(side, steps, runtime) for side in (ours, peer))
        ratios.append(fast / plain)
        print(f"derpll {fast:.1f}, torchattacks {plain:.1f} images a second: {ratios[-1]:.2f}x")
    ratio = statistics.median(ratios)
    print(f"median {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); target {TARGET}x")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
