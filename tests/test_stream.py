import pytest
import torch

from derpll import InputError
from derpll.config.resolve import resolve
from derpll.data import Dataset, ImageSet
from derpll.data.catalog import CATALOG
from derpll.experiments.stream import plan


def planned(classes=tuple("abcdefghij"), like="cifar100", **flags):
    count = 20 * len(classes)
    images = ImageSet(torch.arange(count).view(-1, 1, 1, 1), torch.arange(count) // 20, classes)
    facts = (CATALOG[like].mirrorable, CATALOG[like].usual_order) if like else ()
    return plan(resolve(flags), Dataset(images, images.take(torch.arange(0, count, 20)), *facts))


def test_cifar10_comes_in_the_order_of_the_papers_experiments():
    _, stream = planned(tuple(range(10)), like="cifar10")
    assert stream.tasks == [[9, 8], [7, 1], [5, 0], [3, 4], [6, 2]]


@pytest.mark.parametrize(
    ("classes", "num_tasks", "sizes"),
    [
        (100, None, [20] * 5),
        (5, None, [3, 2]),
        (2, None, [2]),
        (10, 3, [4, 3, 3]),
        (4, 3, [2, 1, 1]),
    ],
)
def test_tasks_are_as_equal_as_can_be(classes, num_tasks, sizes):
    _, stream = planned(tuple(range(classes)), num_tasks=num_tasks)
    assert [len(task) for task in stream.tasks] == sizes


def test_the_order_takes_names_and_indices_alike():
    assert planned(tuple("abcd"), class_order="d,0,2,b")[1].tasks == [["d", "a"], ["c", "b"]]


def test_numeric_labels_are_never_read_as_indices():
    assert planned((1, 2, 3, 4), class_order="4,3,2,1")[1].tasks == [[4, 3], [2, 1]]
    with pytest.raises(InputError, match="Unknown class in class_order '0'"):
        planned((1, 2, 3, 4), class_order="0,1,2,3")


def test_a_random_order_is_a_function_of_the_seed():
    orders = [planned(class_order="random", seed=seed)[0].class_order for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == list("abcdefghij")


def test_validation_images_are_training_images_that_no_seed_trains_on():
    first, second = (planned(validation=0.25, seed=seed)[1] for seed in (0, 1))
    assert first.scored.class_sizes().tolist() == [5] * 10
    assert torch.equal(first.scored.images, second.scored.images)
    together = torch.cat([first.train.images, first.scored.images]).flatten()
    assert together.sort().values.tolist() == list(range(200))


@pytest.mark.parametrize(
    ("like", "mirrored"),
    [("cifar10", True), ("fashion-mnist", True), ("mnist", False), (None, False)],
)
def test_images_are_mirrored_by_default_only_where_that_is_known_to_be_safe(like, mirrored):
    assert ("flip" in planned(like=like)[0].augment) == mirrored


def test_augmentation_can_be_chosen():
    assert planned(augment="none")[0].augment == ()
    assert planned(like=None, augment="flip,crop")[0].augment == ("crop", "flip")


@pytest.mark.parametrize(("method", "gamma"), [("derpll", 0.1), ("calibrated", 1.0)])
def test_gamma_follows_the_method_under_any_preset(method, gamma):
    assert planned(preset="paper", method=method)[0].gamma == gamma


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"like": "mnist", "augment": "flip"}, "Take flip out"),
        ({"augment": "crops"}, "Did you mean 'crop'"),
        ({"augment": "none,crop"}, "one or the other"),
        ({"num_tasks": 10}, "first task needs two.*at most 9"),
        ({"classes": ("a",)}, "single class"),
        ({"classes": ("cat", "dog"), "class_order": "dog,cta"}, "Did you mean 'cat'"),
        ({"classes": ("a", "b"), "class_order": "a,0"}, "'a' twice"),
        ({"classes": ("a", "b", "c"), "class_order": "a,c"}, "leaves out 'b'"),
        ({"validation": 0.999}, "no training images of 'a'"),
        ({"validation": 0.001}, "no validation images"),
    ],
)
def test_a_stream_that_cannot_be_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        planned(**flags)


@pytest.mark.parametrize("method", ["calibrated", "replay", "derpll", "derpll-literal"])
def test_the_papers_methods_get_no_pasted_patches_by_default(method):
    assert ("paste" in planned(method=method)[0].augment) == ("derpll" not in method)
