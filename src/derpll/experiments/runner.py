"""`derpll.run`: learn a stream task by task, score after each, and pick up where it stopped."""

import hashlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from derpll.config import Settings
from derpll.config.resolve import resolve
from derpll.data import ClassName, open_dataset
from derpll.errors import choose
from derpll.events import EpochEnded, Event, Listener, Notice, TaskBegan
from derpll.experiments.journal import Journal, identity
from derpll.experiments.results import summarise, summarise_stage
from derpll.experiments.scoring import score_tasks
from derpll.experiments.stream import Stream, plan
from derpll.learner import Learner
from derpll.models import BACKBONES
from derpll.objectives import METHODS
from derpll.reporting import results_csv, show_progress, stage_line
from derpll.runtime import Runtime
from derpll.selection import SELECTORS
from derpll.storage import ModelDirectory, damaged, replace_file


def run(
    *, config: str | os.PathLike[str] | None = None, quiet: bool = False, **flags: Any
) -> dict[str, Any]:
    """Learn a data set as a stream of tasks, and return what is written to results.json.

    Args:
        config: A TOML file of settings.
        quiet: Show no progress on standard error.
        **flags: The flags of `derpll run`, such as `dataset="cifar10"` or `num_tasks=5`.
    """
    settings = resolve(flags, config)
    for kind, choices in (("method", METHODS), ("selector", SELECTORS), ("backbone", BACKBONES)):
        choose(kind, getattr(settings, kind), choices)
    with (
        Runtime.select(settings.device, settings.precision).isolated(),
        show_progress(quiet) as listen,
    ):
        return _run(settings, listen)


def _run(settings: Settings, listen: Listener) -> dict[str, Any]:
    started = time.perf_counter()
    dataset = open_dataset(settings.dataset, settings.data_dir, listen)
    settings, stream = plan(settings, dataset)
    fingerprint = dataset.fingerprint()
    directory = ModelDirectory(settings.out or _default_directory(settings, fingerprint))
    with directory.writing():
        journal = Journal.open(directory.path)
        runtime = _keep_path(settings, journal.identity)
        settings = replace(
            settings,
            out=str(directory.path),
            device=runtime.device.type,
            precision=runtime.precision,
        )
        journal.claim(identity(settings, fingerprint))
        learner = (
            directory.open_learner(settings, runtime)
            if directory.model.exists()
            else Learner.create(stream.train.image_shape, settings, runtime)
        )
        journal.seconds.setdefault("loading", time.perf_counter() - started)
        listen(Notice(f"Model directory: {directory.path} ({runtime.device}, {runtime.precision})"))
        _Run(stream, learner, directory, journal, listen).finish()
        text = json.dumps(summarise(journal, settings, stream.tasks, runtime), indent=2)
        results = json.loads(text)
        replace_file(directory.path / "results.csv", results_csv(results))
        replace_file(directory.path / "results.json", text.encode() + b"\n")
    return results


@dataclass
class _Run:
    stream: Stream
    learner: Learner
    directory: ModelDirectory
    journal: Journal
    listen: Listener

    def finish(self) -> None:
        """Do whatever is not yet on disk."""
        tasks = self.stream.tasks
        at_once = METHODS[self.learner.recipe.method].all_at_once
        lessons = [[name for task in tasks for name in task]] if at_once else tasks
        scored = len(self.journal.stages)
        if len(self.learner.model.tasks) not in (scored, scored + 1):
            raise damaged(self.directory.model.path, "is missing or out of step with run.json")
        if scored == len(lessons):
            self.listen(Notice("This run is complete: nothing is trained again."))
        for index in range(scored, len(lessons)):
            self.listen(TaskBegan(index, len(lessons)))
            if index == len(self.learner.model.tasks):
                with self.journal.timing("learning"):
                    self._learn(index, lessons[index])
            with self.journal.timing("evaluation"):
                seen = tasks if at_once else tasks[: index + 1]
                stage = score_tasks(self.learner, self.stream.scored, seen, self.listen)
            self.journal.stages.append(stage)
            self.journal.write()
            self.listen(Notice(stage_line(summarise_stage(stage), self.learner.recipe.eps)))
        # A run that was stopped just after its last writes left what they replaced.
        self.directory.checkpoint.remove()
        self.directory.model.tidy()
        self.journal.record.tidy()

    def _learn(self, index: int, classes: list[ClassName]) -> None:
        def save_and_tell(event: Event) -> None:
            if isinstance(event, EpochEnded):
                # The journal goes first, so that no checkpoint is ever without its settings.
                self.journal.write()
                self.directory.save_checkpoint(index, event.checkpoint)
            self.listen(event)

        if checkpoint := self.directory.open_checkpoint(index):
            self.listen(
                Notice(f"Continuing task {index + 1} after epoch {checkpoint.epochs_done}.")
            )
        self.learner.learn(self.stream.train.only(classes), save_and_tell, checkpoint)
        self.directory.save(self.learner)


def _keep_path(settings: Settings, recorded: dict[str, Any]) -> Runtime:
    """For a run that has begun, `auto` means the device and precision that it began with."""
    device, precision = (
        recorded.get(name, "auto") if given == "auto" else given
        for name, given in (("device", settings.device), ("precision", settings.precision))
    )
    return Runtime.select(device, precision)


def _default_directory(settings: Settings, fingerprint: str) -> Path:
    """The same settings lead to the same directory, and other settings to another."""
    digest = hashlib.sha256(json.dumps(identity(settings, fingerprint)).encode()).hexdigest()
    return Path("runs", f"{Path(settings.dataset).stem}-{settings.method}-{digest[:8]}")
