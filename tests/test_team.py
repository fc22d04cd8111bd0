"""Two processes under torchrun, over gloo."""

import json
import os
import subprocess
import sys

import pytest
from conftest import flags_of, folder, same_tensors

import derpll

# An objective and a selector that leave a trace of what each process saw.
TRACING = """
import os, pathlib, signal, torch
from derpll.objectives import calibrated
from derpll.selection import each_class

def note(name, value):
    with open(f"{name}-{os.environ['RANK']}", "a") as trace:
        print(value, file=trace)

def objective(batch, student, teacher):
    note("weights", student.frozen(torch.full_like(batch.images[:1], 0.5)).tolist())
    note("images", (len(batch.images), batch.images.sum().item()))
    if (fuse := pathlib.Path("fuse")).exists() and os.environ["RANK"] == "1":
        if len(pathlib.Path("weights-1").read_text().splitlines()) == int(fuse.read_text()):
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    return calibrated(batch, student, teacher)

@each_class
def selector(pool, quota):
    note("selected", int(pool.labels[0]))
    return torch.arange(quota)
"""


def torchrun(where, *arguments):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    return subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", *arguments],
        cwd=where,
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )


def traces(where, name):
    return [(where / f"{name}-{rank}").read_text().splitlines() for rank in (0, 1)]


def test_two_processes_share_a_run_and_a_killed_job_resumes(tiny, tmp_path):
    (tmp_path / "tracing.py").write_text(TRACING)
    own = {
        "method": "tracing:objective",
        "selector": "tracing:selector",
        "attack_start": "previous",
    }
    del tiny["out"]
    command = ["-m", "derpll", "run", *flags_of(tiny | own)]
    whole = torchrun(tmp_path, *command, "--out=whole", "--json")
    assert whole.returncode == 0, whole.stderr
    assert json.loads(whole.stdout)["hardware"]["processes"] == 2
    assert whole.stderr.count("Model directory:") == 1
    first, second = traces(tmp_path, "weights")
    # The first also makes the passes that measure batch norm.
    assert len(set(second)) > 10
    assert set(second) <= set(first)
    assert second[-1] in first[-9:]
    ours, theirs = traces(tmp_path, "images")
    assert all(line.startswith("(8,") and line not in ours for line in theirs)
    assert [set(each) for each in traces(tmp_path, "selected")] == [{"0", "2"}, {"1", "3"}]

    (tmp_path / "fuse").write_text(str(2 * len(second) - 2))
    assert torchrun(tmp_path, *command, "--out=cut").returncode != 0
    resumed = torchrun(tmp_path, *command, "--out=cut")
    assert "Continuing task 2 after epoch 2" in resumed.stderr
    models = [derpll.load(tmp_path / name).state_dict() for name in ("whole", "cut")]
    assert same_tensors(*models)


SCRIPT = """
import json, os, pathlib, derpll

def keep(name, value):
    pathlib.Path(f"{name}-{os.environ['RANK']}").write_text(json.dumps(value))

keep("run", derpll.run(out="two", **json.loads(os.environ["SETTINGS"]))["final"])
keep("update", derpll.learn("model", "photos", epochs=6, batch_size=16, augment="none"))
try:
    derpll.learn("model", "nowhere")
except derpll.InputError as error:
    keep("error", str(error))
"""


def test_every_process_gets_the_result_of_one_process_within_noise(
    coarse_file, tmp_path, monkeypatch
):
    settings = {"dataset": coarse_file, "preset": "demo", "epochs": 3, "num_tasks": 1}
    settings |= {"attack": "pgd", "device": "cpu"}
    monkeypatch.setenv("SETTINGS", json.dumps(settings))
    (tmp_path / "script.py").write_text(SCRIPT)
    folder(tmp_path / "photos", ant=30, bee=30)
    done = torchrun(tmp_path, "script.py")
    assert done.returncode == 0, done.stderr
    for name in ("run", "update", "error"):
        first, second = traces(tmp_path, name)
        assert first == second
    assert json.loads(traces(tmp_path, "update")[1][0])["all"]["clean"] == 100
    two = json.loads(traces(tmp_path, "run")[1][0])["class_incremental"]
    one = derpll.run(out=tmp_path / "one", quiet=True, **settings)["final"]["class_incremental"]
    assert one["pgd20"] > 40
    assert (two["clean"], two["pgd20"]) == pytest.approx((one["clean"], one["pgd20"]), abs=4)
    alone = derpll.evaluate(tmp_path / "two", attack="pgd", device="cpu", quiet=True)
    assert alone["class_incremental"]["clean"] == two["clean"]
    assert alone["class_incremental"]["pgd20"] == pytest.approx(two["pgd20"], abs=0.5)
