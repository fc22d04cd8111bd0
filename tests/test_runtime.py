"""The tuned path is held to the plain one."""

from functools import partial

import pytest
import torch
from conftest import PLAIN, TUNED, TUNED_32
from torch import nn

import derpll
from derpll.learner import Learner
from derpll.models import BACKBONES, Classifier
from derpll.runtime import Runtime, derive_generator, foldable_pairs, seeded


def used_model(backbone):
    """A model in which no batch norm is the identity."""
    with seeded(0), torch.no_grad():
        model = Classifier(backbone(3), (3, 16, 16))
        model.add_task("abc")
        model.head_weight.normal_()
        for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.3)
            norm.momentum = None
        model.train()(torch.rand(32, 3, 16, 16))
    return model.eval()


def with_bias_and_a_lone_norm(channels):
    return nn.Sequential(nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8))


def logits_and_gradient(network):
    images = torch.rand(8, 3, 16, 16, generator=derive_generator(1)).requires_grad_()
    logits = network(images)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), images)[0]


@pytest.mark.parametrize("backbone", [*BACKBONES.values(), with_bias_and_a_lone_norm])
def test_the_folded_copy_has_the_models_logits_and_input_gradients(backbone):
    model = used_model(backbone)
    logits, gradient = logits_and_gradient(model)
    fast_logits, fast_gradient = logits_and_gradient(TUNED.freeze(model))
    assert fast_logits.dtype == fast_gradient.dtype == torch.float32
    assert (fast_logits - logits).norm() < 0.04 * logits.norm()
    # Rounding flips ReLUs of a random network, so the yardstick is bf16 without any folding.
    _, unfolded_gradient = logits_and_gradient(partial(TUNED.forward, model))
    assert (fast_gradient - gradient).norm() < 1.25 * (unfolded_gradient - gradient).norm()


class Bypassed(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(channels, 8, 3), nn.Conv2d(8, 8, 3)])
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8)])

    def forward(self, images):
        made = self.convs[1](self.norms[0](self.convs[0](images)))
        return self.norms[1](made) + made


def test_a_norm_is_not_folded_where_its_input_is_used_again():
    pairs = foldable_pairs(used_model(Bypassed), torch.zeros(1, 3, 16, 16))
    assert pairs == [("backbone.0.convs.0", "backbone.0.norms.0")]


@pytest.mark.parametrize("runtime", [PLAIN, TUNED], ids=["fp32", "bf16"])
def test_a_frozen_copy_follows_its_source_only_when_refreshed(runtime):
    model = used_model(BACKBONES["small"])
    frozen, images = runtime.freeze(model), torch.rand(4, 3, 16, 16, generator=derive_generator(2))
    before = frozen(images)
    for tensor in model.state_dict().values():
        tensor += 1 if tensor.dtype == torch.long else 0.01
    assert torch.equal(frozen(images), before)
    frozen.refresh()
    assert torch.equal(frozen(images), runtime.freeze(model)(images))
    assert not torch.equal(frozen(images), before)


@pytest.mark.bf16
def test_an_attack_in_bf16_is_as_strong_as_one_in_fp32(trained, unseen):
    plain, tuned = (derpll.evaluate(trained.model, *unseen, precision=p) for p in ("fp32", "bf16"))
    assert tuned.clean == plain.clean
    assert tuned.robust == pytest.approx(plain.robust, abs=0.005)


@pytest.mark.bf16
def test_training_in_bf16_follows_training_in_fp32(sample, trained, unseen):
    learner = Learner.create((1, 28, 28), trained.recipe, TUNED)
    for task in trained.model.tasks:
        learner.learn(sample.train.only([trained.model.classes[position] for position in task]))
    plain, tuned = (derpll.evaluate(each.model, *unseen) for each in (trained, learner))
    assert plain.robust > 0.5
    assert (tuned.clean, tuned.robust) == pytest.approx((plain.clean, plain.robust), abs=0.04)


@pytest.mark.parametrize(
    ("has_bf16", "limit", "expected"),
    [
        (True, "ALL", "bf16"),
        (False, "ALL", "tuned32"),
        (True, "AVX2", "tuned32"),
        (True, "AVX512_CORE_BF16", "bf16"),
    ],
)
def test_a_cpu_uses_bf16_only_with_the_instructions_for_it(has_bf16, limit, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert Runtime.select("cpu").precision == expected


def test_other_processors_take_the_plain_path(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert Runtime.select("cpu") == PLAIN


@pytest.mark.parametrize("backbone", ["small", "resnet18"])
def test_tuning_fp32_changes_only_the_rounding(backbone):
    model = used_model(BACKBONES[backbone])
    images, found = torch.rand(4, 3, 16, 16, generator=derive_generator(2)), []
    for runtime in (PLAIN, TUNED_32):
        points = runtime.pixels(images).requires_grad_()
        logits = runtime.freeze(model)(points)
        found.append((logits, *torch.autograd.grad(logits[:, 0].sum(), points)))
    for plain, tuned in zip(*found, strict=True):
        assert (tuned - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize(
    ("capability", "mps", "expected"),
    [
        ((9, 0), False, ("cuda", "bf16")),
        ((7, 5), False, ("cuda", "fp16")),
        ((6, 1), False, ("cuda", "fp32")),
        (None, True, ("mps", "fp32")),
    ],
)
def test_an_accelerator_is_preferred_with_the_precision_it_has(
    capability, mps, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(capability is not None))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    runtime = Runtime.select()
    assert (runtime.device.type, runtime.precision) == expected


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "--device cpu"), ("cude", "'cuda'")])
def test_a_device_that_is_not_there_is_refused(name, message):
    with pytest.raises(derpll.InputError, match=message):
        Runtime.select(name)
