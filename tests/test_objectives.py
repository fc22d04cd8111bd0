"""Each objective against its equation, on linear models, whose worst case is known."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F

from derpll import objectives
from derpll.attacks import PGD, Threat
from derpll.objectives import Batch, Student, divergence
from derpll.runtime import derive_generator

random = derive_generator(0)
WEIGHTS, OLD_WEIGHTS = torch.randn(4, 9, generator=random), torch.randn(2, 9, generator=random)
IMAGES = 0.2 + 0.6 * torch.rand(10, 1, 3, 3, generator=random)
LABELS = torch.tensor([2, 3, 2, 3, 2, 3, 0, 1, 0, 1])
SHARES = torch.tensor([0.2, 0.2, 0.3, 0.3])
BATCH = Batch(IMAGES[:6], LABELS[:6], IMAGES[6:], LABELS[6:], SHARES.log())


def linear(weights):
    return lambda images: images.flatten(1) @ weights.T


def student(weights=WEIGHTS, eps=0.0):
    pgd = PGD.with_steps(Threat(eps), 10)
    return Student(linear(weights), linear(weights.detach()), pgd, derive_generator(1))


def kl(teacher_logits, student_logits):
    return kl_divergence(Categorical(logits=teacher_logits), Categorical(logits=student_logits))


def test_adversarial_cross_entropy_reaches_the_closed_form():
    labels, weights = LABELS % 2, WEIGHTS[:2]
    batch = Batch(IMAGES[:6], labels[:6], IMAGES[6:], labels[6:], SHARES[:2].log())
    gaps = weights[labels] - weights[1 - labels]
    worst_margins = (gaps * IMAGES.flatten(1)).sum(1) - 0.1 * gaps.abs().sum(1)
    losses = objectives.adversarial(batch, student(weights, eps=0.1), None)
    torch.testing.assert_close(losses, {"label": F.softplus(-worst_margins).mean()})


def test_calibrated_weights_classes_by_their_share_and_distils_on_every_image():
    logits, old = linear(WEIGHTS)(IMAGES), linear(OLD_WEIGHTS)(IMAGES)
    odds = SHARES * logits.exp()
    expected = {
        "label": -(odds[range(10), LABELS] / odds.sum(1)).log().mean(),
        "distillation": 4 * kl(old / 2, logits[:, :2] / 2).mean(),
    }
    torch.testing.assert_close(
        objectives.calibrated(BATCH, student(), linear(OLD_WEIGHTS)), expected
    )


def test_derpll_labels_the_batch_and_distils_twice_on_the_memory():
    logits, old = linear(WEIGHTS)(IMAGES), linear(OLD_WEIGHTS)(IMAGES)
    expected = {
        "label": F.cross_entropy(logits[:6], LABELS[:6]),
        "distillation": 2 * kl(old[6:], logits[6:, :2]).mean(),
    }
    torch.testing.assert_close(objectives.derpll(BATCH, student(), linear(OLD_WEIGHTS)), expected)


def test_the_attack_on_the_divergence_escapes_a_point_where_the_models_agree():
    images = torch.full((4, 1, 3, 3), 0.5)
    tilt = torch.zeros(4, 9)
    tilt[0, :2] = torch.tensor([1.0, -1.0])
    batch = Batch(images, LABELS[:4], images, LABELS[6:], SHARES.log())
    losses = objectives.derpll(batch, student(tilt, eps=0.1), linear(torch.zeros(2, 9)))
    torch.testing.assert_close(losses["distillation"], kl(torch.zeros(2), torch.tensor([0.2, 0.0])))


@pytest.mark.parametrize("objective", [objectives.calibrated, objectives.derpll])
def test_the_distillation_gradient_matches_finite_differences(objective):
    batch = Batch(IMAGES[:6].double(), LABELS[:6], IMAGES[6:].double(), LABELS[6:], SHARES.log())

    def term(weights):
        return objective(batch, student(weights), linear(OLD_WEIGHTS.double()))["distillation"]

    weights = WEIGHTS.double().requires_grad_()
    assert torch.autograd.gradcheck(term, weights)
    assert torch.autograd.grad(term(weights), weights)[0][:2].abs().min() > 0


@pytest.mark.parametrize("scale", [1.0, 1e4])
@pytest.mark.parametrize("sign", [1, -1], ids=["equal", "opposed"])
def test_the_divergence_is_finite_for_equal_and_saturated_logits(scale, sign):
    teacher = (scale * linear(WEIGHTS)(IMAGES)).requires_grad_()
    logits = (sign * teacher.detach()).requires_grad_()
    value = divergence(teacher, logits).sum()
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(value, [teacher, logits])
    )
    assert value == 0 if sign == 1 else 0 < value < torch.inf


def test_flair_takes_old_targets_from_the_teacher_and_matches_its_change_under_attack():
    attacked, teacher = student(eps=0.1), linear(OLD_WEIGHTS)
    points = student(eps=0.1).attack_labels(IMAGES, LABELS)
    chances = linear(WEIGHTS)(points).sigmoid()
    targets = torch.cat([teacher(IMAGES).sigmoid(), F.one_hot(LABELS)[:, 2:]], dim=1)
    errors = -(targets * chances.log() + (1 - targets) * (1 - chances).log())
    change = (points - IMAGES).flatten(1)
    expected = {
        "label": 2 * (errors[:, 2:].mean() / 2 + 2 * errors[:, :2].mean() / 2),
        "distillation": 2 * kl(change @ OLD_WEIGHTS.T, change @ WEIGHTS[:2].T).mean(),
    }
    torch.testing.assert_close(objectives.flair(BATCH, attacked, teacher), expected)


def test_dark_replay_matches_only_the_logits_that_an_image_was_stored_with():
    kept = torch.tensor([[1.0, 2.0], [3.0, torch.nan], [0.0, 1.0], [-1.0, torch.nan]])
    weights = WEIGHTS.clone().requires_grad_()
    losses = objectives.dark_replay(replace(BATCH, memory_logits=kept), student(weights), None)
    drift = (linear(WEIGHTS)(IMAGES)[6:, :2] - kept).square().nanmean()
    torch.testing.assert_close(losses["distillation"], drift)
    assert torch.autograd.grad(losses["distillation"], weights)[0].isfinite().all()


def test_an_attack_goes_on_from_the_offsets_and_leaves_its_own():
    labels, weights, offsets = LABELS % 2, WEIGHTS[:2], torch.zeros(6, 1, 3, 3)
    short = replace(student(weights), pgd=PGD(Threat(0.1), 1, 0.04), offsets=offsets)
    worst = (weights[1 - labels] - weights[labels]).sign().view_as(IMAGES)[:6]
    for reach in (0.04, 0.08, 0.1):
        short.attack_labels(IMAGES, labels)
        torch.testing.assert_close(offsets, reach * worst)
