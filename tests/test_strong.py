import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PLAIN, Wrapped, linear_model
from hypothesis import given
from hypothesis import strategies as st

import derpll
from derpll.attacks import Threat
from derpll.evaluation import Judge, Subject, stratified
from derpll.runtime import derive_generator


def exactly_robust(weights, images, labels, eps, norm="linf"):
    """A lead can fall by ε times the dual norm of its weights."""
    logits = images.flatten(1) @ weights.T
    reach = eps * torch.cdist(weights, weights, p=1 if norm == "linf" else 2)[labels]
    leads = logits.gather(1, labels[:, None]) - logits - reach
    return int((leads.scatter(1, labels[:, None], 1) > 0).all(1).sum()) / len(labels)


def problem(class_count, count=300):
    noise = derive_generator(class_count)
    weights = torch.randn(class_count, 36, generator=noise)
    weights -= weights.mean(1, keepdim=True)
    images = 0.2 + 0.6 * torch.rand(count, 1, 6, 6, generator=noise)
    return weights, images, (images.flatten(1) @ weights.T).argmax(1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.1)])
@pytest.mark.parametrize("class_count", [2, 3, 10, 40])
def test_a_linear_model_scores_its_closed_form(class_count, norm, eps):
    weights, images, labels = problem(class_count)
    score = derpll.evaluate(linear_model(weights), images, labels, eps=eps, norm=norm)
    assert 0.05 < score.robust == exactly_robust(weights, images, labels, eps, norm) < 0.9
    assert (score.attack, score.norm) == ("strong", norm)
    assert score.robust <= score.pgd20
    assert score.cautions == []


@pytest.mark.parametrize(
    ("after", "fools_pgd"),
    [
        (lambda logits: 1000 * logits, True),
        (lambda logits: logits / 1000, False),
        (lambda logits: logits + 500, False),
        (lambda logits: logits.softmax(1), False),
        (lambda logits: logits.log_softmax(1), False),
    ],
    ids=["times 1000", "over 1000", "shifted", "probabilities", "log-probabilities"],
)
def test_the_form_of_the_logits_does_not_raise_the_figure(after, fools_pgd, trained, unseen):
    images, labels = unseen[0][:64], unseen[1][:64]
    plain = derpll.evaluate(trained.model, images, labels)
    changed = derpll.evaluate(Wrapped(trained.model, after=after), images, labels)
    assert changed.robust == plain.robust < plain.clean
    assert changed.pgd20 > plain.pgd20 or not fools_pgd


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_model_without_gradients_is_attacked_without_them(norm):
    weights, images, labels = problem(3, count=100)
    model, eps = Wrapped(linear_model(weights), after=torch.detach), 0.05 if norm == "linf" else 0.2
    score = derpll.evaluate(model, images, labels, eps=eps, norm=norm)
    assert score.robust <= exactly_robust(weights, images, labels, eps, norm) + 0.1
    assert score.robust < score.pgd20 - 0.2
    assert "no gradient" in score.cautions[0]


def test_rounding_the_input_does_not_raise_the_figure(trained, unseen):
    images, labels = unseen[0][:64], unseen[1][:64]
    rounding = Wrapped(trained.model, before=lambda x: torch.round(255 * x) / 255)
    plain, masked = (derpll.evaluate(model, images, labels) for model in (trained.model, rounding))
    assert masked.robust == plain.robust < masked.pgd20


def test_a_list_of_radii_gives_each_its_figure_in_the_order_given():
    weights, images, labels = problem(5)
    radii = [0.02, 0, 0.05, 0.01]
    scores = derpll.evaluate(linear_model(weights), images, labels, eps=radii)
    assert [score.eps for score in scores] == radii
    assert [s.robust for s in scores] == [exactly_robust(weights, images, labels, e) for e in radii]


def test_accuracy_never_rises_with_the_radius_even_where_attacks_are_luck():
    weights, images, labels = problem(5, count=100)
    model = Wrapped(linear_model(weights), before=lambda x: x.mul(8).round().div(8))
    radii = list(np.linspace(0.05, 0.06, 8))
    scores = derpll.evaluate(model, images, labels, eps=radii, attack="pgd")
    figures = [score.robust for score in scores]
    assert figures == sorted(figures, reverse=True)
    assert 0 < figures[-1] < figures[0]


