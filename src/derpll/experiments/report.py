"""`derpll.report`: gather what runs and comparisons hold, and write it out for readers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from derpll.attacks import PGD, Threat, cross_entropy
from derpll.config.resolve import validate
from derpll.errors import InputError
from derpll.experiments.comparison import SUMMARY_FILE
from derpll.memory import Memory
from derpll.models import Classifier
from derpll.reporting import label, tensorboard_log
from derpll.reporting.galleries import Gallery, Twin, memory_gallery, twins_gallery
from derpll.reporting.page import MARK, Section, report_files
from derpll.runtime import Runtime, derive_generator
from derpll.storage import BackboneNeeded, ModelDirectory, damaged, read_json, replace_file

_MOST_TWINS = 12
_MOST_GALLERY_ROWS = 20


def report(
    *directories: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    backbone: str | Callable[[int], nn.Module] | None = None,
    tensorboard: bool = False,
) -> Path:
    """Write one self-contained page, with its tables and plots beside it, and return its path.

    Args:
        *directories: Finished runs or comparisons.
        out: The folder to write. Default: `report` in the first directory.
        backbone: Your own backbone, if the runs have one. Without it, no image is attacked.
        tensorboard: Also write TensorBoard logs, which needs the `tensorboard` extra.
    """
    if not directories:
        raise InputError("Name a directory that `derpll run` or `derpll compare` wrote.")
    paths = [Path(directory).expanduser() for directory in directories]
    folder = Path(out).expanduser() if out else paths[0] / "report"
    if (
        folder.exists()
        and not (folder / MARK).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} exists and is not a report. Give a new or empty --out.")
    log = tensorboard_log() if tensorboard else None
    given = None if backbone is None else validate("backbone", backbone)
    sections = [_section(path, given) for path in paths]
    with _blaming(*paths):
        files = report_files(sections)
    _write(folder, files)
    for number, section in enumerate(sections, start=1):
        for name, results in section.runs.items() if log else ():
            log(folder / "tensorboard" / str(number), name, results)  # type: ignore[misc]
    return folder / "report.html"


def _section(path: Path, backbone: str | None) -> Section:
    title = path.resolve().name
    with _blaming(path):
        if (path / "results.json").exists():
            results = read_json(path / "results.json")
            return Section(title, None, {title: results}, _galleries(path, results, backbone))
        if not (path / SUMMARY_FILE).exists():
            raise InputError(
                f"{path} has no results.json or {SUMMARY_FILE}. Name the directory of a finished "
                "run or comparison; to finish one, give its command again."
            )
        summary = read_json(path / SUMMARY_FILE)
        if not summary["rows"]:
            raise InputError(f"Every run in {path} failed, so there is nothing to report.")
        runs, galleries = {}, []
        for cell in filter(lambda cell: not cell["error"], summary["cells"]):
            name = label(cell["settings"] | {"seed": cell["seed"]})
            directory = path / "cells" / Path(cell["directory"]).name
            runs[name] = read_json(directory / "results.json")
            if {"settings": cell["settings"], "seed": cell["seed"]} in _shown(summary):
                galleries += _galleries(directory, runs[name], backbone, f", {name}")
        return Section(title, summary, runs, galleries)


def _shown(summary: dict[str, Any]) -> list[dict[str, Any]]:
    rows = summary["rows"][:_MOST_GALLERY_ROWS]
    return [{"settings": row["settings"], "seed": row["seeds"][0]} for row in rows]


def _galleries(
    path: Path, results: dict[str, Any], backbone: str | None, whose: str = ""
) -> list[Gallery]:
    directory, classes = ModelDirectory(path), results["class_order"]
    if not directory.model.exists() or not len(memory := directory.open_memory()):
        return []
    galleries = [memory_gallery(memory.images, memory.labels, classes, whose)]
    eps = results["config"]["eps"]
    with Runtime(torch.device("cpu"), torch.float32).isolated():
        try:
            twins = _twins(directory.open_model(backbone), memory, eps)
        except BackboneNeeded:
            twins = []
    return [*galleries, twins_gallery(twins, eps, whose)]


def _twins(model: Classifier, memory: Memory, eps: float) -> list[Twin]:
    """The first remembered image of each class, then the second, and so on."""
    ranks = torch.arange(len(memory)) - torch.searchsorted(memory.labels, memory.labels)
    rows = ranks.argsort(stable=True)[:_MOST_TWINS]
    images, labels = memory.images[rows] / 255, memory.labels[rows]
    attack = PGD.with_steps(Threat(eps), 20)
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
