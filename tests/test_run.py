import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import blobs

import derpll
from derpll.objectives import METHODS
from derpll.reporting import results_text


def test_the_results_describe_the_model_that_was_saved(coarse, coarse_file, tmp_path):
    settings = {"preset": "demo", "epochs": 3, "class_order": "random", "precision": "fp32"}
    results = derpll.run(dataset=coarse_file, out=tmp_path, quiet=True, **settings)
    assert results == json.loads((tmp_path / "results.json").read_text())
    model = derpll.load(tmp_path)
    assert model.classes == results["class_order"] == results["config"]["class_order"]
    assert not model.training
    test = coarse.test.only(model.classes)
    for protocol, tasks in (("class_incremental", None), ("task_aware", model.tasks)):
        score = derpll.evaluate(model, test.images, test.labels, tasks=tasks, attack="pgd")
        final = results["final"][protocol]
        assert final["clean"] == pytest.approx(100 * score.clean, abs=0.11)
        assert final["pgd20"] == pytest.approx(100 * score.robust, abs=0.5)
        assert 30 < final["robust"] <= final["pgd20"] < final["clean"]
        assert (final["robust_attack"], final["robust_images"], final["images"]) == (
            "strong",
            200,
            1000,
        )
        matrix = [[task["pgd20"] for task in s[protocol]["tasks"]] for s in results["stages"]]
        drops = [max(row[task] for row in matrix[task:4]) - matrix[4][task] for task in range(4)]
        assert final["forgetting"]["pgd20"] == pytest.approx(np.mean(drops))
    assert (
        results["final"]["class_incremental"]["robust"]
        < results["final"]["class_incremental"]["pgd20"] - 1
    )
    assert results["versions"]["derpll"] == derpll.__version__
    assert results["timings"]["total"] > results["timings"]["learning"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_the_newest_task(method, run_tiny):
    results = run_tiny(method=method, epochs=25)
    assert [stage["tasks_learned"] for stage in results["stages"]] == (
        [2] if method == "joint" else [1, 2]
    )
    assert results["stages"][-1]["task_aware"]["tasks"][1]["pgd20"] > 90
    assert (results["final"]["task_aware"]["forgetting"] is None) == (method == "joint")


def test_the_paper_preset_runs(run_tiny, tiny):
    np.savez(tiny["dataset"], **blobs(train=8, test=2))
    results = run_tiny(preset="paper", epochs=1, batch_size=48, selection_rounds=1, subset=2)
    assert (results["config"]["gamma"], results["config"]["attack_steps"]) == (0.1, 10)
    assert sum(p.numel() for p in derpll.load(tiny["out"]).parameters()) == 11_168_832 + 4 * 513


@pytest.mark.parametrize("labels", [(3, 17, 40), ("ant", "bee", "ü")])
def test_labels_come_back_as_given_and_name_the_right_logits(labels, run_tiny, tiny):
    arrays = blobs(labels, shape=(8, 8))
    np.savez(tiny["dataset"], **arrays)
    run_tiny(num_tasks=2, class_order=labels[::-1], epochs=20)
    model = derpll.load(tiny["out"])
    assert model.classes == list(labels[::-1])
    predicted = model(torch.tensor(arrays["x_test"][:, None] / 255).float()).argmax(1)
    assert [model.classes[position] for position in predicted] == arrays["y_test"].tolist()


def test_the_csv_holds_the_figures_of_the_json(run_tiny, tiny):
    results = run_tiny()
    with Path(tiny["out"], "results.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    table = {
        (r["protocol"], r["measure"], r["after_task"], r["task"], r["attack"]): r for r in rows
    }
    assert len(table) == len(rows) == 2 * (2 * (2 + 3 + 4) + 1)
    final = results["final"]["class_incremental"]
    row = table["class_incremental", "accuracy", "2", "all", "pgd20"]
    figures = [float(row[column]) for column in ("eps", "images", "percent", "low", "high")]
    assert figures == [8 / 255, 32, final["pgd20"], *final["pgd20_interval"]]
    row = table["class_incremental", "robust", "2", "all", "strong"]
    assert (float(row["percent"]), row["images"], row["norm"]) == (final["robust"], "32", "linf")
    row = table["class_incremental", "forgetting", "2", "old", "none"]
    assert (float(row["percent"]), row["images"]) == (final["forgetting"]["clean"], "16")


def test_the_table_has_a_row_for_each_stage_under_each_protocol(run_tiny):
    results = run_tiny()
    text = results_text(results)
    assert "clean/PGD-20 at L∞ ε = 8/255, on 32 test images" in text
    for protocol, section in zip(results["final"], text.split("Task-aware:"), strict=True):
        last = results["stages"][1][protocol]
        cells = [f"{s['clean']:.1f}/{s['pgd20']:.1f}" for s in (*last["tasks"], last["all"])]
        assert ["2", *cells] in [line.split() for line in section.splitlines()]


def test_a_long_stream_keeps_a_narrow_table(run_tiny, tiny):
    np.savez(tiny["dataset"], **blobs(range(12), train=2, test=1))
    text = results_text(run_tiny(num_tasks=11, epochs=1, eps=0))
    assert "Newest" in text
    assert max(map(len, text.splitlines()[1:])) <= 80


def test_class_names_stay_text_in_spreadsheets_and_terminals(run_tiny, tiny):
    np.savez(tiny["dataset"], **blobs(("=1+1", "\x1b[2J", "[bold]x", 'a,"b')))
    text = results_text(run_tiny(class_order=["=1+1", "\x1b[2J", "[bold]x", 'a,"b']))
    assert r"Task 1: =1+1, \x1b[2J" in text
    with Path(tiny["out"], "results.csv").open(encoding="utf-8", newline="") as stream:
        cells = {row["classes"] for row in csv.DictReader(stream)}
    assert cells == {"", "'=1+1, \x1b[2J", '[bold]x, a,"b'}


def test_without_a_directory_each_config_gets_its_own(run_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    places = [run_tiny(out=None, epochs=1, seed=seed)["config"]["out"] for seed in (0, 1, 0)]
    assert places[0] == places[2] != places[1]
    assert derpll.load(places[1]).classes == [0, 1, 2, 3]
    assert Path(places[0]).parent == Path("runs")


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({"method": "derpl"}, "derpll"),
        ({"selector": "kernel_herding"}, "kernel-herding"),
        ({"backbone": "ResNet-18"}, "resnet18"),
        ({"precision": "bf61"}, "bf16"),
        ({"sead": 1}, "seed"),
    ],
)
def test_a_misspelling_gets_the_nearest_name_and_leaves_nothing_behind(
    change, hint, run_tiny, tiny
):
    with pytest.raises(derpll.InputError, match=f"Did you mean '{hint}'"):
        run_tiny(**change)
    assert not Path(tiny["out"]).exists()


