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


def ours(task: ImageSet, runtime: Runtime) -> Callable[[], None]:
    learner = Learner.create(task.image_shape, RECIPE, runtime)
    return lambda: learner.learn(task)


def peer(task: ImageSet, runtime: Runtime) -> Callable[[], None]:
    model = Learner.create(task.image_shape, RECIPE, runtime).model
    model.add_task(task.classes)
    model.to(runtime.device).train()
    optimizer = torch.optim.SGD(model.parameters(), RECIPE.lr, momentum=0.9, weight_decay=5e-4)
    attack = torchattacks.PGD(model, RECIPE.eps, alpha=2 / 255, steps=RECIPE.attack_steps)

    def train() -> None:
        for rows in torch.arange(len(task)).split(RECIPE.batch_size):
            images = task.images[rows].to(runtime.device) / 255
            labels = task.labels[rows].to(runtime.device)
            loss = F.cross_entropy(model(attack(images, labels)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for a GPU.

    return train


def images_a_second(side: Callable[..., Callable[[], None]], steps: int, runtime: Runtime) -> float:
    count = steps * RECIPE.batch_size
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    train = side(ImageSet(images, torch.arange(count) % 10, tuple(range(10))), runtime)
    start = time.perf_counter()
    train()
    return count / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in a round; default: 3, or 100 on a GPU")
    arguments = parser.parse_args()
    runtime = Runtime.select()
    steps = arguments.steps or (3 if runtime.device.type == "cpu" else 100)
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
