from pathlib import Path

import numpy as np
import pytest

from derpll import InputError
from derpll.config import PRESETS
from derpll.config.resolve import resolve, validate


def test_a_flag_overrides_the_file_which_overrides_the_preset(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('preset = "paper"\nepochs = 7\nbatch-size = 9\n')
    settings = resolve({"epochs": "3", "memory": None}, config)
    assert (settings.epochs, settings.batch_size, settings.backbone) == (3, 9, "resnet18")


def test_the_paper_preset_has_the_papers_values():
    paper = resolve({"preset": "paper"})
    assert (paper.method, paper.backbone, paper.attack_steps) == ("derpll", "resnet18", 10)
    assert (paper.eps, paper.memory) == (8 / 255, 100)


def test_the_default_preset_depends_on_the_data():
    assert (resolve({}).preset, resolve({"dataset": "cifar10"}).preset) == ("demo", "quick")


def test_every_preset_holds_valid_values():
    for changes in PRESETS.values():
        assert {name: validate(name, value) for name, value in changes.items()} == changes


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("eps", "8/255", 8 / 255),
        ("eps", " 8 / 255", 8 / 255),
        ("eps", "0.0314", 0.0314),
        ("eps", 0, 0.0),
        ("seed", np.int64(3), 3),
        ("out", Path("here"), "here"),
        ("class_order", "cat, Ankle boot,3,", ("cat", "Ankle boot", "3")),
        ("class_order", np.array([2, 0]), (2, 0)),
        ("class_order", range(2), (0, 1)),
    ],
)
def test_values_are_read_as_people_write_them(name, given, expected):
    assert getattr(resolve({name: given}), name) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"eps": "8"}, r"Did you mean 8/255\?"),
        ({"eps": 1}, r"Did you mean 1/255\?"),
        ({"eps": "8/0"}, "eps cannot be '8/0'"),
        ({"eps": "0,03"}, "such as 0.03"),
        ({"eps": "-0.1"}, "eps cannot be"),
        ({"lr": "nan"}, "lr cannot be"),
        ({"gamma": "inf"}, "gamma cannot be"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"epochs": 2.5}, "epochs cannot be 2.5"),
        ({"epochs": True}, "epochs cannot be True"),
        ({"data_dir": ""}, "data_dir cannot be ''"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"preset": "quik"}, "Did you mean 'quick'"),
    ],
)
def test_a_bad_setting_is_named(flags, message):
    with pytest.raises(InputError, match=message):
        resolve(flags)


def test_a_file_from_notepad_reads_like_a_clean_one(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfeps = "4/255"\r\nseed = 2\r\n')
    assert resolve({}, tmp_path / "a.toml") == resolve({"eps": 4 / 255, "seed": 2})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"memroy = 5", "Did you mean 'memory'"),
        (b"eps = 8/255", "in quotes"),
        (b"[run]\nseed = 1", "no sections"),
        (b"batch-size = 8\nbatch_size = 9", "batch_size is given twice"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (None, "Check --config"),
    ],
)
def test_a_bad_file_is_named_with_its_remedy(content, message, tmp_path):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.toml.*{message}"):
        resolve({}, tmp_path / "a.toml")
