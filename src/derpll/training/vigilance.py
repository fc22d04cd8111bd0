"""Checks that the attack in training still does its job."""

from torch import Tensor, nn
from torch.nn import functional as F

from derpll.attacks import PGD, cross_entropy
from derpll.runtime import Runtime, derive_generator

RESCUE_STEPS = 10
"""The attack that checks a shorter one, and takes over if that has collapsed."""
STEPS_BETWEEN_LOOKS = 64

# A sound model loses a few points to the longer attack, and a collapsed one nearly all.
_LEAST_GAP, _MOST_KEPT = 0.2, 0.5

_COMPARED_IMAGES, _COMPARED_STEPS = 16, 3
_LEAST_STRENGTH = 0.95


def collapse(
    model: nn.Module, pgd: PGD, runtime: Runtime, images: Tensor, labels: Tensor
) -> tuple[float, float] | None:
    """If the model has learned to dodge `pgd` alone: its accuracy under that, and under PGD-10."""
    frozen = runtime.freeze(model)
    loss, noise = cross_entropy(frozen, labels), derive_generator(0, device=runtime.device)
    usual, checked = (
        (frozen(attack(loss, images, noise)).argmax(1) == labels).float().mean().item()
        for attack in (pgd, PGD.with_steps(pgd.threat, RESCUE_STEPS))
    )
    has_collapsed = checked <= min(usual - _LEAST_GAP, usual * _MOST_KEPT)
    return (usual, checked) if has_collapsed else None


def as_strong_as_plain(
    model: nn.Module, pgd: PGD, runtime: Runtime, images: Tensor, labels: Tensor
) -> Runtime:
    """`runtime`, but without int8 if an attack in int8 raises the loss less than one in fp32."""
    if runtime.precision != "int8":
        return runtime
    images, labels = images[:_COMPARED_IMAGES], labels[:_COMPARED_IMAGES]
    plain = Runtime(runtime.device).freeze(model)
    attack = PGD.with_steps(pgd.threat, min(pgd.steps, _COMPARED_STEPS))
    clean = F.cross_entropy(plain(images), labels)
    fast, exact = (
        F.cross_entropy(
            plain(attack(cross_entropy(f, labels), images, derive_generator(0))), labels
        )
        for f in (runtime.freeze(model, for_training=True), plain)
    )
    is_weaker = exact > clean and not fast - clean >= _LEAST_STRENGTH * (exact - clean)
    return runtime.without_int8() if is_weaker else runtime
