import json
import os
import re
from pathlib import Path

import joblib
import pytest
import torch
from conftest import flags_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import derpll
from derpll.cli import main
from derpll.config.grid import Grid
from derpll.experiments import workers
from derpll.experiments.summary import spread
from derpll.learner import Learner
from derpll.reporting import comparison_text
from derpll.reporting.paper import PUBLISHED, paper_tables


@pytest.fixture
def compare(tiny):
    return lambda **changes: derpll.compare(**{"quiet": True, "epochs": 2} | tiny | changes)


def read(summary, cell, name):
    return json.loads(Path(summary["out"], cell["directory"], f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("flags", "axes"),
    [
        ({"memory": "20, 100", "eps": "8/255"}, {"memory": [20, 100]}),
        ({"memory": ["1,2", "3"]}, {"memory": [1, 2, 3]}),
        ({"eps": torch.tensor([0.0, 0.5])}, {"eps": [0.0, 0.5]}),
        ({"augment": ["crop", "flip"], "class_order": "1,0", "out": "a,b"}, {}),
        ({"augment": [["crop"], ["crop", "flip"]]}, {"augment": [("crop",), ("crop", "flip")]}),
    ],
)
def test_several_values_make_an_axis_unless_they_are_one_list_or_path(flags, axes):
    assert Grid.resolve(flags).axes == axes


def test_a_flag_replaces_an_axis_of_the_config_file(tmp_path):
    (tmp_path / "grid.toml").write_text(
        'memory = [1, 2]\nmethod = ["replay", "joint"]\nseed = [7, 9]'
    )
    grid = Grid.resolve({"memory": "3"}, tmp_path / "grid.toml")
    assert (grid.axes, grid.seeds) == ({"method": ["replay", "joint"]}, [7, 9])
    assert grid.settings({"method": "joint"}, 9).memory == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector": "random,herdng"}, "Did you mean 'herding'"),
        ({"memory": "5,0"}, "memory cannot be '0'"),
        ({"memory": "5,5"}, "twice"),
        ({"memory": []}, "no value"),
        ({"num_tasks": [2, 4]}, "too many"),
        ({"device": ["cpu", "auto"]}, "cannot vary"),
        ({"seeds": "1,2"}, "To name them, use seed"),
        ({"seeds": 2, "seed": 1}, "either"),
        ({"seeds": 10**9}, "Split it"),
        ({"jobs": 0}, "jobs cannot be"),
        ({"class_order": [[0, 1, 2, 3], ["0", "1", "2", "3"]]}, "the same run"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell_runs(changes, message, compare, tiny):
    with pytest.raises(derpll.InputError, match=message):
        compare(**changes)
    assert not Path(tiny["out"]).exists()


@given(st.lists(st.integers(0, 100), min_size=2, max_size=8, unique=True))
def test_the_interval_is_students(values):
    found = spread(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert found["interval"] == pytest.approx(expected, abs=1e-3)
    assert found["sd"] == pytest.approx(stats.tstd(values), abs=1e-3)


def test_differences_are_paired_by_seed_and_change_one_setting(compare):
    summary = compare(method=["finetune", "replay"], eps=[0, 0.3], class_order="random")
    final = {
        (*cell["settings"].values(), cell["seed"]): read(summary, cell, "results")["final"]
        for cell in summary["cells"]
    }
    replay, finetune = (
        [final[method, 0.3, seed]["class_incremental"]["clean"] for seed in range(3)]
        for method in ("replay", "finetune")
    )
    assert [pair["setting"] for pair in summary["differences"]] == ["method"] * 2 + ["eps"] * 2
    pair = summary["differences"][1]
    assert (pair["value"], pair["baseline"], pair["settings"]) == (
        "replay",
        "finetune",
        {"eps": 0.3},
    )
    expected = stats.ttest_rel(replay, finetune).confidence_interval()
    assert pair["class_incremental"]["clean"]["interval"] == pytest.approx(expected, abs=1e-3)
    row = summary["rows"][3]
    assert row["class_incremental"]["clean"]["mean"] == pytest.approx(sum(replay) / 3, abs=1e-3)
    assert row["stages"][-1]["class_incremental"]["all"]["clean"] == pytest.approx(
        sum(replay) / 3, abs=1e-3
    )
    assert "ε = 0 or L∞ ε = 0.3, on 32 test images" in comparison_text(summary)


@pytest.mark.parametrize(
    ("axes", "first_tasks"),
    [
        ({"selector": ["random", "bilevel-paper"], "memory": [2, 5]}, 1),
        ({"gamma": [0.5, 2], "averaging": [0, 0.5], "replay_size": [2, 4]}, 1),
        ({"method": ["derpll", "derpll-literal", "finetune", "replay", "calibrated"]}, 2),
        ({"lr": [0.01, 0.05], "augment": [["none"], ["paste"], ["crop"]]}, 4),
    ],
)
@pytest.mark.usefixtures("slim")
def test_a_shared_first_task_is_trained_once_and_changes_no_result(
    axes, first_tasks, compare, run_tiny, tiny, tmp_path
):
    tiny |= {"epochs": 1, "attack": "pgd", "selector": "herding", "selection_rounds": 2}
    summary = compare(seeds=1, **axes)
    trained = [read(summary, cell, "results")["epochs"][0]["task"] for cell in summary["cells"]]
    assert trained.count(1) == first_tasks
    for number, cell in enumerate(summary["cells"]):
        run_tiny(out=tmp_path / str(number), **cell["settings"])
        alone = json.loads((tmp_path / str(number) / "model.json").read_text())
        assert read(summary, cell, "model")["parts"] == alone["parts"]


@pytest.mark.usefixtures("slim")
def test_a_larger_grid_runs_only_its_new_cells(compare, monkeypatch):
    first = compare(seeds=1, memory=[2, 3])
    learned, learn = [], Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda s, *a: learned.append(s.recipe.memory) or learn(s, *a)
    )
    assert compare(seeds=1, memory=[2, 3, 4])["rows"][:2] == first["rows"]
    assert learned == [4, 4]


def test_a_failed_cell_stops_no_other_and_the_command_exits_with_1(tiny, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["compare", *flags_of(tiny | {"lr": "1e30,0.05", "seeds": 2})])
    out, err = capsys.readouterr()
    assert stop.value.code == 1
    assert out.count("Training diverged") == 2
    assert ["0.05", "2"] in [line.split()[:2] for line in out.splitlines()]
    assert err.index("They take about 0:00:") < err.index("[1/4]")


def test_cells_run_in_other_processes_and_survive_the_death_of_one(compare, tmp_path):
    def fatal(pool, quota):
        os._exit(9)

    summary = compare(selector=["random", fatal, "herding"], seeds=1, jobs=2)
    assert [bool(cell["error"]) for cell in summary["cells"]] == [False, True, False]
    assert "process died" in summary["cells"][1]["error"]
    assert len(list(Path(summary["out"], "first-tasks").iterdir())) == 1


def test_the_joblib_backend_in_use_takes_the_cells(compare):
    class Counting(joblib.parallel.ThreadingBackend):
        submitted = 0

        def submit(self, *arguments, **options):
            Counting.submitted += 1
            return super().submit(*arguments, **options)

    with joblib.parallel_config(Counting(), n_jobs=2):
        assert len(compare(seeds=1)["rows"]) == Counting.submitted == 1


def test_workers_take_the_gpus_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    seat = lambda device="auto": workers._own_device(device, tmp_path)  # noqa: E731
    with seat() as first:
        with seat() as second, seat() as third, seat("cpu") as fourth:
            assert (first, second, third, fourth) == ("cuda:0", "cuda:1", "cuda:0", "cpu")
        with seat() as freed:
            assert freed == "cuda:1"


def test_a_repeated_list_flag_is_an_axis(tiny, capsys):
    lists = ["--augment", "crop,flip", "--augment", "none", "--class-order", "3,2,1,0"]
    main(["compare", *flags_of(tiny | {"seeds": 1}), *lists, "--json"])
    assert json.loads(capsys.readouterr().out)["axes"] == {"augment": [["crop", "flip"], ["none"]]}


@pytest.mark.usefixtures("slim")
def test_the_papers_experiments_share_their_cells(tiny):
    settings = tiny | {"epochs": 1, "seeds": 1, "selection_rounds": 2, "quiet": True}
    table = derpll.reproduce("table1", **settings)
    assert table["axes"] == {"selector": ["random", "influence", "bilevel-paper"]}
    assert (table["config"]["method"], table["config"]["gamma"]) == ("derpll", 0.1)
    assert "Table 1, task-aware" in comparison_text(table)
    assert " paper " not in comparison_text(table)
    figure = derpll.reproduce("figure1", **settings | {"memory": [2, 5]})
    sweep = derpll.reproduce("gamma", **settings)
    assert (len(figure["rows"]), sweep["axes"]) == (6, {"gamma": [0.001, 0.01, 0.1, 1]})
    assert len(list(Path(tiny["out"], "cells").iterdir())) == 6 + 3
    page = derpll.report(tiny["out"]).read_text(encoding="utf-8")
    assert re.findall("<h1>(.*)</h1>", page) == ["table1", "figure1", "gamma"]


def test_table_1_sets_the_papers_figures_beside_the_task_aware_ones():
    score = {"clean": 1.0, "pgd20": 0.5}
    stages = [
        {"tasks_learned": n}
        | dict.fromkeys(("task_aware", "class_incremental"), {"all": score, "tasks": [score] * n})  # noqa: RUF024
        for n in range(1, 6)
    ]
    rows = [{"settings": {"selector": name}, "stages": stages} for name in PUBLISHED]
    config = {"dataset": "cifar10", "num_tasks": 5, "preset": "quick"}
    incremental, aware = paper_tables({"config": config, "rows": rows})
    assert {row[2] for row in incremental.rows[1:]} == {"ours"}
    assert "preset quick" in aware.title
    assert [(row[1], row[2], row[-1]) for row in aware.rows[-6:]] == [
        ("random", "ours", "1.0/0.5"),
        ("random", "paper", "76.7/60.7"),
        ("influence", "ours", "1.0/0.5"),
        ("influence", "paper", "77.9/61.5"),
        ("bilevel-paper", "ours", "1.0/0.5"),
        ("bilevel-paper", "paper", "80.2/63.7"),
    ]


def test_a_config_file_may_count_the_seeds_and_a_flag_overrides_it(tmp_path):
    (tmp_path / "grid.toml").write_text("seeds = 2")
    assert Grid.resolve({}, tmp_path / "grid.toml").seeds == [0, 1]
    assert Grid.resolve({"seed": 7}, tmp_path / "grid.toml").seeds == [7]


def test_runs_and_comparisons_keep_out_of_each_others_directories(
    compare, run_tiny, tiny, tmp_path
):
    compare(seeds=1)
    run_tiny(out=tmp_path / "single")
    for call in (run_tiny, lambda: derpll.load(tiny["out"])):
        with pytest.raises(derpll.InputError, match="holds a comparison"):
            call()
    with pytest.raises(derpll.InputError, match="holds a single run"):
        compare(out=tmp_path / "single")
