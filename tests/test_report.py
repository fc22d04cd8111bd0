import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import blobs
from PIL import Image
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import derpll
from derpll.cli import main
from derpll.reporting.tables import Table
from derpll.storage import ModelDirectory

NAMES = ["<script>document.title='x'</script>", "$\\bad{$", "=1+1", "a&b|c"]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    np.savez(folder / "blobs.npz", **blobs(NAMES))
    settings = {"epochs": 4, "batch_size": 16, "replay_size": 4, "lr": 0.05, "eps": "40/255"}
    axes = {"selector": ["random", "herding"], "memory": [2, 20], "seeds": 2}
    return derpll.compare(
        dataset=folder / "blobs.npz", out=folder / "grid", quiet=True, **settings | axes
    )


@pytest.fixture(scope="module")
def run(grid):
    return Path(grid["out"], grid["cells"][0]["directory"])


@pytest.fixture(scope="module")
def page(grid, run, tmp_path_factory):
    return derpll.report(run, grid["out"], out=tmp_path_factory.mktemp("both"), tensorboard=True)


def pictures(page):
    found = re.findall(r'data:image/png;base64,([^"]+)', page.read_text(encoding="utf-8"))
    images = (Image.open(io.BytesIO(base64.b64decode(text))) for text in found)
    return [torch.tensor(np.array(image)).permute(2, 0, 1) for image in images]


def test_chromium_shows_the_page_alone_with_names_as_text(page, grid, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    address, requests, complaints = Path(shutil.copy(page, tmp_path)).as_uri(), [], []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(address)
        assert (requests, complaints) == ([address], [])
        assert tab.locator("script").count() == 0
        assert tab.locator(".memory figcaption").all_inner_texts()[:4] == sorted(NAMES)
        assert tab.locator(".plot").count() == 4
        assert all(tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)"))
        figures = grid["rows"][0]["task_aware"]["clean"]
        assert f"{figures['mean']:.1f} ± {figures['sd']:.1f}" in tab.inner_text("body")
        tab.set_viewport_size({"width": 380, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_pictures_are_the_memory_and_its_attacked_twins(page, run):
    memory, shown = ModelDirectory(run).open_memory(), pictures(page)
    assert torch.equal(torch.cat(shown[:4], dim=2), torch.cat(memory.images.unbind(), dim=2))
    clean, attacked = shown[4].chunk(2, dim=2)
    assert torch.equal(clean, memory.images[0])
    assert (attacked.int() - clean).abs().max() == 40


def test_the_report_shows_none_of_its_makers_folders(page, grid):
    private = Path(grid["out"]).parent.name.encode()
    files = [path for path in page.parent.rglob("*") if path.is_file()]
    assert [path for path in files if private in path.read_bytes()] == []


def test_tables_and_plots_come_as_files_with_their_conditions(page, grid):
    assert {path.name for path in page.parent.glob("plots/*")} == {
        f"{name}.pdf" for name in ("1-forgetting", "2-against-memory", "2-forgetting", "2-stream")
    }
    assert (page.parent / "plots/2-against-memory.pdf").read_bytes().startswith(b"%PDF")
    with (page.parent / "tables/2-task-aware-differences-selector.csv").open(encoding="utf-8") as f:
        (title,), header, first, _ = csv.reader(f)
    assert "ε = 40/255, on 32 test images" in title
    expected = grid["differences"][0]["task_aware"]["pgd20"]["mean"]
    assert float(first[header.index("PGD-20")]) == pytest.approx(expected, abs=0.051)
    assert {path.suffix for path in page.parent.glob("tables/2-means.*")} == {".csv", ".md", ".tex"}


def test_tensorboard_reads_the_losses_and_accuracies(page, run):
    results = json.loads((run / "results.json").read_text())
    log = EventAccumulator(str(page.parent / "tensorboard/1" / run.name)).Reload()
    assert [event.step for event in log.Scalars("loss/label")] == list(range(1, 9))
    final = log.Scalars("task_aware/pgd20")[-1]
    assert (final.step, final.value) == (2, pytest.approx(results["final"]["task_aware"]["pgd20"]))


def test_each_form_of_a_table_keeps_text_as_text():
    table = Table("t", "At ε, 5%", [["name", "x"], ["=a_b|\\c\n", "-1.5"], ["[<i>]", "+2"]])
    assert table.csv().split("\r\n")[2:4] == ['"\'=a_b|\\c\n",-1.5', "[<i>],+2"]
    assert table.markdown().splitlines()[3:] == [
        "| --- | ---: |",
        r"| =a\_b\|\\c\\n | -1.5 |",
        r"| \[\<i\>\] | +2 |",
    ]
    assert r"\caption{At $\varepsilon$, 5\%}" in table.latex()
    assert r"=a\_b$|$\textbackslash{}c\textbackslash{}n & -1.5 \\" in table.latex()


def test_a_new_report_replaces_the_old_one_and_nothing_else(page, run, tmp_path, capsys):
    folder = shutil.copytree(page.parent, tmp_path / "report")
    (folder / "plots/mine.pdf").write_text("mine")
    main(["report", str(run), "--out", str(folder)])
    assert capsys.readouterr().out == f"{folder / 'report.html'}\n"
    assert {path.name for path in folder.glob("plots/*")} == {"mine.pdf", "forgetting.pdf"}
    with pytest.raises(derpll.InputError, match="is not a report"):
        derpll.report(run, out=tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no results.json"), ("{", "cut short"), ('{"format_version": 1}', "did not write")],
)
def test_a_directory_without_results_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(derpll.InputError, match=f"{tmp_path.name}.*{message}"):
        derpll.report(tmp_path)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize("method", ["joint", "finetune"])
def test_a_run_without_a_memory_has_a_report(method, run_tiny, tiny):
    run_tiny(method=method)
    page = derpll.report(tiny["out"])
    assert pictures(page) == []
    assert "Forgetting: each task" in page.read_text(encoding="utf-8")