def test_classes_and_destinations_are_those_worked_out_on_paper():
    # The answer is the brightest of three pixels, and an attack closes a gap of 0.2.
    pixels = [[0.6, 0.1, 0.5]] * 3 + [[0.9, 0.1, 0.1], [0.1, 0.9, 0.1], [0.5, 0.6, 0], [0.9, 0, 0]]
    images, labels = torch.tensor(pixels).view(-1, 1, 1, 3), [0, 0, 0, 0, 1, 1, 2]
    model = linear_model(torch.eye(3))
    model.classes = ["old", "older", "new"]
    score = derpll.evaluate(model, images, labels, eps=0.1)
    assert score.classes == {"old": (1, 0.25), "older": (1, 0.5), "new": (0, 0)}
    assert score.worst_class == "new"
    assert score.destinations == {("old", "new"): 3, ("older", "old"): 1}


@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=6), size=st.integers(1, 200))
def test_a_subset_gives_each_class_its_share(sizes, size):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels), generator=derive_generator(0))]
    rows = stratified(size, 3, labels)
    assert len(rows.unique()) == len(rows) == min(size, len(labels))
    shares = torch.tensor(sizes).double() * len(rows) / len(labels)
    excess = labels[rows].bincount(minlength=len(sizes)) - shares
    assert excess.abs().max() < 1
    assert excess[-1] <= 0


def test_a_subset_is_seeded_and_stated():
    weights, images, labels = problem(3)
    first, again, other = (
        derpll.evaluate(linear_model(weights), images, labels, eps=0.02, subset=50, seed=seed)
        for seed in (0, 0, 1)
    )
    assert first.rows == again.rows != other.rows
    assert first.images == len(first.rows) == 50
    assert first.robust == exactly_robust(weights, images[first.rows], labels[first.rows], 0.02)


def test_a_verdict_comes_from_the_fp32_model_however_wrong_the_search():
    weights, images, labels = problem(3, count=50)
    right, wrong = linear_model(weights), linear_model(-weights)
    verdicts = Judge(Subject(right, wrong, PLAIN, 3), "strong", 0)(images, labels, Threat(1e-6))
    assert verdicts.robust.all()


@pytest.fixture
def short_suite(monkeypatch):
    """AutoAttack with few steps, and each suite that was made."""
    library, suites = pytest.importorskip("pyautoattack"), []
    standard = library.AutoAttack

    def shortened(*arguments, **options):
        suites.append(suite := standard(*arguments, **options))
        suite.square.n_queries = suite.fab.n_iter = 5
        return suite

    monkeypatch.setattr(library, "AutoAttack", shortened)
    return suites


@pytest.mark.parametrize(
    ("class_count", "norm", "members"),
    [
        (2, "linf", ["apgd-ce", "fab-t", "square"]),
        (3, "l2", ["apgd-ce", "apgd-dlr", "fab-t", "square"]),
        (4, "linf", ["apgd-ce", "apgd-t", "fab-t", "square"]),
        (12, "linf", ["apgd-ce", "apgd-t", "fab-t", "square"]),
    ],
)
def test_autoattack_runs_the_members_that_are_defined(class_count, norm, members, short_suite):
    weights, images, labels = problem(class_count, count=60)
    # Transposed, since the library calls `view` on what it is given.
    images = images.mT.contiguous().mT
    model = linear_model(weights)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    score = derpll.evaluate(model, images, labels, eps=0.02, norm=norm, attack="autoattack")
    assert score.members == ["pgd20", *members]
    assert short_suite[0].attacks_to_run == members
    targets = short_suite[0].fab.n_target_classes, short_suite[0].apgd_targeted.n_target_classes
    assert targets == (min(9, class_count - 1),) * 2
    assert score.robust == exactly_robust(weights, images, labels, 0.02, norm)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]


def test_autoattack_breaks_what_pgd_leaves_and_is_task_aware(short_suite):
    weights, images, labels = problem(5, count=60)
    model = Wrapped(linear_model(weights), after=lambda logits: 1000 * logits)
    score = derpll.evaluate(model, images, labels, eps=0.02, attack="autoattack")
    assert score.robust == exactly_robust(weights, images, labels, 0.02) < score.pgd20
    tasks = [[0, 1, 2], [3, 4]]
    aware, strong = (
        derpll.evaluate(model, images, labels, eps=0.02, tasks=tasks, attack=attack)
        for attack in ("autoattack", "strong")
    )
    assert aware.robust == strong.robust > score.robust
    assert "apgd-dlr" in aware.members
    assert "apgd-t" not in aware.members


def test_without_its_extra_autoattack_is_refused_before_training(run_tiny, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(derpll.InputError, match=r"\[autoattack\]"):
        run_tiny(attack="autoattack")
    assert not Path(tiny["out"]).exists()
