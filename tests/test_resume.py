import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import blobs, flags_of

import derpll
from derpll.learner import Learner
from derpll.storage import ModelDirectory


def outcome(directory):
    """The figures, and the checksums of the weights and the memory."""
    results, model = (
        json.loads(Path(directory, f"{n}.json").read_text()) for n in ("results", "model")
    )
    return results["stages"], results["final"], model["tasks"], model["parts"]


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def fail_at(monkeypatch, moment, error):
    """Make the call to fsync with that number fail. One comes before and one after each rename."""
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == moment:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def assert_opens_or_says_why(directory):
    if Path(directory, "model.json").exists():
        assert derpll.load(directory).classes in ([0, 1], [0, 1, 2, 3])
    else:
        with pytest.raises(derpll.InputError, match="`derpll run`"):
            derpll.load(directory)


def test_the_seed_alone_decides_the_outcome(run_tiny, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        torch.manual_seed(ord(name))
        state = torch.get_rng_state()
        with torch.inference_mode(name == "b"), torch.autocast("cpu", enabled=name == "b"):
            run_tiny(out=tmp_path / name, seed=seed, class_order="random")
        assert torch.equal(torch.get_rng_state(), state)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") != outcome(tmp_path / "c")


@pytest.mark.parametrize(
    ("changes", "shape", "stride"),
    [
        # This one stops before every rename; an odd stride stops after some too.
        ({"selector": "random"}, (16, 16), 2),
        ({"precision": "fp32", "method": "derpll"}, (8, 8, 3), 7),
        ({"method": "joint"}, (8, 8, 3), 7),
    ],
    ids=["auto", "plain", "joint"],
)
@pytest.mark.usefixtures("slim")
def test_a_run_stopped_at_any_write_ends_as_if_it_never_was(
    changes, shape, stride, run_tiny, tiny, tmp_path, monkeypatch
):
    np.savez(tiny["dataset"], **blobs(shape=shape, test=2))
    changes = changes | {"attack": "pgd"}
    calls = fail_at(monkeypatch, None, None)
    run_tiny(epochs=2, **changes)
    for moment in range(1, len(calls) + 1, stride):
        out = tmp_path / str(moment)
        error = OSError(errno.ENOSPC, "No space left") if moment % 4 == 1 else KeyboardInterrupt()
        fail_at(monkeypatch, moment, error)
        with pytest.raises(type(error)):
            run_tiny(out=out, epochs=2, **changes)
        assert_opens_or_says_why(out)
        run_tiny(out=out, epochs=2, **changes)
        assert outcome(out) == outcome(tiny["out"])
        assert contents(out).keys() == contents(tiny["out"]).keys()


def test_a_killed_process_continues_from_its_last_epoch(tiny, run_tiny, tmp_path):
    command = [sys.executable, "-m", "derpll", "run", *flags_of(tiny | {"epochs": 24})]
    for task in (1, 2):
        epoch = random.Random(task).randint(3, 12)
        with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
            next(line for line in process.stderr if f"{task}/2, training: epoch {epoch}/" in line)
            process.kill()
        assert_opens_or_says_why(tiny["out"])
    log = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stderr
    assert "Continuing task 2 after epoch" in log
    assert 0 < log.count("training: epoch") <= 24 - epoch
    run_tiny(out=tmp_path / "whole", epochs=24)
    assert outcome(tiny["out"]) == outcome(tmp_path / "whole")


def test_a_finished_run_is_not_trained_again_even_if_its_data_moved(run_tiny, tiny, monkeypatch):
    first = run_tiny()
    monkeypatch.delattr(Learner, "learn")
    moved = Path(tiny["dataset"]).rename(Path(tiny["dataset"]).with_name("moved.npz"))
    assert run_tiny(dataset=moved, eps="8/255", num_tasks=2)["final"] == first["final"]


def test_a_run_keeps_the_precision_that_it_began_with(run_tiny):
    run_tiny(precision="fp32")
    assert run_tiny(precision="auto")["config"]["precision"] == "fp32"
    with pytest.raises(derpll.InputError, match='precision: "fp32" there, "bf16" now'):
        run_tiny(precision="bf16")


def test_other_settings_or_data_are_refused_with_the_difference(run_tiny, tiny):
    run_tiny()
    before = contents(tiny["out"])
    with pytest.raises(derpll.InputError, match=r"memory: 5 there, 6 now\n  seed: 0 there, 1 now"):
        run_tiny(memory=6, seed=1)
    np.savez(tiny["dataset"], **blobs(train=25))
    with pytest.raises(derpll.InputError, match="other images or labels"):
        run_tiny()
    assert contents(tiny["out"]) == before


def test_a_users_own_files_are_never_overwritten(run_tiny, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(derpll.InputError, match=r"has a results\.csv"):
        run_tiny(out=tmp_path)
    with pytest.raises(derpll.InputError, match="is a file"):
        run_tiny(out=tmp_path / "results.csv")
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_second_writer_is_turned_away(run_tiny, tiny):
    with ModelDirectory(tiny["out"]).writing(), pytest.raises(derpll.InputError, match="Another"):
        run_tiny()


def test_divergence_keeps_the_last_good_state(run_tiny, tiny, monkeypatch):
    steps = iter([1.0] * 12 + [float("nan")] * 3)
    monkeypatch.setattr("derpll.training.loop.one_cycle", lambda progress: next(steps))
    with pytest.raises(derpll.TrainingDiverged, match="epoch 2 of task 2"):
        run_tiny()
    assert derpll.load(tiny["out"])(torch.zeros(1, 3, 8, 8)).isfinite().all()
    checkpoint = ModelDirectory(tiny["out"]).open_checkpoint(1)
    assert checkpoint.epochs_done == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())
