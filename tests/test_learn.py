import json
import shutil

import numpy as np
import pytest
import torch
from conftest import as_stored, folder, images_in, labelled, photos, same_tensors, teach
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import derpll
from derpll.cli import main
from derpll.data import disk, reading
from derpll.evaluation.metrics import paired_drop
from derpll.learner import Learner
from derpll.storage import History, ModelDirectory


def stored(directory):
    history = History.open(ModelDirectory(directory))
    return [{i.numpy().tobytes() for i in s.images} for s in (history.memory, history.held_out)]


def counts(directory):
    rows = derpll.info(directory)["images"]["classes"]
    return {row["class"]: (row["remembered"], row["held_out"]) for row in rows}


@pytest.fixture
def trained_on(monkeypatch):
    seen, learn = set(), Learner.learn

    def spy(learner, task, *arguments):
        seen.update(image.numpy().tobytes() for image in task.images[:])
        learn(learner, task, *arguments)

    monkeypatch.setattr(Learner, "learn", spy)
    return seen


def test_classes_arrive_in_folders_that_are_then_deleted(tmp_path, capsys):
    directory = str(tmp_path / "model")
    first = folder(tmp_path / "january", ant=30, bee=30)
    main(["learn", directory, str(first), "--steps=60", "--augment=none", "--eps=2/255"])
    shutil.rmtree(first)
    capsys.readouterr()
    main(["learn", directory, str(folder(tmp_path / "march", start=30, bee=10, cat=30)), "--json"])
    update = json.loads(capsys.readouterr().out)
    assert [(row["class"], row["new"], row["trained"]) for row in update["classes"]] == [
        ("ant", False, 0),
        ("bee", False, 8),
        ("cat", True, 24),
    ]
    assert (update["eps"], update["all"]["pgd20"], update["accepted"]) == (2 / 255, 100, True)
    assert derpll.load(directory).tasks == [[0, 1], [2]]
    assert (
        derpll.evaluate(directory, quiet=True)["class_incremental"].items() >= update["all"].items()
    )


def test_a_class_a_hundred_times_smaller_is_learned(tmp_path):
    teach(tmp_path, *labelled(ant=500, bee=5))
    scores = derpll.evaluate(tmp_path, *labelled(start=500, ant=20, bee=20), quiet=True)
    assert scores["class_incremental"]["clean"] == 100


def test_the_limit_covers_every_image_in_every_version_and_info_counts_them(tmp_path):
    for month, sizes in enumerate([{"ant": 6, "bee": 90}, {"ant": 90, "bee": 90}, {"cat": 3}]):
        teach(tmp_path, *labelled(start=100 * month, **sizes), epochs=1, memory=10)
        found = images_in(tmp_path)
        assert len(found) == len(set(found)) == derpll.info(tmp_path)["images"]["total"]
    assert counts(tmp_path) == {"ant": (7, 3), "bee": (7, 3), "cat": (3, 0)}
    teach(tmp_path, *labelled(dog=20), epochs=1, memory=4)
    assert counts(tmp_path) == {"ant": (3, 1), "bee": (3, 1), "cat": (3, 0), "dog": (3, 1)}
    assert len(images_in(tmp_path)) == 15


def test_nothing_else_of_the_users_is_stored(tmp_path):
    root = folder(tmp_path / "secret-place", ant=10, bee=10)
    exif = Image.Exif()
    exif[0x010F] = "secret-camera"
    Image.fromarray(photos("ant", 1, start=10)[0]).save(root / "ant/secret-name.png", exif=exif)
    teach(tmp_path / "model", root, epochs=1)
    derpll.report(tmp_path / "model")
    for path in filter(lambda path: path.is_file(), (tmp_path / "model").rglob("*")):
        assert b"secret" not in path.read_bytes()
        assert b"image/png" not in path.read_bytes()


