"""`derpll.run`: learn a stream task by task, score after each, and pick up where it stopped."""

import hashlib
import json
import os
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from derpll.config import Settings
from derpll.config.plugins import PLUGGABLE, Plugin
from derpll.config.resolve import resolve
from derpll.data import ClassName, ImageSet, Source, open_dataset
from derpll.errors import InputError
from derpll.events import EpochEnded, Event, Listener, Notice, TaskBegan
from derpll.experiments.first_task import first_task_key, shared_first_task
from derpll.experiments.journal import Journal, final_name, identity
from derpll.experiments.rehearsal import Rehearsal
from derpll.experiments.results import summarise, summarise_stage
from derpll.experiments.scoring import score_finally, score_tasks
from derpll.experiments.stream import Stream, plan
from derpll.learner import Learner, check_names
from derpll.models import BACKBONES
from derpll.reporting import results_csv, show_progress, stage_line
from derpll.runtime import Runtime, team
from derpll.storage import ModelDirectory, damaged, replace_file
from derpll.storage.evaluations import Folder, weights_digest
from derpll.storage.pacing import paced


def run(
    *, config: str | os.PathLike[str] | None = None, quiet: bool = False, **flags: Any
) -> dict[str, Any]:
    """Learn a data set as a stream of tasks, and return what is written to results.json.

    Args:
        config: A TOML file of settings.
        quiet: Show no progress on standard error.
        **flags: The flags of `derpll run`, such as `dataset="cifar10"` or `num_tasks=5`.
    """
    return team.as_one(lambda: execute(resolve(flags, config), quiet))


def execute(settings: Settings, quiet: bool, first_tasks: Path | None = None) -> dict[str, Any]:
    """Runs that are given the same folder as `first_tasks` train each first task only once."""
    check_names(settings)
    with (
        Runtime.select(settings.device, settings.precision).isolated(),
        show_progress(quiet) as listen,
    ):
        return _run(settings, listen, first_tasks)


def choose_runtime(settings: Settings, stream: Stream, recorded: dict[str, Any]) -> Runtime:
    """For a run that has begun, `auto` means the device and precision that it began with."""
    device, precision = (
        recorded.get(name, "auto") if given == "auto" else given
        for name, given in (("device", settings.device), ("precision", settings.precision))
    )
    runtime = Runtime.select(device, precision, settings.attack_steps)
    shape = stream.train.image_shape
    if settings.backbone not in BACKBONES:
        return runtime.suited_to(Learner.create(shape, settings, runtime).model, shape, precision)
    return runtime


def directory_name(settings: Settings, fingerprint: str) -> str:
    """The same settings lead to the same name, and other settings to another."""
    digest = hashlib.sha256(json.dumps(identity(settings, fingerprint)).encode()).hexdigest()
    method = "custom" if isinstance(settings.method, Plugin) else settings.method
    return f"{Path(settings.dataset).stem}-{method}-{digest[:8]}"


