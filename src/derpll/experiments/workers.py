"""Run cells through joblib, so that a failure in one leaves the others running."""

import itertools
import socket
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from joblib import Parallel, delayed, effective_n_jobs

from derpll.config import Settings
from derpll.errors import InputError, TrainingDiverged
from derpll.experiments.cells import Cell
from derpll.experiments.runner import execute
from derpll.reporting import stage_line, tell

_DIED = "Its process died, perhaps for lack of memory. Try fewer --jobs."


def run_cells(cells: Sequence[Cell], out: Path, jobs: int | None, quiet: bool) -> dict[Path, str]:
    """The cause of each failure, by the cell's directory."""
    is_alone = effective_n_jobs(jobs) == 1
    titles = {cell.directory: f"[{n}/{len(cells)}] {cell.name}" for n, cell in enumerate(cells, 1)}

    def attempt(some: Sequence[Cell]) -> dict[Path, str]:
        calls = (
            delayed(_work)(cell.settings, titles[cell.directory], out, is_alone, quiet)
            for cell in some
        )
        causes = Parallel(jobs, batch_size=1)(calls)
        return {cell.directory: cause for cell, cause in zip(some, causes, strict=True) if cause}

    with suppress(BrokenExecutor):
        return attempt(cells)
    # One death takes all the workers with it. Going on one at a time finds the cell to blame.
    errors: dict[Path, str] = {}
    for cell in itertools.filterfalse(Cell.is_finished, cells):
        try:
            errors |= attempt([cell])
        except BrokenExecutor:
            errors[cell.directory] = _DIED
    return errors


def _work(settings: Settings, title: str, out: Path, is_alone: bool, quiet: bool) -> str | None:
    tell(title, quiet or not is_alone)
    try:
        with _own_device(settings.device, out) as device:
            results = execute(
                replace(settings, device=device), quiet or not is_alone, out / "first-tasks"
            )
    except Exception as error:
        is_explained = isinstance(error, InputError | TrainingDiverged | OSError)
        tell(f"{title} failed: {error if is_explained else traceback.format_exc()}", quiet)
        return str(error) if is_explained else f"{type(error).__name__}: {error}"
    tell(f"{title}. {stage_line(results['stages'][-1], vars(settings))}", quiet or is_alone)
    return None


@contextmanager
def _own_device(device: str, out: Path) -> Iterator[str]:
    """Spread a machine's workers over its GPUs: each holds the lowest free seat while it works."""
    if device not in ("auto", "cuda") or torch.cuda.device_count() < 2:
        yield device
        return
    for seat in itertools.count():
        try:
            held = FileLock(out / f".seat-{socket.gethostname()}-{seat}").acquire(timeout=0)
        except Timeout:
            continue
        with held:
            yield f"cuda:{seat % torch.cuda.device_count()}"
        return