def test_no_photo_is_ever_both_trained_on_and_held_out(tmp_path, trained_on):
    for count in (12, 40, 200):
        teach(tmp_path, *labelled(ant=count, bee=count), epochs=1, memory=6, holdout=5, seed=count)
        teach(tmp_path, *labelled(ant=count + 1), epochs=1, memory=12, holdout=11)
        held_out = stored(tmp_path)[1]
        assert held_out
        assert held_out.isdisjoint(trained_on)
        assert len(images_in(tmp_path)) == len(set(images_in(tmp_path)))


def test_a_copy_that_was_saved_anew_stays_on_its_own_side(tmp_path, trained_on):
    images, labels = labelled(ant=40, bee=40)
    images = images.clip(max=250)
    teach(tmp_path, np.concatenate([images, images + 1]), labels * 2, epochs=1)
    teach(tmp_path, images + 2, labels, epochs=1)
    held_out = stored(tmp_path)[1]
    assert len(held_out) >= 16
    for photo in images:
        copies = as_stored([photo, photo + 1, photo + 2])
        assert copies.isdisjoint(held_out) or copies.isdisjoint(trained_on)


def test_a_stored_image_under_another_label_is_refused(model, tmp_path):
    root = folder(tmp_path / "may", ant=40)
    (root / "ant").rename(root / "fox")
    with pytest.raises(derpll.InputError, match=r"is 'fox', and the model stores it as 'ant'"):
        teach(model, root)


def test_images_on_disk_teach_the_same_model(tmp_path, monkeypatch):
    teach(tmp_path / "a", *labelled(ant=30, bee=30), epochs=1, memory=5)
    for module in (disk, reading):
        monkeypatch.setattr(module, "BYTES_IN_MEMORY", 500)
    teach(tmp_path / "b", *labelled(ant=30, bee=30), epochs=1, memory=5)
    assert same_tensors(*(derpll.load(tmp_path / name).state_dict() for name in "ab"))
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


def test_the_same_command_does_not_learn_twice(model):
    before = derpll.info(model)
    assert teach(model, *labelled(dog=40, eel=40), epochs=12)["version"] == 2
    again = teach(model, *labelled(ant=40, bee=40, cat=40), memory=20)
    assert (again["version"], again["in_use"], derpll.info(model)) == (1, 2, before)


def test_the_gate_keeps_the_model_and_says_who_took_what(model, tmp_path, capsys):
    # A new class that looks just like ant takes some of its images.
    root = folder(tmp_path / "may", start=100, ant=60)
    (root / "ant").rename(root / "emmet")
    command = ["learn", str(model), str(root), "--lr=0.02", "--epochs=8", "--json"]
    before, files = derpll.info(model), images_in(model)
    with pytest.raises(SystemExit) as stop:
        main([*command, "--max-drop=5"])
    out, err = capsys.readouterr()
    old = json.loads(out)["old_classes"]
    assert (stop.value.code, json.loads(out)["accepted"]) == (1, False)
    assert (derpll.info(model), images_in(model)) == (before, files)
    assert old["drop"] == pytest.approx(old["before"]["pgd20"] - old["after"]["pgd20"], abs=1e-3)
    assert old["drop"] == pytest.approx(old["forgotten"] + old["taken_by_new_classes"], abs=1e-3)
    assert old["taken_by_new_classes"] > 5
    assert all(text in err for text in ("version 2 stays", "paired 95%", "forgotten", "taken"))
    main([*command, f"--max-drop={old['drop']}"])
    assert "Continuing after epoch 8" in capsys.readouterr().err
    assert derpll.info(model)["version"] == 3
    with pytest.raises(SystemExit) as stop:
        main([*command, "--max-drop=5"])
    assert (stop.value.code, "was accepted earlier" in capsys.readouterr().err) == (1, True)


def test_an_update_says_when_it_cannot_continue_the_last(model, tmp_path, capsys):
    root = folder(tmp_path / "may", start=100, ant=60)
    (root / "ant").rename(root / "emmet")
    command = ["learn", str(model), str(root), "--lr=0.02"]
    with pytest.raises(SystemExit):
        main([*command, "--epochs=8", "--max-drop=5"])
    assert "afresh" not in capsys.readouterr().err
    main([*command, "--epochs=1"])
    assert "this one starts afresh" in capsys.readouterr().err


