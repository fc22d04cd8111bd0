"""Attacks in int8, against the convolutions and the attacks that they stand for."""

from dataclasses import replace

import pytest
import torch
from conftest import PLAIN, RECIPE, TUNED, same_tensors
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.events import EpochEnded
from derpll.learner import Learner
from derpll.runtime import derive_generator, quantised, seeded
from derpll.runtime.quantised import Int8Convolution

INT8 = replace(TUNED, precision="int8")

pytestmark = pytest.mark.bf16


@given(
    channels=st.sampled_from([3, 32]),
    size=st.integers(2, 7),
    stride=st.integers(1, 4),
    padding=st.integers(0, 3),
    sides=st.tuples(st.integers(7, 12), st.integers(7, 12)),
    is_signed=st.booleans(),
)
def test_outputs_and_input_gradients_are_the_convolutions(
    channels, size, stride, padding, sides, is_signed
):
    with seeded(0):
        conv = nn.Conv2d(channels, 32, size, stride, min(padding, size - 1)).requires_grad_(False)
        inputs = (torch.rand(2, channels, *sides) - is_signed / 2).requires_grad_()
        exact = conv(inputs)
        weights = torch.randn_like(exact)
    outputs = Int8Convolution(conv)(inputs)
    assert (outputs - exact).norm() < 0.02 * exact.norm()
    found, wanted = (torch.autograd.grad((y * weights).sum(), inputs)[0] for y in (outputs, exact))
    assert (found - wanted).norm() < 0.025 * wanted.norm()


def test_an_image_keeps_its_gradient_beside_one_whose_gradient_is_far_larger(trained, unseen):
    images = unseen[0][:2].clone().requires_grad_()
    found, wanted = (
        torch.autograd.grad(network(images)[:, 0] @ torch.tensor([1, 1e-9]), images)[0]
        for network in (INT8.freeze(trained.model, for_training=True), trained.model)
    )
    assert (found[1] - wanted[1]).norm() < 0.15 * wanted[1].norm()


def test_the_attack_raises_the_loss_as_far_as_one_in_fp32(trained, unseen):
    images, labels = unseen
    pgd, model = PGD.with_steps(Threat(16 / 255), 10), trained.model
    clean, fast, plain = (
        F.cross_entropy(model(points), labels).item()
        for points in [images]
        + [
            pgd(cross_entropy(each.freeze(model, for_training=True), labels), images, random)
            for each, random in ((INT8, derive_generator(0)), (PLAIN, derive_generator(0)))
        ]
    )
    assert fast - clean == pytest.approx(plain - clean, rel=0.01)


def learn(sample, checkpoint=None):
    learner = Learner.create((1, 28, 28), replace(RECIPE, attack_steps=2, epochs=3), INT8)
    events = []
    learner.learn(sample.train.only(["Dress", "Coat"]), events.append, checkpoint)
    return learner, [event.precision for event in events if isinstance(event, EpochEnded)]


def test_training_in_int8_repeats(sample):
    (first, paths), (second, _) = learn(sample), learn(sample)
    assert paths == ["int8"] * 3
    assert same_tensors(first.model.state_dict(), second.model.state_dict())


def test_int8_steps_aside_where_its_attack_is_weaker(sample, monkeypatch):
    monkeypatch.setattr(quantised, "_LEVELS", 1)
    # An untrained model has no gradient to compare.
    assert learn(sample)[1] == ["int8", "bf16", "bf16"]


def test_a_run_records_its_path_and_keeps_to_it(run_tiny):
    assert (
        run_tiny(attack_steps=2, precision="bf16", attack="pgd")["hardware"]["precision"] == "bf16"
    )
    again = run_tiny(attack_steps=2, attack="pgd")
    assert {epoch["attack_precision"] for epoch in again["epochs"]} == {"bf16"}
    assert again["hardware"]["precision"] == "bf16"
