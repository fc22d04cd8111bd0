import pytest
import torch
from conftest import PLAIN, TUNED
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from derpll.attacks import PGD, Threat, without_gradients
from derpll.runtime import derive_generator


def linear_loss(weights):
    return lambda points, rows: (points * weights[rows]).flatten(1).sum(1)


@given(
    eps=st.one_of(st.floats(0, 0.999), st.integers(0, 32).map(lambda level: level / 255)),
    steps=st.integers(1, 5),
    seed=st.integers(0, 99),
    norm=st.sampled_from([("linf", torch.inf, 1), ("l2", 2, 1), ("l2", 2, 20)]),
)
def test_results_stay_in_the_ball_and_in_range_exactly(eps, steps, seed, norm):
    name, order, eps = *norm[:2], eps * norm[2]
    random = derive_generator(seed)
    images = torch.randint(256, (4, 3, 8, 8), generator=random) / 255
    loss = linear_loss(torch.randn(images.shape, generator=random))
    points = PGD.with_steps(Threat(eps, name), steps)(loss, images, random)
    assert points.dtype == torch.float32
    assert 0 <= points.min() <= points.max() <= 1
    assert (points.double() - images.double()).flatten(1).norm(order, dim=1).max() <= eps


@pytest.mark.parametrize("runtime", [PLAIN, TUNED], ids=["fp32", "bf16"])
def test_an_attack_on_a_network_fills_the_ball_and_never_leaves_it(runtime, trained, unseen):
    images, labels = unseen[0][:32], unseen[1][:32]
    frozen = runtime.freeze(trained.model)
    points = PGD.with_steps(Threat(8 / 255), 10)(
        lambda x, _: F.cross_entropy(frozen(x), labels, reduction="none"),
        images,
        derive_generator(0),
    )
    assert 7.99 / 255 < (points.double() - images.double()).abs().max() <= 8 / 255
    assert 0 <= points.min() <= points.max() <= 1


def test_a_linear_loss_is_maximised_at_the_corner_that_the_closed_form_gives():
    random = derive_generator(1)
    images = torch.rand(5, 1, 6, 6, generator=random)
    weights = torch.randn(images.shape, generator=random)
    points = PGD.with_steps(Threat(0.1), 10)(linear_loss(weights), images, random)
    torch.testing.assert_close(points, (images + 0.1 * weights.sign()).clamp(0, 1))


@pytest.mark.parametrize(("steps", "levels"), [(1, 10), (5, 4), (10, 2), (20, 2)])
def test_step_sizes_are_the_published_ones(steps, levels):
    assert PGD.with_steps(Threat(8 / 255), steps).step_size == pytest.approx(levels / 255)


def test_an_image_with_infinite_loss_leaves_the_batch_and_keeps_its_point():
    images = torch.full((3, 1, 2, 2), 0.5)
    calls = []

    def loss(points, rows):
        present = torch.arange(3)[rows]
        calls.append((present.tolist(), points.detach().clone()))
        stops = present == {2: 1, 3: 0}.get(len(calls), -1)
        return points.flatten(1).sum(1).masked_fill(stops, torch.inf)

    pgd = PGD(Threat(0.1), steps=5, step_size=0.001)
    result = pgd(loss, images, derive_generator(0), stop_at_infinity=True)
    assert [rows for rows, _ in calls] == [[0, 1, 2], [0, 1, 2], [0, 2], [2], [2]]
    assert torch.equal(result[1], calls[1][1][1])
    assert torch.equal(result[0], calls[2][1][0])
    torch.testing.assert_close(result[2], (calls[0][1][2] + 0.005).clamp(max=0.6))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_under_l2_a_linear_loss_is_maximised_along_its_weights(scale):
    random = derive_generator(1)
    images, weights = torch.full((5, 1, 6, 6), 0.5), torch.randn(5, 1, 6, 6, generator=random)
    points = PGD(Threat(0.3, "l2"), 30, 0.6)(linear_loss(scale * weights), images, random)
    torch.testing.assert_close(
        points, images + 0.3 * F.normalize(weights.flatten(1)).view_as(images)
    )


def test_annealed_steps_add_up_to_about_half():
    images = torch.zeros(1, 1, 2, 2)
    attack = PGD(Threat(0.9), steps=9, step_size=0.1, anneals=True)
    points = attack(linear_loss(images + 1), images, derive_generator(0), start=images)
    torch.testing.assert_close(points, images + 0.5)


def test_an_estimated_gradient_points_along_the_true_one():
    random = derive_generator(2)
    weights = F.interpolate(torch.randn(3, 1, 4, 4, generator=random), 16)
    loss = without_gradients(linear_loss(weights), Threat(0.1), 600, random)
    points = torch.full_like(weights, 0.5, requires_grad=True)
    (estimate,) = torch.autograd.grad(loss(points, slice(None)).sum(), points)
    assert F.cosine_similarity(estimate.flatten(1), weights.flatten(1)).min() > 0.9


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_nan_gradient_does_not_reach_the_images(norm):
    images = torch.rand(2, 1, 4, 4, generator=derive_generator(0))
    loss = linear_loss(torch.full_like(images, torch.nan))
    assert PGD.with_steps(Threat(0.1, norm), 3)(loss, images, derive_generator(1)).isfinite().all()