def test_the_paired_interval_is_agresti_and_mins():
    # Their example: 1,600 people, of whom 150 changed one way and 86 the other.
    before = torch.tensor([True] * (794 + 150) + [False] * (86 + 570))
    after = torch.tensor([True] * 794 + [False] * 150 + [True] * 86 + [False] * 570)
    variance = (150.5 + 86.5 - 64**2 / 1602) / 1602**2
    expected = [0.04, *(64 / 1602 + side * 1.959964 * variance**0.5 for side in (-1, 1))]
    assert list(paired_drop(before, after)) == pytest.approx(expected)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_the_paired_interval_holds_its_estimate_and_never_vanishes(pairs):
    drop = paired_drop(*torch.tensor(pairs).T)
    assert -1 <= drop.low <= drop.value <= drop.high <= 1
    assert drop.low < drop.high


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"eps": "8/255"}, "created with eps 4/255"),
        ({"image_size": 16}, "created with image_size 8"),
        ({"backbone": "resnet18"}, "created with backbone small"),
        ({"holdout": 20}, "would leave none to remember"),
        ({"max_dorp": 1}, "Did you mean 'max_drop'"),
        ({"weights": "other.safetensors"}, "for the call that creates a model"),
        ({"method": "joint"}, "every class at once"),
    ],
)
def test_bad_settings_change_nothing(flags, message, model):
    before = derpll.info(model)
    with pytest.raises(derpll.InputError, match=message):
        teach(model, *labelled(fox=10), **flags)
    assert derpll.info(model) == before


def test_flags_are_remembered_and_defaults_follow_them(tmp_path):
    derpll.learn(tmp_path, *labelled(ant=9, bee=9), epochs=1, steps=2, augment="flip", quiet=True)
    derpll.learn(tmp_path, *labelled(cat=9), optimizer="sgd", quiet=True)
    recipe = derpll.info(tmp_path)["recipe"]
    assert [recipe[name] for name in ("epochs", "steps", "augment", "lr")] == [
        None,
        2,
        ["flip"],
        0.02,
    ]


def test_a_stream_that_cannot_start_again_loses_no_image(tmp_path):
    pairs = zip(*labelled(ant=20, bee=20), strict=True)

    class Once(torch.utils.data.IterableDataset):
        def __iter__(self):
            return pairs

    assert [row["trained"] for row in teach(tmp_path, Once(), epochs=1)["classes"]] == [16, 16]


def test_weights_whose_manifest_is_gone_are_left_alone(model):
    (model / "model.json").unlink()
    with pytest.raises(derpll.InputError, match=r"model\.json is missing"):
        teach(model, *labelled(fox=9, gnu=9))
    assert len(list(model.glob("*.safetensors"))) == 4


def test_numbers_are_not_taken_for_a_named_models_classes(model):
    with pytest.raises(derpll.InputError, match="numbers as labels"):
        teach(model, photos("fox", 10), [0] * 10)


def test_a_first_call_that_is_refused_leaves_nothing(tmp_path):
    root = folder(tmp_path / "january", ant=10)
    with pytest.raises(derpll.InputError, match="at least two classes"):
        teach(tmp_path / "model", root)
    with pytest.raises(derpll.InputError, match="directory first and the images second"):
        teach(root, tmp_path / "model")
    assert [path.name for path in (*tmp_path.iterdir(), *root.iterdir())] == ["january", "ant"]


def test_a_finished_run_can_go_on_learning(run_tiny, tiny):
    run_tiny()
    with pytest.raises(derpll.InputError, match="max_drop needs held-out images"):
        teach(tiny["out"], *labelled(fox=20), max_drop=5)
    teach(tiny["out"], *labelled(fox=20))
    assert derpll.load(tiny["out"]).classes == [0, 1, 2, 3, "fox"]
    assert [derpll.info(tiny["out"])["recipe"][name] for name in ("eps", "lr")] == [8 / 255, 3e-3]
    assert derpll.rollback(tiny["out"])["classes"] == [0, 1, 2, 3]
    with pytest.raises(derpll.InputError, match="has learned more since its run"):
        run_tiny()
