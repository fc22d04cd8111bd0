"""Whatever stops an update, the last complete version opens and the same command continues."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count

import pytest
import torch
from conftest import images_in, labelled, teach
from torch.optim.optimizer import register_optimizer_step_post_hook

import derpll
from derpll.storage import ModelDirectory, Record, pacing

KILLS = 50
PROBES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def update(directory):
    teach(directory, *labelled(fox=40, start=0), epochs=3, optimizer="adamw", lr=1e-3)


def state(directory):
    return derpll.load(directory)(PROBES).tolist(), derpll.info(directory)["images"]


def update_until(moment, directory, moments):
    """A moment is a training step, or the opening, renaming or deletion of a file of the model."""

    def tick(*_):
        moments.value += 1
        if moments.value == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.remove") and str(directory) in str(arguments[0]):
            tick()

    torch.set_num_threads(1)
    pacing._WORK_FOR_EACH_CHECKPOINT = 0
    register_optimizer_step_post_hook(tick)
    sys.addaudithook(audit)
    update(directory)


@pytest.fixture
def in_a_process():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["derpll.lifecycle.learning", "torch._dynamo", __name__])

    def run(directory, moment=None):
        moments = context.Value("i", 0, lock=False)
        process = context.Process(target=update_until, args=(moment, directory, moments))
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if moment else 0)
        return moments.value

    return run


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_kill_9_at_any_moment(model, tmp_path, in_a_process):
    before, whole = state(model), shutil.copytree(model, tmp_path / "whole")
    moments = in_a_process(whole)
    after, outcomes = state(whole), []
    # The last moments are the commit, so none of those is left to chance.
    last = range(moments - KILLS // 2 + 1, moments + 1)
    for moment in [*random.Random(0).sample(range(1, last[0]), KILLS // 2), *last]:
        directory = shutil.copytree(model, tmp_path / "killed")
        in_a_process(directory, moment)
        outcomes.append([before, after].index(state(directory)))
        in_a_process(directory)
        assert state(directory) == after
        assert sorted(os.listdir(directory)) == sorted(os.listdir(whole))  # noqa: PTH208
        shutil.rmtree(directory)
    assert set(outcomes) == {0, 1}


@pytest.mark.parametrize(
    "change", [update, derpll.rollback, lambda path: derpll.forget(path, "ant")]
)
def test_a_disk_that_fills_at_any_write(change, model, tmp_path, monkeypatch):
    before, images, whole = (
        state(model),
        images_in(model),
        shutil.copytree(model, tmp_path / "whole"),
    )
    monkeypatch.setattr(pacing, "_WORK_FOR_EACH_CHECKPOINT", 1e9)
    change(whole)
    sync = os.fsync
    for room in count():
        writes = count()

        def fill(descriptor, room=room, writes=writes):
            if not os.path.isdir(descriptor) and next(writes) >= room:  # noqa: PTH112
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", fill)
        with suppress(OSError):
            change(model)
            break
        assert (state(model), sorted(images_in(model))) == (before, sorted(images))
    assert room > 2
    assert state(model) == state(whole)


def test_a_second_update_is_turned_away_while_reading_goes_on(model, monkeypatch):
    before, save, checks = state(model), ModelDirectory.save_checkpoint, []

    def meanwhile(*arguments):
        for change in (update, derpll.rollback, lambda path: derpll.forget(path, "ant")):
            with pytest.raises(derpll.InputError, match="Another derpll is writing"):
                change(model)
        checks.append(state(model) == before)
        save(*arguments)

    monkeypatch.setattr(ModelDirectory, "save_checkpoint", meanwhile)
    update(model)
    assert set(checks) == {True}
    assert derpll.info(model)["version"] == 3


def test_a_reader_that_a_writer_overtakes_gets_the_new_version(model, monkeypatch):
    read = Record.read_part

    def overtaken(*arguments):
        monkeypatch.undo()
        derpll.forget(model, "ant")
        return read(*arguments)

    monkeypatch.setattr(Record, "read_part", overtaken)
    assert derpll.load(model).classes == ["bee", "cat", "dog", "eel"]


def test_reading_writes_nothing(model, tmp_path):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (model, *model.iterdir())}

    (model / ".lock").unlink(missing_ok=True)
    before = snapshot()
    model.chmod(0o555)
    assert derpll.info(model)["version"] == derpll.evaluate(model, quiet=True)["version"] == 2
    assert len(list(derpll.predict(model, PROBES))) == 4
    assert derpll.report(model, out=tmp_path / "report").exists()
    model.chmod(0o755)
    assert snapshot() == before


def test_a_damaged_checkpoint_costs_only_its_training(model):
    (model / "checkpoint.json").write_text("{")
    update(model)
    assert derpll.info(model)["version"] == 3
