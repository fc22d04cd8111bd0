"""Time to equal robust accuracy on CIFAR-10's five tasks, against replay built from torchattacks.

Both have the small network and 100 raw images of each class. The peer has PGD-10, random selection,
and derpll's crops, flips, batches and schedule. derpll gets the fewest epochs with which it is as
robust, class-incrementally under PGD-20 on held-out training images. Scoring is not timed.
"""

import argparse
import itertools
import math
import sys
import time

import torch
import torchattacks
from torch import nn
from torch.nn import functional as F

import derpll
from derpll.config import Settings
from derpll.data import open_dataset
from derpll.data.augment import crop, flip
from derpll.experiments.stream import Stream, plan
from derpll.learner import Learner
from derpll.memory import ranks_in_class
from derpll.runtime import Runtime, derive_generator
from derpll.training.optimizers import create_optimizer, one_cycle

TARGET = 10


def ours(settings: Settings, stream: Stream) -> nn.Module:
    learner = Learner.create(stream.train.image_shape, settings, Runtime.select())
    for classes in stream.tasks:
        learner.learn(stream.train.only(classes))
    return learner.model


def peer(settings: Settings, stream: Stream) -> nn.Module:
    runtime, random = Runtime.select(), derive_generator(settings.seed)
    model = Learner.create(stream.train.image_shape, settings, runtime).model
    attack = torchattacks.PGD(model.to(runtime.device), settings.eps, settings.eps / 4, steps=10)
    kept_images, kept_labels = stream.train.images[:0], stream.train.labels[:0]
    for classes in stream.tasks:
        model.add_task(classes)
        task = stream.train.only(classes).relabelled(model.classes)
        optimizer = create_optimizer(model.train(), settings)
        orders = [torch.randperm(len(task), generator=random) for _ in range(settings.epochs)]
        batches = torch.cat(orders).split(settings.batch_size)
        for step, rows in enumerate(batches):
            recalled = torch.randperm(len(kept_labels), generator=random)[: settings.replay_size]
            images = flip(
                crop(torch.cat([task.images[rows], kept_images[recalled]]), random), random
            )
            labels = torch.cat([task.labels[rows], kept_labels[recalled]]).to(runtime.device)
            optimizer.param_groups[0]["lr"] = settings.lr * one_cycle((step + 0.5) / len(batches))
            optimizer.zero_grad()
            perturbed = attack(images.contiguous().to(runtime.device) / 255, labels)
            F.cross_entropy(model(perturbed), labels).backward()
            optimizer.step()
        chosen = orders[0][ranks_in_class(task.labels[orders[0]]) < settings.memory]
        kept_images = torch.cat([kept_images, task.images[chosen]])
        kept_labels = torch.cat([kept_labels, task.labels[chosen]])
    return model.eval()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--peer-epochs", type=int, nargs="+", default=[1, 3])
    arguments = parser.parse_args()
    dataset = open_dataset("cifar10", arguments.data_dir)

    def measure(side: str, epochs: int) -> tuple[float, float]:
        # Over an epoch or two, the default selector would take longer than the training.
        asked = Settings(
            dataset="cifar10", selector="kernel-herding", epochs=epochs, validation=0.1
        )
        settings, stream = plan(asked, dataset)
        start = time.perf_counter()
        model = {"derpll": ours, "peer": peer}[side](settings, stream)
        seconds, scored = time.perf_counter() - start, stream.scored.only(model.classes)
        score = derpll.evaluate(model, scored.images / 255, scored.labels, attack="pgd", quiet=True)
        print(
            f"{side}, {epochs} epochs: {seconds:.0f} s, {score.clean:.1%} clean, "
            f"{score.robust:.1%} under PGD-20, on {len(scored):,} images",
            flush=True,
        )
        return seconds, score.robust

    epochs, (seconds, robust), ratio = itertools.count(1), (math.inf, -1.0), 0.0
    for their_seconds, theirs in sorted(
        (measure("peer", count) for count in arguments.peer_epochs), key=lambda found: found[1]
    ):
        while robust < theirs and (count := next(epochs)) <= Settings.epochs:
            seconds, robust = measure("derpll", count)
        ratio = their_seconds / seconds if robust >= theirs else 0.0
        print(f"To {theirs:.1%}: {ratio:.1f} times sooner (target {TARGET}, at the peer's best)")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
