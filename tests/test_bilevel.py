"""The selectors that differentiate the coreset problem, held to mathematics."""

from copy import deepcopy
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch
from conftest import PLAIN, RECIPE
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from torch import nn

from derpll.models import Classifier
from derpll.runtime import Runtime, derive_generator, seeded
from derpll.selection import SELECTORS, Pool, influence
from derpll.selection.problem import Problem
from derpll.selection.simplex import project
from derpll.selection.unrolling import hypergradient


class Double(Runtime):
    def pixels(self, images):
        return images.double()


def toy(size=12, seed=0, **settings):
    """Two overlapping classes and a two-stage network, in double precision."""
    with seeded(seed), torch.no_grad():
        stages = [nn.Sequential(nn.Conv2d(n, 3, 2), nn.BatchNorm2d(3), nn.Tanh()) for n in (1, 3)]
        model = Classifier(nn.Sequential(*stages), (1, 3, 3))
        model.add_task("ab")
        before = deepcopy(model).double()
        model.head_weight.normal_()
        labels = torch.arange(size) % 2
        images = 0.7 * torch.rand(size, 1, 3, 3) + 0.3 * labels.view(-1, 1, 1, 1)
    runtime, recipe = Double(PLAIN.device), replace(RECIPE, **settings)
    return Pool(images, labels, model.double(), runtime, derive_generator(seed), recipe, before)


def upper_loss(problem, rows, shares):
    return problem.judge(problem.train(problem.examples(rows), shares)[0])[0]


@given(
    values=st.lists(st.floats(-5, 5) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=30),
    data=st.data(),
)
def test_the_projection_is_the_one_that_a_root_finder_gives(values, data):
    point, total = np.array(values), data.draw(st.integers(1, len(values)))
    shift = brentq(lambda shift: (point - shift).clip(0, 1).sum() - total, -7, 7, xtol=1e-14)
    projected = project(torch.tensor(point), total)
    np.testing.assert_allclose(projected, (point - shift).clip(0, 1), atol=1e-9)


@pytest.mark.parametrize("start", ["before", "after", "new"])
@pytest.mark.parametrize("stages", [0, 1, 5])
def test_the_hypergradient_matches_finite_differences(stages, start):
    problem = Problem(toy(unroll_stages=stages, unroll_steps=3, unroll_from=start))
    everything, coreset = torch.arange(12), torch.tensor([0, 3, 4, 9])
    chosen = torch.isin(everything, coreset).double()
    expected = [
        (
            upper_loss(problem, everything, (chosen + nudge) / 4)
            - upper_loss(problem, everything, (chosen - nudge) / 4)
        )
        / 2e-5
        for nudge in 1e-5 * torch.eye(12).double()
    ]
    loss, slopes = hypergradient(problem, coreset, everything)
    assert loss == pytest.approx(upper_loss(problem, everything, chosen / 4))
    assert slopes.abs().min() > 1e-7
    assert slopes.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("stages", "count"), [(0, 8), (1, 8 + 45), (2, 8 + 45 + 21)])
def test_the_setting_decides_which_layers_are_unrolled(stages, count):
    assert len(Problem(toy(unroll_stages=stages)).start) == count


@pytest.mark.parametrize("seed", range(3))
def test_the_papers_selector_comes_near_the_best_of_an_exhaustive_search(seed):
    pool = toy(seed=seed, unroll_steps=5)
    problem = Problem(pool)
    coresets = product(*(combinations(rows.tolist(), 2) for rows in pool.classes()))
    losses = sorted(upper_loss(problem, torch.tensor(rows).flatten(), 1 / 4) for rows in coresets)
    found = upper_loss(problem, SELECTORS["bilevel-paper"](pool, 2), 1 / 4)
    assert len(losses) == 225
    assert found <= losses[4] + 1e-12


def test_an_adversarial_selection_loss_sees_harder_images(sample, trained):
    clothes = sample.train.only(trained.model.classes).take(torch.arange(200))
    losses = []
    for kind in ("clean", "adversarial"):
        recipe = replace(RECIPE, selection_loss=kind, unroll_from="after")
        pool = Pool(
            clothes.images, clothes.labels, trained.model, PLAIN, derive_generator(0), recipe
        )
        problem = Problem(pool)
        losses.append(problem.judge(problem.start)[0])
    assert losses[1] > 1.1 * losses[0]
    assert (pool.attacked().images.int() - pool.images).abs().max() == 8


def test_influence_scores_match_those_from_the_exact_inverse():
    problem = Problem(toy(30))
    everything, coreset = torch.arange(30), torch.arange(10)
    examples = problem.examples(coreset)
    theta = problem.train(examples, 1 / 10)[0].detach()
    hessian = torch.autograd.functional.hessian(lambda t: problem.losses(t, examples).mean(), theta)
    gradients = torch.func.jacrev(problem.losses)(theta, problem.examples(everything))
    inverse = torch.linalg.inv(hessian + influence.DAMPING * torch.eye(len(theta)))
    expected = gradients @ inverse @ gradients.mean(0)
    found = influence.scores(problem, coreset, everything)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_one_round_of_influence_takes_the_top_scores_of_the_images_it_trusts(monkeypatch):
    pool = toy(40, selection_rounds=1)
    monkeypatch.setattr(influence, "scores", lambda problem, coreset, rows: rows.float())
    losses = torch.nn.functional.cross_entropy(
        pool.attacked().describe().logits, pool.labels, reduction="none"
    )
    trusted = (rows[losses[rows].argsort(stable=True)[:13]] for rows in pool.classes())
    expected = [rows.topk(3).values.tolist() for rows in trusted]
    assert SELECTORS["influence"](pool, 3).view(2, 3).tolist() == expected


@pytest.mark.parametrize(
    ("diagonal", "expected"), [((2.0, 4.0), (0.5, 0.25)), ((-1.0, -1.0), (1, 1))]
)
def test_conjugate_gradients_solves_or_falls_back_on_the_gradient(diagonal, expected):
    solution = influence.conjugate_gradients(lambda v: torch.tensor(diagonal) * v, torch.ones(2))
    assert solution.tolist() == pytest.approx(expected)
