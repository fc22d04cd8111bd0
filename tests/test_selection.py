from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from conftest import PLAIN, RECIPE, same_tensors
from torch import nn
from torch.nn import functional as F

import derpll
from derpll.data import ImageSet
from derpll.learner import Learner
from derpll.runtime import derive_generator, seeded
from derpll.selection import SELECTORS, Pool


@pytest.fixture
def clothes(sample, trained):
    return sample.train.only(trained.model.classes)


def pool_of(images, labels, learner):
    return Pool(images, labels, learner.model, PLAIN, derive_generator(0))


def greedy_by_brute_force(cost, candidates, count):
    chosen = []
    for _ in range(count):
        chosen.append(
            min((c for c in candidates if c not in chosen), key=lambda c: cost([*chosen, c]))
        )
    return chosen


@pytest.mark.parametrize("name", SELECTORS)
def test_each_class_gets_its_quota_of_distinct_images_or_all_it_has(name, clothes, trained):
    sizes = [60, 12, 5, 1]
    rows = torch.cat([torch.where(clothes.labels == c)[0][:size] for c, size in enumerate(sizes)])
    part = clothes.take(rows)
    chosen = SELECTORS[name](pool_of(part.images, part.labels, trained), 12)
    assert len(chosen.unique()) == len(chosen)
    assert part.labels[chosen].bincount().tolist() == [12, 12, 5, 1]


@pytest.mark.parametrize("name", ["kernel-herding", "herding", "random"])
def test_a_smaller_quota_gives_the_first_of_a_larger_one(name, clothes, trained):
    few, many = (
        SELECTORS[name](pool_of(clothes.images, clothes.labels, trained), quota).view(4, quota)
        for quota in (5, 20)
    )
    assert torch.equal(few, many[:, :5])


@pytest.mark.parametrize("name", SELECTORS)
def test_identical_images_are_still_chosen_once_each(name, trained):
    pool = pool_of(torch.zeros(9, 1, 28, 28).byte(), torch.zeros(9).long(), trained)
    assert len(SELECTORS[name](pool, 6).unique()) == 6


def test_herding_takes_the_image_that_brings_the_mean_nearest(clothes, trained):
    shirts = clothes.take(torch.where(clothes.labels == 0)[0][:40])
    pool = pool_of(shirts.images, shirts.labels, trained)
    features = F.normalize(pool.describe().features.double())
    expected = greedy_by_brute_force(
        lambda rows: (features[rows].mean(0) - features.mean(0)).norm(), range(40), 6
    )
    assert SELECTORS["herding"](pool, 6).tolist() == expected


def test_kernel_herding_takes_the_image_that_most_lowers_the_discrepancy(clothes, trained):
    shirts = clothes.take(torch.where(clothes.labels == 0)[0][:40])
    pool = pool_of(shirts.images, shirts.labels, trained)
    logits, *views = (part.double() for part in pool.describe())
    kernel = sum((-((torch.cdist(v, v) / torch.pdist(v).median()) ** 2)).exp() for v in views)
    recognised = torch.where(logits.argmax(1) == 0)[0].tolist()
    expected = greedy_by_brute_force(
        lambda rows: kernel[rows][:, rows].mean() - 2 * kernel[rows].mean(), recognised, 6
    )
    assert SELECTORS["kernel-herding"](pool, 6).tolist() == expected


def test_the_default_selector_keeps_fewer_planted_wrong_labels_than_chance(sample):
    task = sample.train.only(["Trouser", "Sneaker"])
    planted = torch.arange(len(task)) % 5 == 0
    learner = Learner.create(task.image_shape, RECIPE, PLAIN)
    noisy = ImageSet(task.images, task.labels ^ planted, task.classes)
    learner.learn(noisy)
    chosen = SELECTORS[RECIPE.selector](pool_of(noisy.images, noisy.labels, learner), 50)
    assert planted[chosen].float().mean() < 0.05


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(8, 4, bias=False)
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.ReLU())

    def forward(self, images):
        return self.output(self.hidden(images))


@pytest.mark.parametrize("name", SELECTORS)
def test_select_takes_any_model_and_leaves_it_as_it_was(name, clothes):
    with seeded(0):
        model = Foreign()
    before, random_state = deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"per_class": 3, "selector": name, "selection_rounds": 2}
    chosen = derpll.select(model, clothes.images.numpy() / 255, clothes.labels.numpy(), **options)
    with torch.inference_mode():
        assert torch.equal(derpll.select(model, clothes.images, clothes.labels, **options), chosen)
    assert clothes.labels[chosen].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert model.training
    assert same_tensors(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_foreign_models_features_are_the_input_of_its_last_linear_layer(clothes):
    with seeded(0):
        model = Foreign().eval()
    features = F.normalize(model.hidden(clothes.images[:50] / 255))
    chosen = derpll.select(model, clothes.images[:50], [0] * 50, per_class=1, selector="herding")
    assert chosen.item() == (features - features.mean(0)).norm(dim=1).argmin()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(Foreign(), nn.Softmax(1)), {}, "Take off any softmax"),
        (Foreign(), {"per_class": 0}, "per_class cannot be 0"),
        (Foreign(), {"unrol_steps": 3}, "Did you mean 'unroll_steps'"),
        (Foreign(), {"selector": "influence", "unroll_from": "before"}, "no model from before"),
    ],
)
def test_select_names_what_is_wrong(model, options, message, clothes):
    with pytest.raises(derpll.InputError, match=message):
        derpll.select(model, clothes.images, clothes.labels, **options)


@pytest.mark.parametrize("augment", [("crop",), ("flip",)])
@pytest.mark.parametrize("label", range(3))
def test_bilevel_comes_near_an_exhaustive_search_of_the_robust_images(
    label, augment, clothes, trained
):
    some = clothes.take(torch.where(clothes.labels == label)[0][:24])
    pool = replace(
        pool_of(some.images, some.labels, trained), recipe=replace(RECIPE, augment=augment)
    )
    losses = F.cross_entropy(pool.attacked().describe().logits, some.labels, reduction="none")
    robust = losses.argsort()[:18]
    forms = [some.images[robust], some.images[robust].flip(3)][: 1 + ("flip" in augment)]
    _, *views = trained.model.describe(torch.cat(forms) / 255)
    kernel = sum((-((torch.cdist(v, v) / torch.pdist(v[:18]).median()) ** 2)).exp() for v in views)
    kernel = kernel.view(len(forms), 18, len(forms), 18).mean((0, 2)).double()

    def discrepancy(rows):
        return (kernel[rows][:, rows].mean() - 2 * kernel[rows].mean()).item()

    chosen = [robust.tolist().index(row) for row in SELECTORS["bilevel"](pool, 3)]
    everything = sorted(discrepancy(list(rows)) for rows in combinations(range(18), 3))
    # The search is local: it promises that no one exchange helps, not the best of all.
    assert discrepancy(chosen) <= everything[len(everything) // 10]
    neighbours = (rows for rows in combinations(range(18), 3) if len({*rows} & {*chosen}) == 2)
    assert discrepancy(chosen) <= min(discrepancy(list(rows)) for rows in neighbours) + 1e-5
    assert (
        discrepancy(chosen) <= discrepancy(greedy_by_brute_force(discrepancy, range(18), 3)) + 1e-5
    )
    assert chosen == greedy_by_brute_force(discrepancy, chosen, 3)
