from dataclasses import replace

import pytest
import torch
from conftest import PLAIN, RECIPE
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from derpll.config import Recipe
from derpll.data import ImageSet
from derpll.data.augment import crop, flip, paste, zoom
from derpll.memory import Allowance, Memory
from derpll.objectives import METHODS
from derpll.runtime import derive_generator
from derpll.training import Batches, replay_size


def numbered(start, stop):
    return torch.arange(start, stop).byte().view(-1, 1, 1, 1).expand(-1, 1, 8, 8)


def numbers(images):
    return (images[:, 0, 0, 0] * 255).round().long()


def batches(method="calibrated", new=70, old=12, **changes):
    task = ImageSet(numbered(0, new), 2 + torch.arange(new) % 2, tuple("abcd"))
    memory = Memory.of(numbered(200, 200 + old), torch.arange(old) % 2)
    return Batches(task, memory, METHODS[method], replace(RECIPE, **changes), PLAIN)


@given(new=st.integers(1, 130), old=st.integers(1, 40))
def test_an_epoch_shows_every_image_in_batches_of_one_size(new, old):
    epoch = list(batches(new=new, old=old).epoch(0, 1, 0))
    assert {len(batch.images) for batch in epoch} == {max(2, min(new, 32))}
    assert set(torch.cat([numbers(batch.images) for batch in epoch]).tolist()) == set(range(new))
    recalled = torch.cat([numbers(batch.memory_images) for batch in epoch]) - 200
    uses = recalled.bincount(minlength=old)
    assert uses.max() - uses.min() <= 1
    assert all(torch.equal(batch.labels, 2 + numbers(batch.images) % 2) for batch in epoch)
    assert torch.equal(torch.cat([batch.memory_labels for batch in epoch]), recalled % 2)


@pytest.mark.parametrize(("method", "labelled"), [("derpll", 12), ("derpll-literal", 0)])
def test_only_the_first_reading_of_the_paper_labels_the_memory(method, labelled):
    seen = torch.cat([numbers(batch.images) for batch in batches(method).epoch(0, 1, 0)])
    assert len(seen[seen >= 200].unique()) == labelled


@pytest.mark.parametrize(
    ("limit", "each", "expected"),
    [
        ({"memory": 100}, 160, 32),
        ({"memory_bytes": "1images"}, 5000, 32),
        ({"memory_bytes": "10images"}, 5000, 64),
        ({"memory_bytes": "10images"}, 1250, 128),
        ({"memory_bytes": "5images"}, 160, 128),
        ({"memory_bytes": "5images", "replay_size": 8}, 160, 8),
    ],
)
def test_a_condensed_memory_fills_more_of_a_batch_the_more_of_a_class_it_holds(
    limit, each, expected
):
    recipe = Recipe(**{"memory": None, **limit})
    images = torch.zeros((), dtype=torch.uint8).expand(2 * each, 3, 32, 32)
    task = ImageSet(images, torch.arange(2 * each) % 2, tuple("abcd"))
    assert replay_size(recipe, Allowance.of(recipe, task.image_shape, 4), task) == expected


def test_the_shares_are_those_of_a_batch():
    batch = next(batches(batch_size=32, replay_size=8).epoch(0, 1, 0))
    torch.testing.assert_close(batch.log_shares.exp(), torch.tensor([4, 4, 16, 16]) / 40)


def test_the_new_images_depend_on_the_key_and_not_on_the_memory():
    def order(key, **changes):
        return [numbers(batch.images).tolist() for batch in batches(**changes).epoch(*key)]

    assert order((0, 1, 0)) == order((0, 1, 0), old=30, method="replay")
    assert all(order((0, 1, 0)) != order(key) for key in [(1, 1, 0), (0, 2, 0), (0, 1, 1)])


@pytest.fixture
def images():
    return torch.randint(256, (300, 2, 16, 32), generator=derive_generator(0)).byte()


