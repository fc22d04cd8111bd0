"""The training attack on a robust ResNet-18, in each precision, from the same starting points.

That attack is all that int8 changes. The fp32 model scores the points that it ends on.
"""

import argparse
import sys

from evaluation import CLASSES, trained
from torch.nn import functional as F

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.data import open_dataset
from derpll.evaluation import stratified
from derpll.runtime import Runtime, derive_generator

MOST_POINTS_WEAKER = 0.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--model", default="runs/resnet18", help="where the network is kept")
    parser.add_argument("--images", type=int, default=256)
    arguments = parser.parse_args()
    dataset, fastest = open_dataset("cifar10", arguments.data_dir), Runtime.select(attack_steps=10)
    model = trained(dataset.train.only(CLASSES), arguments.model).to(fastest.device)
    test = dataset.test.only(CLASSES)
    test = test.take(stratified(arguments.images, 0, test.labels))
    plain, labels = Runtime.select(precision="fp32"), test.labels.to(fastest.device)
    images, found = fastest.pixels(test.images), []
    for runtime in (fastest, plain):
        loss = cross_entropy(runtime.freeze(model, for_training=True), labels)
        noise = derive_generator(0, device=runtime.device)
        logits = plain.freeze(model)(PGD.with_steps(Threat(8 / 255), 10)(loss, images, noise))
        found.append(100 * (logits.argmax(1) == labels).float().mean().item())
        print(
            f"{runtime.precision}: {found[-1]:.1f}% right under PGD-10, with a loss of "
            f"{F.cross_entropy(logits, labels):.4f}"
        )
    return int(found[0] > found[1] + MOST_POINTS_WEAKER)


if __name__ == "__main__":
    sys.exit(main())