def test_a_task_of_one_batch_is_learned_under_the_default_settings(tmp_path):
    np.savez(tmp_path / "few.npz", **blobs((0, 1), train=40, test=20))
    results = derpll.run(dataset=tmp_path / "few.npz", out=tmp_path / "run", quiet=True)
    assert results["final"]["class_incremental"]["pgd20"] > 95


def test_divergence_in_the_last_step_is_not_saved_as_a_model(run_tiny, tiny, monkeypatch):
    rates = iter([1.0, 1e38])
    monkeypatch.setattr("derpll.training.loop.one_cycle", lambda progress: next(rates))
    with pytest.raises(derpll.TrainingDiverged, match="logits overflowed"):
        run_tiny(epochs=2, batch_size=128)
    assert not Path(tiny["out"], "model.json").exists()


@pytest.mark.parametrize("classes", [(0, 1, 2, 3), ("ant", "bee", "cat", "dog")])
def test_the_data_sets_own_numbers_are_not_scored_as_positions(classes, run_tiny, tiny):
    arrays = blobs(classes)
    np.savez(tiny["dataset"], **arrays)
    run_tiny(class_order=classes[::-1], epochs=15, num_tasks=1)
    model, images = derpll.load(tiny["out"]), arrays["x_test"].transpose(0, 3, 1, 2)
    numbers = np.arange(32) % 4
    for call in (derpll.evaluate, derpll.select):
        with pytest.raises(derpll.InputError, match="own numbering"):
            call(model, images, numbers)
    assert derpll.evaluate(model, images, 3 - numbers).clean > 0.9
    assert derpll.evaluate(model, images, arrays["y_test"].astype(str)).clean > 0.9


def test_a_class_without_test_images_is_pointed_out(tiny, capsys):
    arrays = blobs()
    np.savez(tiny["dataset"], **arrays | {"y_test": arrays["y_test"].clip(max=2)})
    derpll.run(**tiny)
    assert "No figure covers 3" in capsys.readouterr().err
