"""A user's own objective, selector and backbone."""

import json
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import flags_of, same_tensors
from torch import nn

import derpll
from derpll.config.plugins import Plugin
from derpll.selection import each_class
from derpll.storage import ModelDirectory
from examples.own_backbone import pooling_net
from examples.own_objective import trades
from examples.own_selector import most_typical

EXAMPLES = {
    "method": "examples.own_objective:trades",
    "selector": "examples.own_selector:most_typical",
    "backbone": "examples.own_backbone:pooling_net",
}


class Awkward(nn.Module):
    """Dropout, a frozen layer, tied weights, a `view`, and a vector for an output."""

    def __init__(self, channels):
        super().__init__()
        self.fixed = nn.Conv2d(channels, 4, 3).requires_grad_(False)
        self.linear = self.same = nn.Linear(4 * 6 * 6, 16)
        self.dropout = nn.Dropout()

    def forward(self, images):
        return self.dropout(self.linear(self.fixed(images).view(len(images), -1))).relu()


class Hoarding(nn.Module):
    """It keeps a tensor that has a gradient's history, as the older `weight_norm` does."""

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 4, 3)

    def forward(self, images):
        self.last = self.conv(images)
        return self.last


def test_the_examples_learn_from_the_command_and_from_python_alike(tiny, run_tiny, tmp_path):
    command = [Path(sysconfig.get_path("scripts"), "derpll"), "run", "--json"]
    flags = flags_of(tiny | EXAMPLES | {"epochs": 15})
    root = Path(__file__).parent.parent
    results = json.loads(subprocess.check_output([*command, *flags], cwd=root))
    assert results["final"]["class_incremental"]["pgd20"] > 90
    functions = {"method": trades, "selector": most_typical, "backbone": pooling_net}
    again = run_tiny(epochs=15, **functions)
    assert again["final"] == results["final"]
    assert EXAMPLES.items() <= again["config"].items()
    assert again["epochs"][-1]["losses"].keys() == {"label", "smoothness"}


def test_the_example_selector_decides_what_is_remembered(sample, trained):
    clothes = sample.train.only(trained.model.classes)
    chosen = derpll.select(
        trained.model, clothes.images, clothes.labels, per_class=1, selector=most_typical
    )
    features = trained.model.trunk(clothes.images[clothes.labels == 0] / 255)
    nearest = torch.cdist(features, features.mean(0, keepdim=True)).argmin()
    assert chosen[0] == torch.where(clothes.labels == 0)[0][nearest]


@pytest.mark.parametrize("selector", ["kernel-herding", "bilevel-paper"])
def test_an_awkward_backbone_trains_repeatably_and_reopens(selector, run_tiny, tmp_path):
    models = []
    for name in "ab":
        torch.manual_seed(ord(name))
        results = run_tiny(
            backbone=Awkward,
            out=tmp_path / name,
            selector=selector,
            unroll_stages=1,
            selection_rounds=2,
        )
        models.append(derpll.load(tmp_path / name, backbone=Awkward))
    assert results["config"]["precision"] == "fp32"
    assert same_tensors(*(model.state_dict() for model in models))
    assert derpll.evaluate(models[0], torch.rand(2, 3, 8, 8), [0, 1], precision="bf16").images == 2


def test_no_file_makes_derpll_import_anything(run_tiny, tiny, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "settings.toml").write_text('backbone = "trap:net"')
    with pytest.raises(derpll.InputError, match="cannot name code to run.*--backbone"):  # noqa: RUF043
        run_tiny(config=tmp_path / "settings.toml")
    run_tiny(backbone=pooling_net)
    for path in Path(tiny["out"]).glob("*.json"):
        path.write_text(path.read_text().replace(EXAMPLES["backbone"], "trap:net"))
    with pytest.raises(derpll.InputError, match="custom backbone, 'trap:net'"):
        derpll.load(tiny["out"])
    assert "Give it as --backbone" in derpll.report(tiny["out"]).read_text(encoding="utf-8")
    with pytest.raises(derpll.InputError, match="another network"):
        derpll.load(tiny["out"], backbone=Awkward)
    assert "trap" not in sys.modules


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector": "nowhere:pick"}, "Cannot import the selector"),
        ({"selector": "examples.own_selector:typo"}, "no attribute 'typo'"),
        ({"method": "math:pi"}, "not a function"),
        ({"backbone": nn.Conv2d(3, 3, 3)}, "already built"),
        ({"backbone": Awkward, "precision": "tuned32"}, "fails in tuned32.*precision to auto"),
        ({"backbone": Hoarding}, "deepcopy fails"),
        ({"backbone": lambda channels: None}, "must return an nn.Module"),
        ({"method": lambda batch, student, teacher: student(batch.images).sum()}, "dictionary"),
        ({"selector": lambda pool, quota: torch.arange(quota)}, "each_class"),
        ({"selector": lambda pool, quota: torch.arange(2).repeat(quota)}, "distinct"),
        ({"selector": lambda pool, quota: -1 - torch.arange(2 * quota)}, "rows of the pool"),
    ],
)
def test_faulty_code_is_found_before_anything_is_written(changes, message, run_tiny, tiny):
    with pytest.raises(derpll.InputError, match=message):
        run_tiny(**changes)
    assert not Path(tiny["out"]).exists()


def test_results_of_one_function_are_never_given_for_another_of_its_name(run_tiny, tiny):
    def from_row(first):
        return each_class(lambda pool, quota: torch.arange(first, first + quota))

    run_tiny(selector=from_row(0))
    run_tiny(selector=from_row(0))
    assert len(ModelDirectory(tiny["out"]).open_memory()) == 20
    with pytest.raises(derpll.InputError, match=r"selector: .*\(code \w+\)\" there"):
        run_tiny(selector=from_row(1))


def test_the_digest_follows_code_constants_and_arguments_but_not_comments():
    def compiled(source):
        exec(source, scope := {"__name__": "mine"})
        return scope["f"]

    plain = "def f(x, k=1): return x + 1"
    others = [plain.replace(*change) for change in (("+", "-"), ("+ 1", "+ 2"), ("k=1", "k=2"))]
    functions = [*map(compiled, [plain, *others]), partial(compiled(plain), k=3)]
    digests = [Plugin.of("method", function).digest for function in functions]
    assert len(set(digests)) == 5
    assert Plugin.of("method", compiled(f"# A note.\n{plain}")).digest == digests[0]