def _run(settings: Settings, listen: Listener, first_tasks: Path | None) -> dict[str, Any]:
    started = time.perf_counter()
    dataset = open_dataset(*Source.of(settings), listen=listen)
    settings, stream = plan(settings, dataset)
    if unscored := stream.unscored_classes():
        listen(Notice(f"No figure covers {', '.join(map(repr, unscored))}: no images to score."))
    fingerprint = dataset.fingerprint()
    if any(isinstance(getattr(settings, name), Plugin) for name in PLUGGABLE):
        Rehearsal(settings, stream, choose_runtime(settings, stream, {}))
    directory = ModelDirectory(settings.out or Path("runs", directory_name(settings, fingerprint)))
    with directory.writing():
        journal = Journal.open(directory.path)
        if directory.has_history():
            raise InputError(f"{directory.path} has learned more since its run. Use another --out.")
        runtime = choose_runtime(settings, stream, journal.identity)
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
        _Run(stream, learner, directory, journal, listen, first_tasks).finish(settings)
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
    first_tasks: Path | None

    def finish(self, settings: Settings) -> None:
        """Do whatever is not yet on disk."""
        lessons = self.stream.lessons(settings.method)
        scored = len(self.journal.stages)
        if len(self.learner.model.tasks) not in (scored, scored + 1):
            raise damaged(self.directory.model.path, "is missing or out of step with run.json")
        if scored == len(lessons):
            self.listen(Notice("This run is complete: nothing is trained again."))
        elif learned := len(self.learner.model.tasks):
            self.listen(Notice(f"Continuing with {learned} of {len(lessons)} tasks learned."))
        for index in range(scored, len(lessons)):
            self.listen(TaskBegan(index, len(lessons)))
            if index == len(self.learner.model.tasks):
                with self.journal.timing("learning"):
                    self._learn(index, lessons[index])
            with self.journal.timing("evaluation"):
                stage = score_tasks(self.learner, *self._seen(), self.listen)
            self.journal.stages.append(stage)
            self.journal.write()
            self.listen(Notice(stage_line(summarise_stage(stage), vars(settings))))
        if (settings.memory_bytes or settings.memory_total_bytes) and len(self.learner.memory):
            count, size = len(self.learner.memory), int(self.learner.memory.costs().sum())
            self.listen(Notice(f"The memory holds {count:,} images in {size:,} bytes."))
        if final_name(settings) not in self.journal.finals:
            self._attack_finally(settings)
        # A run that was stopped just after its last writes left what they replaced.
        self.directory.checkpoint.remove()
        self.directory.model.tidy()
        self.journal.record.tidy()

    def _seen(self) -> tuple[ImageSet, list[list[int]]]:
        """The images to score of the classes learned so far, and each task's logits."""
        classes = self.learner.model.classes
        positions = {name: position for position, name in enumerate(classes)}
        tasks = [task for task in self.stream.tasks if task[0] in positions]
        return self.stream.scored.only(classes), [[positions[name] for name in t] for t in tasks]

    def _attack_finally(self, settings: Settings) -> None:
        name, last = final_name(settings), self.journal.stages[-1]
        key = f"{name}-{weights_digest(self.learner.model.state_dict())}"
        folder = Folder(self.directory.evaluations / key, key, self.listen)
        with self.journal.timing("evaluation"), folder.continuing():
            figures = score_finally(
                self.learner, *self._seen(), last, settings, folder, self.listen
            )
        self.journal.finals[name] = figures
        self.journal.write()
        folder.tidy()

    def _learn(self, index: int, classes: list[ClassName]) -> None:
        def save(epoch: EpochEnded) -> None:
            self.journal.write()
            self.directory.save_checkpoint(index, epoch.checkpoint)
            if shared and epoch.checkpoint.epochs_done == epoch.epochs:
                shared.save_checkpoint(index, epoch.checkpoint)

        # On a GPU, an epoch may take less time than saving it.
        keep = paced(save) if self.learner.runtime.device.type == "cuda" else save

        def save_and_tell(event: Event) -> None:
            if isinstance(event, EpochEnded):
                self.journal.note_epoch(index, event)
                keep(event)
            self.listen(event)

        key = first_task_key(self.journal.identity, classes)
        place = self.first_tasks / key if self.first_tasks and index == 0 else None
        with shared_first_task(place) if place else nullcontext() as shared:
            if checkpoint := shared.open_checkpoint(index) if shared else None:
                self.listen(Notice("Task 1 is already trained, by another cell."))
            elif checkpoint := self.directory.open_checkpoint(index):
                self.listen(
                    Notice(f"Continuing task {index + 1} after epoch {checkpoint.epochs_done}.")
                )
            self.learner.learn(self.stream.train.only(classes), save_and_tell, checkpoint)
        # The journal always goes first, so that no weights are ever without their settings.
        self.journal.write()
        self.directory.save(self.learner)
