"""`derpll.report`: gather what runs and comparisons hold, and write it out for readers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.errors import InputError
from derpll.evaluation.cascade import PAPER_STEPS
from derpll.experiments.cells import REWRITE
from derpll.experiments.paper import EXPERIMENTS
from derpll.lifecycle.versions import info
from derpll.memory import Memory, ranks_in_class
from derpll.models import Classifier
from derpll.reporting import label, tensorboard_log
from derpll.reporting.galleries import Gallery, Twin, memory_gallery, twins_gallery
from derpll.reporting.page import MARK, Section, report_files
from derpll.runtime import Runtime, derive_generator
from derpll.storage import (
    Backbone,
    BackboneNeeded,
    History,
    ModelDirectory,
    damaged,
    given_backbone,
    read_json,
    replace_file,
)
from derpll.storage.evaluations import RESULT, weights_digest

_MOST_TWINS = 12
_MOST_GALLERY_ROWS = 20


def report(
    *directories: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    backbone: Backbone = None,
    tensorboard: bool = False,
) -> Path:
    """Write one self-contained page, with its tables and plots beside it, and return its path.

    Args:
        *directories: Models, finished runs, comparisons, or the `--out` of an evaluation.
        out: The folder to write. Default: `report` in the first directory.
        backbone: Your own backbone, if the runs have one. Without it, no image is attacked.
        tensorboard: Also write TensorBoard logs, which needs the `tensorboard` extra.
    """
    if not directories:
        raise InputError("Name a directory that `derpll learn`, `run` or `compare` wrote.")
    paths = [Path(directory).expanduser() for directory in directories]
    folder = Path(out).expanduser() if out else paths[0] / "report"
    if (
        folder.exists()
        and not (folder / MARK).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} exists and is not a report. Give a new or empty --out.")
    log = tensorboard_log() if tensorboard else None
    given = given_backbone(backbone)
    sections = [section for path in paths for section in _sections(path, given)]
    with _blaming(*paths):
        files = report_files(sections)
    _write(folder, files)
    if log:
        for number, section in enumerate(sections, start=1):
            for name, results in section.runs.items():
                log(folder / "tensorboard" / str(number), name, results)
    return folder / "report.html"


def _sections(path: Path, backbone: str | None) -> list[Section]:
    title = path.resolve().name
    with _blaming(path):
        if (path / RESULT).exists():
            return [Section(title, evaluation=read_json(path / RESULT))]
        # A directory that counts the images it holds gets no page that would hold more.
        history = [Section(title, history=info(path))] if ModelDirectory(path).has_history() else []
        if (path / "results.json").exists():
            results = _read(path / "results.json")
            galleries = [] if history else _galleries(path, results, backbone)
            return [
                *history,
                Section(title, None, {title: results}, galleries),
                *_evaluations(path, title),
            ]
        if history:
            return [*history, *_evaluations(path, title)]
        files = [path / f"{name}.json" for name in ("comparison", *EXPERIMENTS)]
        if not (summaries := [_read(file) for file in files if file.exists()]):
            raise InputError(
                f"{path} has no results.json or comparison.json. Name the directory of a model, a "
                "finished run, comparison or evaluation; to finish one, give its command again."
            )
        return [
            _comparison(path, each["experiment"] or title, each, backbone) for each in summaries
        ]


def _evaluations(path: Path, title: str) -> list[Section]:
    """Those that the directory keeps of the weights in use."""
    directory = ModelDirectory(path)
    kept = [
        read_json(file, "Delete it.") for file in sorted(directory.evaluations.glob(f"*/{RESULT}"))
    ]
    if not kept:
        return []
    history = History.open(directory)
    in_use = weights_digest(history.weights_of(history.in_use))
    return [
        Section(f"{title}, against ε", evaluation=each)
        for each in kept
        if each["weights"] == in_use
    ]


def _comparison(path: Path, title: str, summary: dict[str, Any], backbone: str | None) -> Section:
    if not summary["rows"]:
        raise InputError(f"Every cell in {path} failed, so there is nothing to report.")
    shown = [(row["settings"], row["seeds"][0]) for row in summary["rows"][:_MOST_GALLERY_ROWS]]
    runs, galleries = {}, []
    for cell in summary["cells"]:
        if not cell["error"]:
            name = label(cell["settings"] | {"seed": cell["seed"]})
            directory = path / "cells" / Path(cell["directory"]).name
            runs[name] = _read(directory / "results.json")
            if (cell["settings"], cell["seed"]) in shown:
                galleries += _galleries(directory, runs[name], backbone, f", {name}")
    return Section(title, summary, runs, galleries)


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, remedy=REWRITE)


def _galleries(
    path: Path, results: dict[str, Any], backbone: str | None, whose: str = ""
) -> list[Gallery]:
    directory, classes = ModelDirectory(path), results["class_order"]
    if not directory.model.exists() or not len(memory := directory.open_memory()):
        return []
    galleries = [memory_gallery(memory.images, memory.labels, classes, whose)]
    threat = Threat(results["config"]["eps"], results["config"].get("norm", "linf"))
    with Runtime(torch.device("cpu")).isolated():
        try:
            twins = _twins(directory.open_model(backbone), memory, threat)
        except BackboneNeeded:
            twins = []
    return [*galleries, twins_gallery(twins, vars(threat), whose)]


def _twins(model: Classifier, memory: Memory, threat: Threat) -> list[Twin]:
    """The first remembered image of each class, then the second, and so on."""
    rows = ranks_in_class(memory.labels).argsort(stable=True)[:_MOST_TWINS]
    images, labels = memory.images[rows] / 255, memory.labels[rows]
    attack = PGD.with_steps(threat, PAPER_STEPS)
    attacked = attack(cross_entropy(model, labels), images, derive_generator("twins"))

    def names(positions: Tensor) -> list[str]:
        return [str(model.classes[position]) for position in positions]

    answers = (names(model(batch).argmax(1)) for batch in (images, attacked))
    return list(map(Twin, images, attacked, names(labels), *answers))


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Replace an earlier report, whose files are listed in its mark."""
    mark = folder / MARK
    earlier = mark.read_text(encoding="utf-8").splitlines() if mark.exists() else []
    for name, content in {MARK: "\n".join(files).encode(), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, content)
    for path in [*folder.glob("tables/*"), *folder.glob("plots/*")]:
        if (name := path.relative_to(folder).as_posix()) in earlier and name not in files:
            path.unlink()


@contextmanager
def _blaming(*paths: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError) as error:
        where = Path(" or ".join(map(str, paths)))
        raise damaged(where, f"holds results that derpll did not write ({error!r})") from error
