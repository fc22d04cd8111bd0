"""Winograd's convolution is held to PyTorch's own."""

from copy import deepcopy

import pytest
import torch
from conftest import PLAIN, TUNED, TUNED_32
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from derpll.models import BACKBONES, Classifier
from derpll.runtime import seeded
from derpll.runtime.winograd import Winograd, convolve


def with_gradients(convolution, *operands):
    output = convolution(*operands)
    with seeded(1):
        return output, *torch.autograd.grad(output, operands, torch.randn(output.shape).to(output))


def multiplications(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 7), (8, 12), (13, 2)], ids=str)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_it_is_a_convolution_and_has_its_gradients(count, size, dtype, error):
    with seeded(0):
        shapes = (count, 5, *size), (6, 5, 3, 3), (6,)
        operands = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    expected = with_gradients(lambda *each: F.conv2d(*each, padding=1), *operands)
    for ours, theirs in zip(with_gradients(convolve, *operands), expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < error * theirs.norm()


def test_its_output_and_input_gradient_are_channels_last():
    operands = (torch.ones(shape, requires_grad=True) for shape in ((2, 5, 8, 8), (6, 5, 3, 3)))
    output, gradient, _ = with_gradients(convolve, *operands)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


def test_a_first_use_in_inference_mode_does_not_spoil_training():
    images, weight = torch.ones(1, 1, 9, 9), torch.ones(1, 1, 3, 3, requires_grad=True)
    with torch.inference_mode():
        convolve(images, weight)
    convolve(images, weight).sum().backward()
    assert weight.grad[0, 0, 1, 1].item() == pytest.approx(81, rel=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"padding_mode": "reflect"},
        {"dilation": 2},
        {"groups": 2},
        {"kernel_size": 5},
        {"kernel_size": (1, 3)},
    ],
    ids=str,
)
def test_any_layer_gives_what_it_would_without_it(changes):
    with seeded(0):
        layer = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | changes)
        images = torch.randn(16, 128, 8, 8)
    with Winograd():
        found = layer(images), layer(images[0])
    torch.testing.assert_close(found, (layer(images), layer(images[0])), atol=1e-4, rtol=0)


def test_only_the_tuned_fp32_path_multiplies_less():
    model = Classifier(BACKBONES["resnet18"](3), (3, 32, 32)).eval()
    model.add_task("ab")
    images = torch.zeros(32, 3, 32, 32)
    plain = multiplications(PLAIN.forward, model, images)
    assert multiplications(TUNED_32.forward, model, images) < 0.65 * plain
    assert multiplications(TUNED_32.freeze(model), images) < 0.65 * plain
    layer, features = nn.Conv2d(64, 64, 3, padding=1), torch.zeros(256, 64, 8, 8)
    assert multiplications(TUNED_32.forward, layer, features) < multiplications(layer, features)
    for runtime in (PLAIN, TUNED):
        assert multiplications(runtime.forward, layer, features) == multiplications(layer, features)


def test_a_training_pass_has_the_plain_paths_gradients():
    with seeded(0):
        model = Classifier(BACKBONES["small"](3), (3, 32, 32))
        model.add_task("ab")
        nn.init.normal_(model.head_weight)
        images, found = torch.rand(32, 3, 32, 32), []
    for runtime in (PLAIN, TUNED_32):
        runtime.place(copy := deepcopy(model).train())
        runtime.forward(copy, runtime.pixels(images)).square().sum().backward()
        found.append([each.grad for each in copy.parameters()])
    for plain, tuned in zip(*found, strict=True):
        assert (tuned - plain).norm() < 1e-3 * plain.norm()
