"""Adversarial training of one task, whatever the method."""

import math
from collections import defaultdict
from copy import deepcopy
from itertools import chain, islice

import torch
from torch import Tensor, nn

from derpll.attacks import PGD, Threat
from derpll.config import Recipe
from derpll.errors import TrainingDiverged
from derpll.events import Checkpoint, EpochEnded, Listener, Notice, Progressed
from derpll.runtime import FrozenCopy, Runtime
from derpll.training.averaging import WeightAverage
from derpll.training.batches import Batches
from derpll.training.norms import MEASURED_BATCHES, SHORT_TASK_STEPS, measuring_norms
from derpll.training.optimizers import create_optimizer, momenta_of, one_cycle, restore_momenta
from derpll.training.step import Step
from derpll.training.vigilance import (
    RESCUE_STEPS,
    STEPS_BETWEEN_LOOKS,
    as_strong_as_plain,
    collapse,
)

_EPOCH_RANGE = (4, 160)
_FIRST_LOSS_SCALE = 2.0**10


class Training:
    """Of `model`, in place."""

    def __init__(
        self,
        model: nn.Module,
        teacher: FrozenCopy | None,
        batches: Batches,
        task_index: int,
        recipe: Recipe,
        runtime: Runtime,
    ) -> None:
        self._model, self._teacher, self._batches = model, teacher, batches
        self._task_index, self._recipe, self._runtime = task_index, recipe, runtime
        self._epochs = epochs_for(recipe, len(batches))
        self._steps = self._epochs * len(batches)
        self._optimizer = create_optimizer(model, recipe)
        share = recipe.averaging if teacher else recipe.first_averaging
        self._average = WeightAverage(model, self._steps * share)
        self._epoch, self._attack_steps = 0, recipe.attack_steps

    def run(self, listen: Listener, checkpoint: Checkpoint | None = None) -> None:
        """From the start or from `checkpoint`. The model is left in eval mode."""
        if checkpoint:
            self._restore(checkpoint)
        self._model.train()
        while self._epoch < self._epochs:
            before = deepcopy(self._state()) if self._is_watched() else None
            step = self._step(self._epoch)
            losses = self._run_epoch(step, listen)
            if cause := _fault(self._model, losses):
                raise self._diverged(cause)
            watched = self._batches.watched
            if before and (found := collapse(self._model, step.pgd, self._runtime, *watched)):
                listen(Notice(_collapse_text(self._epoch + 1, *found)))
                self._restore(before)
                self._attack_steps = RESCUE_STEPS
                continue
            self._epoch += 1
            listen(EpochEnded(self._state(), self._epochs, losses, step.runtime.precision))
        self._finish()

    def _step(self, epoch: int) -> Step:
        recipe = self._recipe
        # At full strength from the start, an attack drives a new network to one answer for all.
        strength = min((epoch + 1) / max(recipe.ramp * self._epochs, 1), 1)
        pgd = PGD.with_steps(Threat(strength * recipe.eps, recipe.norm), self._attack_steps)
        runtime = as_strong_as_plain(self._model, pgd, self._runtime, *self._batches.watched)
        return Step(self._model, self._teacher, pgd, recipe, runtime, self._key(epoch))

    def _run_epoch(self, step: Step, listen: Listener) -> dict[str, float]:
        device, count = self._runtime.device, len(self._batches)
        # New in each epoch, so that a checkpoint need not hold it.
        scaler = torch.amp.GradScaler(
            device.type, _FIRST_LOSS_SCALE, enabled=self._runtime.dtype == torch.float16
        )
        one = torch.ones((), device=device)
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        batches = self._batches.epoch(*step.key)
        first = next(batches)
        with step.gradients(vars(first) | {"loss_scale": one}, count) as gradients:
            for done, batch in enumerate(chain([first], batches), start=self._epoch * count):
                losses = gradients(vars(batch) | {"loss_scale": scaler.scale(one)})
                rate = self._recipe.lr * one_cycle((done + 0.5) / self._steps)
                self._optimizer.param_groups[0]["lr"] = rate
                scaler.step(self._optimizer)
                scaler.update()
                self._average.update()
                for name, loss in losses.items():
                    totals[name] += loss
                listen(Progressed("training", done + 1, self._steps))
        self._model.zero_grad()
        # Read once an epoch: on a GPU, each read waits for the device.
        return {name: total.item() / count for name, total in totals.items()}

    def _is_watched(self) -> bool:
        """Whether to look for a collapse after this epoch. Short epochs share a look."""
        every = math.ceil(STEPS_BETWEEN_LOOKS / len(self._batches))
        is_due = (self._epochs - 1 - self._epoch) % every == 0
        return is_due and self._recipe.guard > 0 and self._attack_steps < RESCUE_STEPS

    def _finish(self) -> None:
        self._average.apply()
        if self._steps < SHORT_TASK_STEPS:
            last = self._step(self._epochs - 1)
            epochs = (self._batches.epoch(*self._key(n)) for n in reversed(range(self._epochs)))
            with measuring_norms(self._model), last.passes() as losses_of:
                for batch in islice(chain.from_iterable(epochs), MEASURED_BATCHES):
                    losses_of(batch)
        self._model.eval()
        # No loss has yet seen what the last step did.
        with torch.no_grad():
            answers = self._model(self._batches.watched[0])
        if not answers.isfinite().all():
            raise self._diverged("the logits overflowed")

    def _key(self, epoch: int) -> tuple[int, ...]:
        return self._recipe.seed, self._task_index, epoch

    def _state(self) -> Checkpoint:
        return Checkpoint(
            self._epoch,
            self._attack_steps,
            self._model.state_dict(),
            momenta_of(self._model, self._optimizer),
            self._average.tensors,
            self._batches.trail,
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._epoch = checkpoint.epochs_done
        self._attack_steps = max(checkpoint.attack_steps, self._recipe.attack_steps)
        self._model.load_state_dict(checkpoint.weights)
        self._optimizer = create_optimizer(self._model, self._recipe)
        restore_momenta(self._model, self._optimizer, checkpoint.momenta)
        for live, saved in (
            (self._average.tensors, checkpoint.averages),
            (self._batches.trail, checkpoint.trail),
        ):
            for name, tensor in live.items():
                tensor.copy_(saved[name])

    def _diverged(self, cause: str) -> TrainingDiverged:
        return TrainingDiverged(
            f"Training diverged in epoch {min(self._epoch + 1, self._epochs)} of task "
            f"{self._task_index + 1}: {cause}. The last good state is kept. Start a new run with "
            f"lr below {self._recipe.lr:g}"
            + (", or with a lower gamma." if self._task_index else ".")
        )


def epochs_for(recipe: Recipe, batches: int) -> int:
    """The recipe's epochs, or as many as suit a task of so many batches."""
    fewest, most = _EPOCH_RANGE
    return recipe.epochs or min(max(round(recipe.steps / batches), fewest), most)


def _fault(model: nn.Module, losses: dict[str, float]) -> str:
    causes = [
        f"the {name} loss is {loss}" for name, loss in losses.items() if not math.isfinite(loss)
    ]
    if not causes and not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        return "the weights overflowed"
    return " and ".join(causes)


def _collapse_text(epoch: int, usual: float, checked: float) -> str:
    return (
        f"In epoch {epoch} the model learned to dodge the training attack: {usual:.0%} right under "
        f"it, {checked:.0%} under PGD-{RESCUE_STEPS}. Repeating the epoch, with "
        f"PGD-{RESCUE_STEPS} for the rest of the task."
    )
