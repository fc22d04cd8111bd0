"""derpll's PGD-20 beside that of torchattacks, Foolbox and ART, at equal settings, under each norm.

All take 20 steps of ε/4 from a random start, on the same images: first on the given models, then
on a linear one, whose robust accuracy is known exactly. It needs the `peers` extra.
"""

import argparse
import sys
from collections.abc import Callable

import foolbox
import numpy as np
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.nn import functional as F

import derpll
from derpll.attacks import Threat
from derpll.data import ImageSet, open_dataset
from derpll.evaluation import stratified

MOST_POINTS_WEAKER = 0.3
THREATS = Threat(8 / 255), Threat(0.5, "l2")
STEPS, BATCH = 20, 250

Peer = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


def by_torchattacks(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    kind = torchattacks.PGD if threat.norm == "linf" else torchattacks.PGDL2
    return kind(model, threat.eps, alpha=threat.eps / 4, steps=STEPS)(images, labels)


def by_foolbox(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    kind = foolbox.attacks.LinfPGD if threat.norm == "linf" else foolbox.attacks.L2PGD
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    return kind(rel_stepsize=0.25, steps=STEPS)(wrapped, images, labels, epsilons=threat.eps)[1]


def by_art(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    count, shape = model(images[:1]).shape[1], tuple(images.shape[1:])
    wrapped = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), shape, count, clip_values=(0, 1), device_type="cpu"
    )
    attack = ProjectedGradientDescent(
        wrapped,
        norm=np.inf if threat.norm == "linf" else 2,
        eps=threat.eps,
        eps_step=threat.eps / 4,
        max_iter=STEPS,
        num_random_init=1,
        batch_size=BATCH,
        verbose=False,
    )
    return torch.from_numpy(attack.generate(images.numpy(), F.one_hot(labels, count).numpy()))


PEERS: dict[str, Peer] = {"torchattacks": by_torchattacks, "Foolbox": by_foolbox, "ART": by_art}


def accuracy(peer: Peer, model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> float:
    """An image that is wrong when clean counts as broken, for every side."""
    torch.manual_seed(0)
    np.random.seed(0)
    right = 0
    for batch, truth in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        answers = (model(x).argmax(1) == truth for x in (batch, peer(model, batch, truth, threat)))
        right += int(torch.logical_and(*answers).sum())
    return 100 * right / len(labels)


def linear_model(train: ImageSet) -> nn.Sequential:
    """Ridge regression from the pixels to the labels."""
    pixels, targets = train.images.flatten(1) / 255, F.one_hot(train.labels).float()
    centred = pixels - pixels.mean(0)
    covariance = centred.T @ centred / len(pixels) + torch.eye(pixels.shape[1])
    weights = 10 * torch.linalg.solve(covariance, centred.T @ targets / len(pixels)).T
    layer = nn.Linear(*reversed(weights.shape))
    layer.load_state_dict({"weight": weights, "bias": -weights @ pixels.mean(0)})
    return nn.Sequential(nn.Flatten(), layer).eval()


@torch.no_grad()
def closed_form(model: nn.Sequential, images: Tensor, labels: Tensor, threat: Threat) -> float:
    """A lead falls by at most ε times the dual norm of its weights, if the ball is whole."""
    weights, logits = model[1].weight, model(images)
    dual = torch.cdist(weights, weights, p=1 if threat.norm == "linf" else 2)
    leads = logits.gather(1, labels[:, None]) - logits - threat.eps * dual[labels]
    return 100 * float((leads.scatter(1, labels[:, None], 1) > 0).all(1).float().mean())


def compare(
    name: str, model: nn.Module, images: Tensor, labels: Tensor, threat: Threat
) -> tuple[bool, float]:
    """Whether PGD-20 meets its target, and the strong figure."""
    ours = derpll.evaluate(model, images, labels, **vars(threat), quiet=True)
    theirs = {peer: accuracy(by, model, images, labels, threat) for peer, by in PEERS.items()}
    figures = {
        "clean": 100 * ours.clean,
        **theirs,
        "ours": 100 * ours.pgd20,
        "strong": 100 * ours.robust,
    }
    listed = ", ".join(f"{whose} {figure:.2f}" for whose, figure in figures.items())
    print(f"{name}, {threat.norm} {threat.eps:.4g}, {len(labels):,} images: {listed}", flush=True)
    return round(figures["ours"] - min(theirs.values()), 6) <= MOST_POINTS_WEAKER, figures["strong"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", help="models of the data set's classes")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--data-dir")
    parser.add_argument("--images", type=int, default=2000)
    arguments = parser.parse_args()
    dataset, met = open_dataset(arguments.dataset, arguments.data_dir), []
    test = dataset.test.take(stratified(arguments.images, 0, dataset.test.labels))
    for directory in arguments.directories:
        model = derpll.load(directory)
        known = test.only(model.classes)
        met += [compare(directory, model, known.images / 255, known.labels, t)[0] for t in THREATS]
    model = linear_model(dataset.train)
    # Away from 0 and 1, which would cut the ball.
    images = 0.1 + 0.8 * test.images / 255
    for threat in THREATS:
        is_met, strong = compare("linear", model, images, test.labels, threat)
        exact = closed_form(model, images, test.labels, threat)
        print(f"  the closed form is {exact:.2f}")
        met += [is_met, abs(strong - exact) < 100 / len(images) / 2]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