def test_a_crop_is_one_of_the_shifts_within_a_sixteenth_and_all_of_them_occur(images):
    cropped = crop(images, derive_generator(1))
    padded = F.pad(images, (2, 2, 1, 1), mode="reflect")
    shifts = [padded[..., y : y + 16, x : x + 32] for y in range(3) for x in range(5)]
    matches = torch.stack([(cropped == shifted).flatten(1).all(1) for shifted in shifts])
    assert matches.any(0).all()
    assert matches.any(1).all()


def test_about_half_of_the_images_are_mirrored(images):
    flipped = flip(images, derive_generator(1))
    same, mirrored = ((flipped == form).flatten(1).all(1) for form in (images, images.flip(3)))
    assert (same ^ mirrored).all()
    assert 120 < mirrored.sum() < 180


def test_a_pasted_patch_is_a_rectangle_that_leaves_most_of_the_image(images):
    covered = paste(
        torch.zeros_like(images), torch.ones_like(images[:7]), derive_generator(1)
    ).bool()
    assert torch.equal(covered, covered.any(2, keepdim=True) & covered.any(3, keepdim=True))
    areas = covered.float().mean((1, 2, 3))
    assert areas.max() < 0.55
    assert 120 < areas.count_nonzero() < 180


def test_mix_gives_each_class_its_share_of_the_pixels():
    batch = next(batches(augment=("mix",)).epoch(0, 1, 0))
    images, targets = batch.joined()
    sources = (images[:, 0] * 255).round().long()
    classes = sources % 2 + 2 * (sources < 200)
    torch.testing.assert_close(targets, F.one_hot(classes, 4).float().mean((1, 2)))
    assert (targets[: len(batch.images), :2] > 0).any()


def test_zoom_enlarges_a_window_that_lies_within_the_image():
    ramp = (torch.arange(100) * 2).byte().expand(200, 1, 100, 100)
    rows = zoom(ramp, derive_generator(0))[:, 0, 50].int()
    spans = (rows[:, -1] - rows[:, 0]) / 198
    assert (rows.diff() >= 0).all()
    assert (float(spans.min()), float(spans.max())) == pytest.approx((0.7, 1), abs=0.02)


def test_a_class_a_hundred_times_smaller_comes_up_ten_times_as_often():
    task = ImageSet(numbered(0, 202), (torch.arange(202) >= 200).long(), ("big", "small"))
    recipe = replace(RECIPE, batch_size=20)
    epoch = list(Batches(task, Memory.empty((1, 8, 8)), METHODS["replay"], recipe, PLAIN).epoch(0))
    assert torch.cat([batch.labels for batch in epoch]).bincount().tolist() == [200, 20]
    assert epoch[0].log_shares.exp().tolist() == pytest.approx([200 / 220, 20 / 220])


def test_a_perturbation_follows_its_image_through_crops_and_flips():
    images = torch.randint(1, 256, (32, 3, 16, 16), generator=derive_generator(0)).byte()
    recipe = replace(RECIPE, attack_start="previous", augment=("crop", "flip"))
    task = ImageSet(images, torch.arange(32) % 2, (0, 1))
    dealt = Batches(task, Memory.empty((3, 16, 16)), METHODS["finetune"], recipe, PLAIN)
    for batch in dealt.epoch(0):
        batch.offsets.copy_(batch.images)
    (batch,) = dealt.epoch(1)
    visited = batch.offsets > 0
    assert visited.float().mean() > 0.9
    assert torch.allclose(batch.offsets[visited], batch.images[visited], atol=1e-3)


@pytest.mark.parametrize(("count", "held_out"), [(250, 4), (150, 0)])
def test_a_task_that_can_spare_the_watched_images_never_trains_on_them(count, held_out):
    dealt = batches(new=count, guard=4)
    trained = torch.cat([numbers(batch.images) for batch in dealt.epoch(0)]).unique()
    assert len(trained) == count - held_out
    assert (~torch.isin(numbers(dealt.watched[0]), trained)).sum() == held_out
