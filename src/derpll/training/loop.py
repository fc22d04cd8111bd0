"""Adversarial training of one task, whatever the method."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from derpll.attacks import PGD, Threat
from derpll.config import Recipe
from derpll.errors import InputError, TrainingDiverged
from derpll.events import Checkpoint, EpochEnded, Listener, Progressed
from derpll.objectives import Losses, Method, Network, Student
from derpll.runtime import Runtime, derive_generator, seeded
from derpll.training.averaging import WeightAverage
from derpll.training.batches import Batches
from derpll.training.norms import MEASURED_BATCHES, SHORT_TASK_STEPS, measuring_norms
from derpll.training.optimizers import create_optimizer, momenta_of, one_cycle, restore_momenta

_EPOCH_RANGE = (4, 160)


def train(
    model: nn.Module,
    teacher: Network | None,
    batches: Batches,
    method: Method,
    *,
    task_index: int,
    recipe: Recipe,
    runtime: Runtime,
    listen: Listener,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Train `model` in place, from the start or from `checkpoint`, and leave it in eval mode."""
    optimizer = create_optimizer(model, recipe)
    epochs = epochs_for(recipe, len(batches))
    steps = epochs * len(batches)
    average = WeightAverage(
        model, steps * (recipe.averaging if teacher else recipe.first_averaging)
    )
    if checkpoint:
        model.load_state_dict(checkpoint.weights)
        restore_momenta(model, optimizer, checkpoint.momenta)
        average.restore(checkpoint.averages)
    frozen = runtime.freeze(model)
    gamma = method.gamma if recipe.gamma is None else recipe.gamma

    def losses_of(epoch: int) -> Iterator[Losses]:
        key = (recipe.seed, task_index, epoch)
        noise = derive_generator(*key, "attack", device=runtime.device)
        # At full strength from the start, an attack drives a new network to one answer for all.
        strength = min((epoch + 1) / max(recipe.ramp * epochs, 1), 1)
        pgd = PGD.with_steps(Threat(strength * recipe.eps, recipe.norm), recipe.attack_steps)
        student = Student(partial(runtime.forward, model), frozen, pgd, noise)
        for batch in batches.epoch(*key):
            frozen.refresh()
            yield method.objective(batch, student, teacher)

    model.train()
    for epoch in range(checkpoint.epochs_done if checkpoint else 0, epochs):
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=runtime.device))
        with seeded(recipe.seed, task_index, epoch, "dropout", device=runtime.device):
            for step, losses in enumerate(losses_of(epoch), start=epoch * len(batches)):
                optimizer.param_groups[0]["lr"] = recipe.lr * one_cycle((step + 0.5) / steps)
                torch.autograd.backward(_total(losses, gamma, recipe.method))
                optimizer.step()
                optimizer.zero_grad()
                average.update()
                for name, loss in losses.items():
                    totals[name] += loss.detach()
                listen(Progressed("training", step + 1, steps))
        # Read once an epoch: on a GPU, each read waits for the device.
        means = {name: total.item() / len(batches) for name, total in totals.items()}
        if cause := _fault(model, means):
            raise _diverged(cause, epoch + 1, task_index, recipe)
        state = Checkpoint(
            epoch + 1, model.state_dict(), momenta_of(model, optimizer), average.tensors
        )
        listen(EpochEnded(state, epochs, means))

    average.apply()
    if steps < SHORT_TASK_STEPS:
        with measuring_norms(model), seeded(recipe.seed, task_index, device=runtime.device):
            passes = chain.from_iterable(map(losses_of, reversed(range(epochs))))
            for _ in islice(passes, MEASURED_BATCHES):
                pass
    model.eval()
    # No loss has yet seen what the last step did.
    with torch.no_grad():
        answers = model(next(batches.epoch(recipe.seed, task_index, 0)).images)
    if not answers.isfinite().all():
        raise _diverged("the logits overflowed", epochs, task_index, recipe)


def epochs_for(recipe: Recipe, batches: int) -> int:
    """The recipe's epochs, or as many as suit a task of so many batches."""
    fewest, most = _EPOCH_RANGE
    return recipe.epochs or min(max(round(recipe.steps / batches), fewest), most)


def _total(losses: Losses, gamma: float, method: str) -> Tensor:
    is_named = isinstance(losses, dict) and len(losses) > 0
    if not is_named or any(getattr(loss, "ndim", None) != 0 for loss in losses.values()):
        raise InputError(
            f"The objective {method} must return a dictionary of scalar tensors, such as "
            "{'label': loss.mean()}."
        )
    terms = [gamma * loss if name == "distillation" else loss for name, loss in losses.items()]
    return torch.stack(terms).sum()


def _fault(model: nn.Module, losses: dict[str, float]) -> str:
    causes = [
        f"the {name} loss is {loss}" for name, loss in losses.items() if not math.isfinite(loss)
    ]
    if not causes and not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        return "the weights overflowed"
    return " and ".join(causes)


def _diverged(cause: str, epoch: int, task_index: int, recipe: Recipe) -> TrainingDiverged:
    return TrainingDiverged(
        f"Training diverged in epoch {epoch} of task {task_index + 1}: {cause}. The last good "
        f"state is kept. Start a new run with lr below {recipe.lr:g}"
        + (", or with a lower gamma." if task_index else ".")
    )
