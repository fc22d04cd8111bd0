import errno
import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import flags_of

import derpll
from derpll.cli import main
from derpll.config import PRESETS, Settings, Update
from derpll.data.augment import AUGMENTATIONS
from derpll.data.catalog import CATALOG
from derpll.events import EpochEnded, Progressed, TaskBegan
from derpll.models import BACKBONES
from derpll.objectives import METHODS
from derpll.reporting.progress import show_progress
from derpll.selection import SELECTORS

ROOT = Path(__file__).parent.parent


@pytest.fixture
def command(tiny):
    return ["run", *flags_of(tiny)]


def test_results_go_to_standard_output_and_plain_progress_to_standard_error(command, tiny, capsys):
    main([*command, "--json", "--eps", "4/255"])
    out, err = capsys.readouterr()
    assert json.loads(out) == json.loads(Path(tiny["out"], "results.json").read_text())
    assert json.loads(out)["config"]["eps"] == 4 / 255
    assert re.search(r"Task 2/2, training: epoch 1/3, label loss .*\d:\d\d:\d\d left", err)
    assert not set(err) & {"\x1b", "\r"}


def test_a_terminal_gets_bars_with_the_time_left(command, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    main(command)
    out, err = capsys.readouterr()
    assert re.search(r"All training.*━.*\d:\d\d:\d\d left", err)
    assert "epoch" not in err
    assert "Class-incremental" in out


def test_the_time_left_follows_the_pace_of_the_current_task(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr("derpll.reporting.progress.time", SimpleNamespace(monotonic=lambda: now))
    with show_progress(quiet=False) as listener:
        for index, (steps, seconds_a_step) in enumerate([(10, 1), (5, 3)]):
            listener(TaskBegan(index, 3))
            for done in range(1, steps + 1):
                now += seconds_a_step
                listener(Progressed("training", done, 10))
        listener(EpochEnded(SimpleNamespace(epochs_done=1), 2, {}, "fp32"))
    assert capsys.readouterr().err.endswith("0:00:45 left in all\n")


def test_quiet_shows_no_progress(command, capsys):
    main([*command, "--quiet"])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--metod", "replay"], "Did you mean --method?"),
        (["run", "--eps", "8"], "Did you mean 8/255?"),
        (["run", "--dataset", "\x1b[2J.npz"], r"no file \x1b[2J.npz"),
        (["rnu"], "run"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    out, err = capsys.readouterr()
    assert (stop.value.code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (
            OSError(errno.ENOSPC, "No space left"),
            2,
            r"run\..*: No space left\..*same command again",
        ),
        (KeyboardInterrupt(), 130, "same command again to continue"),
    ],
)
def test_a_stopped_run_says_how_to_go_on(error, status, message, command, capsys, monkeypatch):
    def fail(descriptor):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SystemExit) as stop:
        main(command)
    assert stop.value.code == status
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["--help"], "run"),
        (["run", "--help"], "--class-order"),
        (["--version"], derpll.__version__),
    ],
)
def test_help_and_version_import_nothing_heavy(arguments, answer):
    command = [sys.executable, "-X", "importtime", "-m", "derpll", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert answer in done.stdout
    assert not re.search(r"\| +(torch|numpy|pydantic)$", done.stderr, re.MULTILINE)


def test_the_help_and_the_docs_name_every_setting_and_choice():
    helps = {
        setting.name: setting.metadata["help"] for setting in (*fields(Settings), *fields(Update))
    }
    reference = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert [name for name in helps if f"`--{name.replace('_', '-')}" not in reference] == []
    choices = {
        "method": METHODS,
        "selector": SELECTORS,
        "backbone": BACKBONES,
        "preset": PRESETS,
        "dataset": CATALOG,
        "augment": AUGMENTATIONS,
    }
    for setting, names in choices.items():
        assert set(names) <= set(re.findall(r"[\w+-]+", helps[setting]))


def test_the_wheel_alone_runs_the_bundled_sample(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "Zalando" in (tmp_path / "site/derpll/data/sample/NOTICE").read_text()
    flags = ["--epochs=1", "--eps=0", "--num-tasks=1", "--selector=random"]
    script = f"import derpll.cli as c; print(c.__file__); c.main(['run', *{flags}])"
    # A pipe that cannot carry ε, as on Windows.
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith(str(tmp_path / "site"))
    assert "on 1,000 test images" in output
    assert len(derpll.load(next((tmp_path / "runs").iterdir())).classes) == 10
