import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import as_stored, images_in, labelled, photos, teach
from torch import nn

import derpll
from derpll.cli import main
from derpll.storage import FORMAT_VERSION

PROBES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
FIXTURES = Path(__file__).parent / "formats"


def test_rollback_returns_to_the_previous_version_and_can_be_undone(model):
    logits, scores = derpll.load(model)(PROBES), derpll.evaluate(model, quiet=True)
    teach(model, *labelled(fox=30))
    newest = derpll.load(model)(PROBES)
    assert derpll.rollback(model)["version"] == 2
    assert torch.equal(derpll.load(model)(PROBES), logits)
    assert derpll.evaluate(model, quiet=True) == scores
    derpll.rollback(model, to=3)
    assert torch.equal(derpll.load(model)(PROBES), newest)


def test_an_update_after_a_rollback_owes_nothing_to_the_version_undone(model, tmp_path):
    straight = shutil.copytree(model, tmp_path / "straight")
    teach(model, *labelled(fox=30))
    derpll.rollback(model)
    assert [teach(each, *labelled(gnu=30))["version"] for each in (model, straight)] == [4, 3]
    assert torch.equal(derpll.load(model)(PROBES), derpll.load(straight)(PROBES))
    assert sorted(images_in(model)) == sorted(images_in(straight))


def test_only_the_last_versions_keep_their_weights(model):
    teach(model, *labelled(fox=30), keep=2)
    assert [version["kept"] for version in derpll.info(model)["versions"]] == [False, True, True]
    assert len(list(model.glob("model.weights.*"))) == 2
    derpll.rollback(model)
    for to, message in ((None, "no version before 2"), (1, "Choose from: 2, 3")):
        with pytest.raises(derpll.InputError, match=message):
            derpll.rollback(model, to=to)


def test_a_damaged_version_is_not_rolled_back_to(model):
    for path in model.glob("model.weights.*"):
        if len(safetensors.torch.load_file(path)["head_bias"]) == 3:
            path.write_bytes(b"")
    with pytest.raises(derpll.InputError, match="cut short"):
        derpll.rollback(model)
    assert len(derpll.load(model).classes) == 5


def test_forget_removes_the_output_and_the_images_from_every_version(model, capsys):
    logits = {}
    for number in (1, 2):
        derpll.rollback(model, to=number)
        logits[number] = derpll.load(model)(PROBES)
    main(["forget", str(model), "bee"])
    assert "20 stored images from every kept version. The weights are not unlearned" in (
        capsys.readouterr().out
    )
    assert as_stored(photos("bee", 40)).isdisjoint(images_in(model))
    assert (len(images_in(model)), '"bee"' in (model / "model.json").read_text()) == (80, False)
    for number, rest in ((1, [0, 2]), (2, [0, 2, 3, 4])):
        derpll.rollback(model, to=number)
        torch.testing.assert_close(derpll.load(model)(PROBES), logits[number][:, rest])
        scores = derpll.evaluate(model, quiet=True)["class_incremental"]
        assert (scores["clean"], scores["images"]) == (100, 6 * len(rest))
    teach(model, *labelled(bee=40))
    assert derpll.load(model).classes == ["ant", "cat", "dog", "eel", "bee"]


def test_a_version_goes_with_its_last_class_but_the_model_does_not(model):
    for name in ("ant", "bee", "cat", "dog"):
        about = derpll.forget(model, name)
    assert ([version["version"] for version in about["versions"]], about["tasks"]) == (
        [2],
        [["eel"]],
    )
    with pytest.raises(derpll.InputError, match="only class"):
        derpll.forget(model, "eel")
    with pytest.raises(derpll.InputError, match="Did you mean 'eel'"):
        derpll.forget(model, "eels")


def test_forget_removes_a_runs_page_of_remembered_images(run_tiny, tiny):
    run_tiny()
    page = derpll.report(tiny["out"])
    derpll.forget(tiny["out"], 1)
    assert not page.exists()
    assert "image/png" not in derpll.report(tiny["out"]).read_text(encoding="utf-8")


def test_the_report_covers_every_version(model):
    teach(model, *labelled(**{"<b>fox": 30}))
    page = derpll.report(model)
    text = page.read_text(encoding="utf-8")
    assert all(f"Version {number}. Class-incremental" in text for number in (1, 2, 3))
    assert ("&lt;b&gt;fox (new)" in text, "<b>" in text) == (True, False)
    assert (page.parent / "plots/history.pdf").exists()


def tiny_backbone(channels):
    return nn.Sequential(nn.Conv2d(channels, 4, 8), nn.BatchNorm2d(4), nn.ReLU())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_fixture_of_each_format_opens_whole(version, tmp_path):
    """Each has learned ant and bee, and then cat, with `memory=5` and `tiny_backbone`.

    From format 2 on, a limit in bytes has made its memory lossy.
    """
    directory = shutil.copytree(FIXTURES / str(version), tmp_path / "model")
    own = {"backbone": tiny_backbone}
    images, labels = labelled(start=50, ant=2, bee=2, cat=2)
    assert [answer["class"] for answer in derpll.predict(directory, images, **own)] == labels
    about = derpll.info(directory)
    assert (about["images"]["remembered"], about["images"]["held_out"]) == (12, 3)
    score = derpll.evaluate(directory, **own)["class_incremental"]
    assert score.items() >= about["versions"][1]["update"]["all"].items()
    assert derpll.rollback(directory)["classes"] == ["ant", "bee"]
    assert teach(directory, *labelled(dog=10), **own)["version"] == 3
