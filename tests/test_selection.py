import pytest
import torch
from conftest import PLAIN, RECIPE
from torch.nn import functional as F

from derpll.data import ImageSet
from derpll.learner import Learner
from derpll.runtime import derive_generator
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


@pytest.mark.parametrize("name", SELECTORS)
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
