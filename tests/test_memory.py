"""Limits in bytes, and totals."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import PLAIN, RECIPE, labelled, same_tensors, teach
from hypothesis import given
from hypothesis import strategies as st

import derpll
from derpll.config.resolve import resolve
from derpll.config.settings import MemoryLimits
from derpll.data.reading import keys_of
from derpll.learner import Learner
from derpll.memory import Allowance, Memory, codec
from derpll.runtime import derive_generator
from derpll.storage import History, ModelDirectory

QUICK = replace(RECIPE, epochs=1, memory=None, selector="random", guard=0)
TASKS = (["Bag", "Sandal"], ["Dress", "Coat"])


def learned(sample, tasks=TASKS, **changes):
    """The memory after each task."""
    learner, memories = Learner.create((1, 28, 28), replace(QUICK, **changes), PLAIN), []
    for classes in tasks:
        learner.learn(sample.train.only(classes))
        memories.append(learner.memory)
    return memories


def bytes_on_disk(directory):
    kinds = ("memory", "held_out")
    return sum(path.stat().st_size for kind in kinds for path in directory.glob(f"*.{kind}.*"))


@given(st.integers(1, 4), st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 3, 256]))
def test_lossless_codes_come_back_exactly_and_are_never_longer(channels, height, width, levels):
    shape = (channels, height, width)
    images = torch.randint(levels, (2, *shape), generator=derive_generator(0)).byte()
    codes = [codec.encode(image, codec.LOSSLESS) for image in images]
    assert torch.equal(codec.decode(codes, shape), images)
    assert max(map(len, codes)) <= channels * height * width


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 50)), max_size=30),
    st.integers(1, 12),
    st.integers(0, 400),
)
def test_a_class_keeps_the_longest_start_that_is_within_both_limits(rows, count, size):
    labels = torch.tensor([label for label, _ in rows], dtype=torch.long)
    blank = torch.zeros(len(rows), 1, 8, 8, dtype=torch.uint8)
    memory = Memory.of(blank, labels, [bytes(length) for _, length in rows])
    kept = Allowance(count, size, 3).admits(memory, Memory.empty((1, 8, 8)))
    for row, (label, _) in enumerate(rows):
        costs = [length + 16 for other, length in rows[: row + 1] if other == label]
        assert kept[row] == (len(costs) <= count and sum(costs) <= size)


@pytest.mark.parametrize("method", ["calibrated", "der++"])
def test_a_budget_is_filled_and_the_file_stays_within_it(method, sample):
    memory = learned(sample, memory_bytes="10images", method=method)[-1]
    assert 0.95 * 4 * 7840 < len(safetensors.torch.save(memory.tensors())) <= 4 * 7840
    assert memory.sizes(4).min() >= 25


def test_what_is_stored_looks_like_its_original_and_is_what_the_selector_saw(sample):
    seen = []

    def selector(pool, quota):
        seen.append(pool.images)
        return torch.cat([rows[:quota] for rows in pool.classes()])

    own = resolve({"selector": selector}).selector
    (memory,) = learned(sample, TASKS[:1], memory_bytes=8000, selector=own)
    task = sample.train.only(TASKS[0])
    rows = (memory.keys[:, None] == keys_of(task.images)).int().argmax(1)
    assert torch.equal(memory.labels, task.labels[rows])
    assert torch.equal(Memory.from_tensors(memory.tensors(), (1, 28, 28)).images, seen[0][rows])
    assert 0 < (memory.images.float() - task.images[rows]).abs().mean() < 10


def test_quality_rises_with_the_bytes_for_each_image_until_nothing_is_lost(sample):
    task, errors = sample.train.only(TASKS[0]), []
    for size in (6000, 9000, 20_000):
        (memory,) = learned(sample, TASKS[:1], memory=20, memory_bytes=size)
        assert memory.sizes(2).min() >= 18
        assert memory.sizes(2).max() <= 20
        rows = (memory.keys[:, None] == keys_of(task.images)).int().argmax(1)
        errors.append((memory.images.float() - task.images[rows]).abs().mean())
    assert errors[0] > errors[1] > errors[2] == 0


@pytest.mark.parametrize("limit", [{"memory_total": 41}, {"memory_total_bytes": 20_000}], ids=str)
def test_a_total_is_shared_out_again_and_nothing_is_encoded_twice(limit, sample):
    first, second = learned(sample, **limit)
    for label in (0, 1):
        before, after = (each.take(each.labels == label).codes for each in (first, second))
        assert after == before[: len(after)]
        assert len(after) == pytest.approx(len(before) / 2, rel=0.2)
    assert len(second) <= limit.get("memory_total", 1000)
    assert second.costs().sum() <= limit.get("memory_total_bytes", 10**6)


@pytest.mark.parametrize(
    "limit", [{"memory_total": 3}, {"memory_bytes": 200}, {"memory_total_bytes": "1kB"}], ids=str
)
def test_a_limit_that_leaves_a_class_nothing_is_refused_before_training(limit, tiny, tmp_path):
    (name,) = limit
    message = f"(?=.*Raise).*{name}" + (".*4 classes" if "total" in name else r" to \d+,")
    with pytest.raises(derpll.InputError, match=message):
        derpll.run(**tiny | {"memory": None} | limit)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("limits", "remedy"),
    [
        (
            {"memory_bytes": "20kB", "memory_total_bytes": 300},
            r"Raise memory_total_bytes to \d+ for 2",
        ),
        ({"memory_bytes": 100, "memory_total_bytes": "1MB"}, r"Raise memory_bytes to \d+,"),
        ({"memory_total": 1}, "Raise it to 2 or more"),
        ({"memory_total": "5MB"}, "as memory_total_bytes"),
    ],
    ids=str,
)
def test_a_refusal_names_only_the_limit_at_fault(limits, remedy, sample, tmp_path, capsys):
    task = sample.train.only(["Bag", "Sandal"])
    with pytest.raises(derpll.InputError, match=remedy):
        derpll.learn(tmp_path / "model", task.images, task.labels, **limits)
    assert "is full" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("30720", 30720), ("300kB", 300_000), ("1.5 MiB", 3 << 19), ("2k", 2000), ("10 Images", 7840)],
)
def test_a_size_may_have_a_unit_and_replaces_the_presets_limit(text, size):
    settings = resolve({"memory_bytes": text})
    assert Allowance.of(settings, (1, 28, 28), 640) == Allowance.of(
        MemoryLimits(None, size), (1, 28, 28), 640
    )


@pytest.mark.parametrize("text", ["1,000kB", "lots", "0", "-5", "0images", "1.2.3kB", "5kBs", 0.5])
def test_a_size_that_is_none_is_refused(text):
    with pytest.raises(derpll.InputError, match="memory_bytes cannot be"):
        resolve({"memory_bytes": text})


def test_a_condensed_run_resumes_to_the_same_model(run_tiny, tmp_path, monkeypatch):
    flags = {"memory": None, "memory_bytes": 2000, "method": "der++", "attack": "pgd"}
    run_tiny(**flags, out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr("derpll.experiments.runner.score_tasks", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_tiny(**flags)
    run_tiny(**flags)
    whole, resumed = (ModelDirectory(tmp_path / name) for name in ("whole", "run"))
    assert whole.open_memory().is_condensed()
    assert whole.open_memory().codes == resumed.open_memory().codes
    assert same_tensors(whole.open_model().state_dict(), resumed.open_model().state_dict())


def clothes(sample, *classes):
    chosen = sample.train.only(classes)
    return chosen.images, np.array(classes)[chosen.labels]


def test_learn_condenses_by_default_and_counts_the_held_out_images(sample, tmp_path):
    teach(tmp_path, *clothes(sample, *TASKS[0]), epochs=1, attack="pgd")
    images = derpll.info(tmp_path)["images"]
    assert (images["held_out"], images["remembered"] > 2 * 150) == (60, True)
    assert bytes_on_disk(tmp_path) - 640 <= images["bytes"] <= 2 * 130 * 784 - 640
    held = History.open(ModelDirectory(tmp_path)).held_out
    assert torch.isin(keys_of(held.images), keys_of(sample.train.images)).all()


def test_a_model_keeps_to_its_total_through_updates_and_forgetting(sample, tmp_path):
    flags = {"epochs": 1, "attack": "pgd"}
    teach(tmp_path, *clothes(sample, *TASKS[0]), memory_total_bytes="40kB", method="der++", **flags)
    first = History.open(ModelDirectory(tmp_path)).memory
    for classes in (TASKS[1], ["Coat", "Bag"]):
        teach(tmp_path, *clothes(sample, *classes), **flags)
        assert 36_000 < bytes_on_disk(tmp_path) <= 40_000
        history = History.open(ModelDirectory(tmp_path))
        assert len(history.memory.keys.unique()) == len(history.memory)
        assert not torch.isin(history.held_out.keys, first.keys).any()
    assert (history.memory.labels[: history.versions[0].remembered] < 2).all()
    derpll.forget(tmp_path, "Bag")
    left, before = History.open(ModelDirectory(tmp_path)).memory, history.memory
    assert left.codes == before.take(before.labels > 0).codes
    assert torch.allclose(left.logits, before.logits[before.labels > 0, 1:], equal_nan=True)


@pytest.mark.parametrize("size", [{}, {"memory_bytes": "1MB"}], ids=["raw", "lossless"])
def test_exact_images_are_compressed_before_any_is_deleted_and_only_once(size, sample, tmp_path):
    flags, memories = {"epochs": 1, "attack": "pgd", "holdout": 0}, []
    for classes, limits in (
        (TASKS[0], {"memory": 30} | size),
        (TASKS[1], {"memory_bytes": "12images"}),
        (["Coat"], {"memory_bytes": "6images"}),
    ):
        images, labels = clothes(sample, *classes)
        teach(tmp_path, images[::4], labels[::4], selector="random", **flags, **limits)
        memory = History.open(ModelDirectory(tmp_path)).memory
        memories.append(memory.take(memory.labels == 0))
    exact, squeezed, cut = memories
    assert len(squeezed) >= 27
    assert torch.equal(squeezed.keys, exact.keys[: len(squeezed)])
    assert 0 < (squeezed.images.float() - exact.images[: len(squeezed)]).abs().mean() < 10
    assert cut.codes == squeezed.codes[: len(cut)]
    assert bytes_on_disk(tmp_path) <= 4 * 6 * 784


def test_a_smaller_share_takes_held_out_images_only_when_a_class_is_over_it(tmp_path, capsys):
    def update(*names, **limits):
        images = labelled(**dict.fromkeys(names, 20))
        derpll.learn(tmp_path, *images, epochs=1, attack="pgd", **limits)
        return derpll.info(tmp_path)["images"]["classes"][0], capsys.readouterr().err

    first, _ = update("ant", "bee", memory_total=200)
    assert (first["remembered"], first["held_out"]) == (16, 4)
    assert update("cat", memory_total=60)[0] == first
    tight, said = update("dog", memory_total=12)
    assert (tight["remembered"], tight["held_out"]) == (3, 0)
    assert "limit becomes 12 images in all, in place of 60 images in all." in said
    assert (
        "deletes 51 stored images over the limits, 12 of them held out, which leaves none" in said
    )


def test_a_repeated_update_neither_passes_an_empty_gate_nor_hides_the_limit(tmp_path, capsys):
    def update(*names, **flags):
        images = labelled(**dict.fromkeys(names, 10))
        derpll.learn(tmp_path, *images, epochs=1, attack="pgd", **flags)

    update("ant", "bee", memory=5)
    update("cat", memory=3)
    update("ant", "bee", memory=5, max_drop=0)
    assert "The limit stays 3 images for each class." in capsys.readouterr().err
    with pytest.raises(derpll.InputError, match="version 2 was scored on none"):
        update("cat", memory=3, max_drop=0)


def test_a_limit_that_would_empty_an_old_class_is_refused(sample, tmp_path):
    teach(tmp_path, *clothes(sample, *TASKS[0]), epochs=1, attack="pgd", memory=10)
    images, labels = clothes(sample, *TASKS[1])
    with pytest.raises(derpll.InputError, match="none of the stored images of 'Bag', 'Sandal'"):
        teach(tmp_path, images // 64, labels, memory_bytes=320)  # so faint that they would fit
    assert derpll.info(tmp_path)["images"]["total"] == 20


def test_the_limit_that_a_refusal_names_works_and_is_plotted(tiny, tmp_path):
    flags = tiny | {"memory": None, "epochs": 1, "attack": "pgd", "quiet": True}
    with pytest.raises(derpll.InputError, match="memory_bytes to") as refusal:
        derpll.run(**flags, memory_bytes=100)
    count = math.ceil(int(re.search(r"memory_bytes to (\d+)", str(refusal.value))[1]) / 192)
    derpll.compare(**flags, memory_bytes=f"{count}images,20images", seeds=1)
    derpll.report(tiny["out"])
    assert (tmp_path / "run/report/plots/against-memory-bytes.pdf").exists()
