"""PGD-20 evaluation of a trained robust ResNet-18: derpll beside torchattacks, by turns.

An image leaves derpll's batch once it is broken, so a weak model would flatter it. The network
learns four of CIFAR-10's classes, on which a short training is as robust as a long one on all ten.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torchattacks
from torch import Tensor, nn

import derpll
from derpll.data import ImageSet, open_dataset
from derpll.evaluation import stratified
from derpll.runtime import Runtime

TARGET = 4.0
EPS = 8 / 255
CLASSES = ["automobile", "frog", "horse", "ship"]


def trained(train: ImageSet, directory: str) -> nn.Module:
    """Trained on the first call only."""
    names = [train.classes[label] for label in train.labels]
    recipe = {"epochs": 1, "lr": 1e-3, "augment": "flip", "first_averaging": 0.1}
    keeping = {"memory": 1, "holdout": 0, "selector": "random"}
    derpll.learn(directory, train.images, names, backbone="resnet18", eps=EPS, **recipe, **keeping)
    return derpll.load(directory)


def ours(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return derpll.evaluate(model, images, labels, eps=EPS, attack="pgd", quiet=True).robust


def peer(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    attack, right = torchattacks.PGD(model, EPS, alpha=EPS / 4, steps=20), 0
    for batch, truth in zip(images.split(128), labels.split(128), strict=True):
        attacked = attack(batch, truth)
        with torch.no_grad():
            right += int((model(attacked).argmax(1) == truth).sum())
    return right / len(labels)


def timed(side: Callable[..., float], *arguments: object) -> tuple[float, float]:
    start = time.perf_counter()
    return 100 * side(*arguments), time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--model", default="runs/resnet18", help="where the network is kept")
    parser.add_argument("--images", type=int, default=256, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    dataset, runtime = open_dataset("cifar10", arguments.data_dir), Runtime.select()
    model = trained(dataset.train.only(CLASSES), arguments.model).to(runtime.device)
    test, ratios = dataset.test.only(CLASSES), []
    print(runtime.describe())
    for seed in range(arguments.rounds):
        torch.manual_seed(seed)
        rows = stratified(arguments.images, seed, test.labels)
        batch = test.images[rows].to(runtime.device) / 255, test.labels[rows].to(runtime.device)
        (robust, fast), (theirs, slow) = (timed(side, model, *batch) for side in (ours, peer))
        ratios.append(slow / fast)
        print(
            f"derpll {robust:.1f}% in {fast:.1f} s, torchattacks {theirs:.1f}% in {slow:.1f} s: "
            f"{ratios[-1]:.2f}x"
        )
    ratio = statistics.median(ratios)
    print(f"median {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); target {TARGET}x")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
