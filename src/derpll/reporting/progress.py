"""Progress on standard error: bars on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from derpll.errors import printable
from derpll.events import EpochEnded, Event, Listener, Notice, Progressed, TaskBegan, ignore

_SECONDS_BETWEEN_LINES = 30


def tell(text: str, quiet: bool = False) -> None:
    if not quiet:
        print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def show_progress(quiet: bool) -> Iterator[Listener]:
    if quiet:
        yield ignore
    elif sys.stderr.isatty():
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
        console = Console(stderr=True, soft_wrap=True)
        with Progress(
            "{task.description}", *columns, console=console, transient=True, refresh_per_second=2
        ) as progress:
            yield _Bars(progress)
    else:
        yield _Lines()


class _Pace:
    """A share of some work, and the time left at the pace since the first share seen."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None
        self.share = 0.0

    def advance_to(self, share: float) -> None:
        self._first = self._first or (time.monotonic(), share)
        self.share = share

    def time_left(self) -> str:
        if not self._first or self.share <= self._first[1]:
            return "-:--:-- left"
        since, start = self._first
        seconds = (time.monotonic() - since) * (1 - self.share) / (self.share - start)
        return f"{timedelta(seconds=round(seconds))} left"


class _Tracker:
    """Where the current activity and the whole run stand. Training steps measure the run."""

    def __init__(self) -> None:
        self.task: TaskBegan | None = None
        self.label = ""
        self.activity, self.run = _Pace(), _Pace()

    def follow(self, event: Event) -> None:
        if isinstance(event, TaskBegan):
            # Replay and the teacher make later tasks slower, so earlier ones foretell them badly.
            self.task, self.run = event, _Pace()
        elif isinstance(event, Progressed):
            task = self.task
            where = f"Task {task.index + 1}/{task.count}, " if task and task.count > 1 else ""
            if (label := (where + event.activity).capitalize()) != self.label:
                self.label, self.activity = label, _Pace()
            self.activity.advance_to(event.done / event.total)
            if self.task and event.activity == "training":
                self.run.advance_to((self.task.index + self.activity.share) / self.task.count)


class _Bars(_Tracker):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._bars = [progress.add_task("", total=1, visible=False, left="") for _ in range(2)]

    def __call__(self, event: Event) -> None:
        self.follow(event)
        if isinstance(event, Notice):
            self._progress.console.out(printable(event.text), highlight=False)
        shown = ((self.label, self.activity), ("All training", self.run))
        for bar, (label, pace) in zip(self._bars, shown, strict=True):
            self._progress.update(
                bar,
                description=label,
                completed=pace.share,
                left=pace.time_left(),
                visible=pace.share > 0,
            )


class _Lines(_Tracker):
    def __init__(self) -> None:
        super().__init__()
        self._last_line = time.monotonic()

    def __call__(self, event: Event) -> None:
        self.follow(event)
        match event:
            case Notice(text):
                self._print(text)
            case EpochEnded(checkpoint, epochs, losses, _):
                terms = ", ".join(f"{name} loss {loss:.3f}" for name, loss in losses.items())
                epoch = f"epoch {checkpoint.epochs_done}/{epochs}"
                self._print(f"{self.label}: {epoch}, {terms}; {self.run.time_left()} in all")
            case Progressed() if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._print(f"{self.label}: {self.activity.share:.0%}, {self.activity.time_left()}")

    def _print(self, text: str) -> None:
        tell(text)
        self._last_line = time.monotonic()
