"""Evaluations as a whole: their folders, their continuing, and their place in runs and models."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import PLAIN, blobs, labelled, linear_model, same_tensors
from test_versions import tiny_backbone

import derpll
from derpll.cli import main
from derpll.config import Settings
from derpll.data import ImageSet
from derpll.evaluation import PROTOCOLS, Ledger, judge
from derpll.events import ignore
from derpll.experiments.scoring import score_finally
from derpll.runtime import derive_generator
from derpll.storage import evaluations

RADII = [0.1, 0.2, 0.3]


@pytest.fixture
def run(run_tiny, tiny):
    run_tiny(epochs=10)
    return Path(tiny["out"])


@pytest.fixture
def batches(monkeypatch):
    """Batches of 8. `batches.stop_at` interrupts that one, and `batches.count` counts them."""
    attack = judge.Assault.__call__

    def counted(*arguments):
        counted.count += 1
        if counted.count == counted.stop_at:
            raise KeyboardInterrupt
        return attack(*arguments)

    counted.count = counted.stop_at = 0
    monkeypatch.setattr(judge, "images_per_pass", lambda *_: 8)
    monkeypatch.setattr(judge.Assault, "__call__", counted)
    return counted


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", np.inf, 0.05), ("l2", 2, 0.5)])
def test_saved_images_are_in_the_ball_and_score_the_same_for_anyone(
    norm, order, eps, run, tmp_path
):
    out, model, radii = tmp_path / "attacked", derpll.load(run), [0, 2 * eps, 3 * eps, 4 * eps]
    figures = derpll.evaluate(run, eps=radii, norm=norm, out=out, save_adversarial=True)
    clean, labels = np.load(out / "clean.npy"), torch.tensor(np.load(out / "labels.npy"))
    assert json.loads((out / "evaluation.json").read_text())["curve"] == figures["curve"]
    assert len({point["task_aware"]["robust"] for point in figures["curve"]}) > 2
    for point in figures["curve"]:
        for protocol in ("class_incremental", "task_aware"):
            images = np.load(out / point[protocol]["file"])
            change = (images.astype(float) - clean).reshape(len(clean), -1)
            assert np.linalg.norm(change, order, axis=1).max() <= point["eps"]
            assert 0 <= images.min() <= images.max() <= 1
            logits = model(torch.tensor(images))
            if protocol == "task_aware":
                logits[torch.arange(4) // 2 != labels[:, None] // 2] = -torch.inf
            right = (logits.argmax(1) == labels).double().mean().item()
            assert 100 * right == pytest.approx(point[protocol]["robust"], abs=1e-3)


@pytest.mark.parametrize("saves", [False, True], ids=["in the model", "with images"])
def test_an_interrupted_evaluation_continues_to_the_same_result(saves, run, tmp_path, batches):
    def evaluate(name):
        options = {"out": tmp_path / name, "save_adversarial": True} if saves else {}
        return derpll.evaluate(run, eps=0.2, **options)

    before, expected = sorted(run.iterdir()), evaluate("whole")
    total, batches.count, batches.stop_at = batches.count, 0, 6
    with pytest.raises(KeyboardInterrupt):
        evaluate("cut")
    assert evaluate("cut") == expected
    assert batches.count == total + 1
    assert sorted(run.iterdir()) == before
    if saves:
        assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")


def test_progress_is_on_disk_before_any_interruption(run, batches, monkeypatch):
    monkeypatch.setattr(evaluations, "_SECONDS_BETWEEN_WRITES", 0)
    seen, note = [], evaluations.Folder.note

    def watched(folder, *arguments):
        note(folder, *arguments)
        seen.append(len(evaluations.Record(folder.path / "progress.json").read("verdicts")[1][0]))

    monkeypatch.setattr(evaluations.Folder, "note", watched)
    derpll.evaluate(run, attack="pgd")
    assert seen == list(range(1, batches.count + 1))


@pytest.mark.parametrize("change", ["eps", "seed", "attack", "images", "labels", "model"])
def test_a_folder_is_never_continued_by_another_evaluation(change, linear, tmp_path, batches):
    weights, images = linear
    first = {"model": linear_model(weights), "images": images[:40], "labels": [0, 1] * 20}
    others = {"eps": 0.01, "seed": 1, "attack": "pgd", "labels": [1, 0] * 20}
    others |= {"images": torch.cat([images[:39], images[:1]]), "model": linear_model(2 * weights)}
    batches.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        derpll.evaluate(**first, out=tmp_path)
    with pytest.raises(derpll.InputError, match="holds another evaluation"):
        derpll.evaluate(**first | {change: others[change]}, out=tmp_path)


def test_a_folder_of_other_files_is_left_alone(run, tmp_path):
    (out := tmp_path / "mine").mkdir()
    (out / "labels.npy").write_text("mine")
    with pytest.raises(derpll.InputError, match="is not empty"):
        derpll.evaluate(run, out=out, save_adversarial=True)
    assert files_in(out) == {"labels.npy": b"mine"}


def test_a_directory_that_cannot_be_written_is_still_scored(run, capsys, monkeypatch):
    monkeypatch.setattr(evaluations, "_SECONDS_BETWEEN_WRITES", 0)
    (run / "evaluations").write_text("in the way")
    assert len(derpll.evaluate(run, eps=RADII, attack="pgd")["curve"]) == 3
    assert "Progress is not being saved" in capsys.readouterr().err


def test_the_report_plots_a_sweep_until_the_model_changes(run, capsys):
    main(["evaluate", str(run), "--eps", "0,0.3,8/255"])
    out = capsys.readouterr().out
    assert "the strong attack at L∞ ε = 8/255, on 32 test images" in out
    assert [line.split()[0] for line in out.split("At each ε\n")[1].splitlines()[1:4]] == [
        *("0", "8/255", "0.3")
    ]
    assert "Accuracy against ε" in derpll.report(run).read_text()
    assert (run / "report/plots/2-against-eps.pdf").exists()
    derpll.forget(run, 3)
    assert not list(run.glob("evaluations/*/*"))
    derpll.evaluate(run, eps=RADII, attack="pgd")
    derpll.learn(run, *labelled(ant=10), epochs=1, quiet=True)
    assert "Accuracy against ε" not in derpll.report(run).read_text()


def test_a_networks_evaluation_has_a_report(linear, tmp_path):
    model, images = linear_model(linear[0]), linear[1][:40]
    model.classes = ["<b>", "b", "c", "d"]
    derpll.evaluate(model, images, model(images).argmax(1), eps=[0.01, 0.02], out=tmp_path)
    page = derpll.report(tmp_path).read_text()
    assert "Accuracy against ε" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_attacks_are_counted_by_the_age_of_the_task_that_they_lead_to(run):
    figures = derpll.evaluate(run, eps=0.4)
    sent = figures["class_incremental"]["destinations"]
    moves = [(pair["to"] // 2 - pair["from"] // 2, pair["images"]) for pair in sent["pairs"]]
    for name, move in (("to_newer_task", 1), ("to_older_task", -1), ("within_task", 0)):
        assert sent[name] == sum(count for each, count in moves if each == move)
    score = figures["class_incremental"]
    assert sum(count for _, count in moves) == round((score["clean"] - score["robust"]) * 0.32) > 0
    aware = figures["task_aware"]["destinations"]
    assert aware["to_newer_task"] == aware["to_older_task"] == 0 < aware["within_task"]
    arrays = blobs()
    old = arrays["y_test"] < 2
    figures = derpll.evaluate(run, arrays["x_test"][old], arrays["y_test"][old], eps=0.4)
    sent = figures["class_incremental"]["destinations"]
    assert sent["to_older_task"] == 0 < sent["to_newer_task"]


def test_a_run_is_scored_on_its_own_split_or_says_that_the_data_has_changed(run_tiny, tiny):
    results = run_tiny(validation=0.25)
    figures = derpll.evaluate(tiny["out"])
    assert (figures["split"], figures["class_incremental"]["images"]) == ("validation", 24)
    assert figures["class_incremental"]["clean"] == results["final"]["class_incremental"]["clean"]
    np.savez(tiny["dataset"], **blobs(train=20))
    with pytest.raises(derpll.InputError, match="no longer the data of this run"):
        derpll.evaluate(tiny["out"])


def test_another_final_attack_trains_nothing_again(run_tiny, tiny):
    first = run_tiny(attack="pgd", subset=11, eps=0.15)
    weights = derpll.load(tiny["out"]).state_dict()
    second = run_tiny(subset=11, eps=0.15)
    assert same_tensors(derpll.load(tiny["out"]).state_dict(), weights)
    assert second["timings"]["learning"] == first["timings"]["learning"]
    for protocol, final in second["final"].items():
        earlier = first["final"][protocol]
        assert (earlier["robust_attack"], earlier["robust_images"]) == ("pgd20", 32)
        assert earlier["robust"] == earlier["pgd20"]
        assert (final["robust_attack"], final["robust_images"]) == ("strong", 11)
        assert final["robust"] <= final["pgd20"] == earlier["pgd20"]
    assert second["evaluation"]["subset_of"] == 32


@pytest.mark.parametrize("seed", range(10))
def test_a_runs_subset_is_never_easier_than_all_its_images(seed):
    # The model is right everywhere, so only the earlier verdicts, drawn at random, break an image.
    labels, noise = torch.arange(200) % 4, derive_generator(seed)
    images = ImageSet(torch.eye(4)[labels].view(-1, 1, 2, 2), labels, (0, 1, 2, 3))
    learner = SimpleNamespace(model=linear_model(torch.eye(4)), runtime=PLAIN)
    stood = torch.rand(2, 200, generator=noise) < 0.6
    last = {
        protocol: list(torch.stack([torch.ones_like(each), each]).chunk(2, dim=1))
        for protocol, each in zip(PROTOCOLS, stood, strict=True)
    }
    settings = Settings(subset=13, seed=seed, eps=0)
    figures = score_finally(learner, images, [[0, 1], [2, 3]], last, settings, Ledger(), ignore)
    for protocol, each in zip(PROTOCOLS, stood, strict=True):
        assert 0 < figures[protocol]["robust"] <= int(each.sum()) / 2


def test_a_comparison_scores_finished_cells_by_the_attack_asked_for(tiny):
    grid = tiny | {"memory": [2, 5], "seeds": 1, "quiet": True}
    assert derpll.compare(**grid, attack="pgd")["rows"][0]["robust_attack"] == "pgd20"
    summary = derpll.compare(**grid)
    assert [row["robust_attack"] for row in summary["rows"]] == ["strong", "strong"]
    assert len(list(Path(tiny["out"], "cells").iterdir())) == 2


def test_training_under_l2_uses_that_ball(run_tiny, tiny):
    lengths = []

    def objective(batch, student, teacher):
        attacked = student.attack_labels(batch.images, batch.labels)
        lengths.append((attacked - batch.images).flatten(1).norm(dim=1))
        return {"label": torch.nn.functional.cross_entropy(student(attacked), batch.labels)}

    results = run_tiny(norm="L2", method=objective)
    assert 0.49 < torch.cat(lengths).max() <= 0.5
    assert (results["config"]["norm"], results["final"]["task_aware"]["eps"]) == ("l2", 0.5)
    assert derpll.evaluate(tiny["out"])["norm"] == "l2"
    assert derpll.evaluate(tiny["out"], norm="linf")["eps"] == 8 / 255
    assert "L∞" not in derpll.report(tiny["out"]).read_text()


def test_a_model_keeps_its_norm_and_gates_on_the_strong_attack(tmp_path):
    model, options = tmp_path / "model", {"epochs": 10, "quiet": True}
    derpll.learn(model, *labelled(ant=30, bee=30), norm="l2", eps=2, **options)
    with pytest.raises(derpll.InputError, match="created with norm l2"):
        derpll.learn(model, *labelled(cat=30), norm="linf", **options)
    update = derpll.learn(model, *labelled(cat=30), **options)
    old = update["old_classes"]
    assert (update["attack"], update["norm"], update["eps"]) == ("strong", "l2", 2)
    assert old["drop"] == pytest.approx(old["before"]["robust"] - old["after"]["robust"], abs=1e-3)
    assert derpll.evaluate(model)["class_incremental"]["robust"] == update["all"]["robust"]


def test_a_directory_from_before_norms_and_strong_attacks_is_scored_and_reported(tmp_path):
    model = shutil.copytree(Path(__file__).parent / "formats" / "1", tmp_path / "model")
    assert derpll.evaluate(model, backbone=tiny_backbone)["norm"] == "linf"
    assert "under PGD-20 at L∞" in derpll.report(model).read_text()
    derpll.learn(model, *labelled(gnu=10), backbone=tiny_backbone, epochs=1, quiet=True)
    assert "PGD-20 or the strong attack at L∞" in derpll.report(model).read_text()


def test_a_kept_audit_outlives_the_same_evaluation_without_one(linear, tmp_path):
    model, images = linear_model(linear[0]), linear[1][:40]
    for audit in (True, False):
        derpll.evaluate(model, images, model(images).argmax(1), subset=9, audit=audit, out=tmp_path)
        assert json.loads((tmp_path / "evaluation.json").read_text())["audit"]["images"] == 9
