"""From a batch to its losses and their gradient, on one process or shared among several."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from derpll.attacks import PGD
from derpll.config import Recipe
from derpll.errors import InputError
from derpll.models import BACKBONES
from derpll.objectives import METHODS, Batch, Losses, Student, find_method, gamma_of
from derpll.runtime import FrozenCopy, Runtime, derive_generator, seeded, team
from derpll.runtime.graphs import Replayed, Tensors, compiled_trunks

Gradients = Callable[[Tensors], Tensors]
"""From a batch's fields, and `loss_scale`, to the losses. It leaves their gradient in `grad`."""

_WHOLE = ("log_shares", "loss_scale")


@dataclass(frozen=True)
class Step:
    """All that stays the same through the epoch that `key` names."""

    model: nn.Module
    teacher: FrozenCopy | None
    pgd: PGD
    recipe: Recipe
    runtime: Runtime
    key: tuple[int, ...]

    @contextmanager
    def gradients(self, example: Tensors, count: int) -> Iterator[Gradients]:
        """For exactly `count` batches, with the shapes of `example`."""
        if team.headcount() == 1:
            with self._alone(self.key) as gradients:
                yield gradients
        else:
            with team.alongside(partial(self._help, example, count)), self._shared() as gradients:
                yield gradients

    @contextmanager
    def passes(self) -> Iterator[Callable[[Batch], Losses]]:
        """The losses alone, on this process."""
        noise = derive_generator(*self.key, "attack", device=self.runtime.device)
        with seeded(*self.key, "dropout", device=self.runtime.device):
            yield partial(self._losses, self.runtime.freeze(self.model, for_training=True), noise)

    def _losses(self, frozen: FrozenCopy, noise: torch.Generator, batch: Batch) -> Losses:
        frozen.refresh()
        training = partial(self.runtime.forward, self.model)
        # After a collapse, the old perturbations are those that the model has learned to dodge.
        is_rescue = self.pgd.steps > self.recipe.attack_steps
        offsets = batch.offsets[:0] if is_rescue else batch.offsets
        student = Student(training, frozen, self.pgd, noise, offsets)
        return find_method(self.recipe.method).objective(batch, student, self.teacher)

    @contextmanager
    def _alone(self, key: tuple[int, ...]) -> Iterator[Gradients]:
        model, recipe, runtime = self.model, self.recipe, self.runtime
        frozen = runtime.freeze(model, for_training=True)
        noise = derive_generator(*key, "attack", device=runtime.device)

        def gradients(inputs: Tensors) -> Tensors:
            model.zero_grad()
            batch = Batch(**{name: t for name, t in inputs.items() if name != "loss_scale"})
            losses = self._losses(frozen, noise, batch)
            torch.autograd.backward(_total(losses, recipe), inputs["loss_scale"])
            return {name: loss.detach() for name, loss in losses.items()}

        # A user's code may read values back, or change shapes, which a graph cannot follow.
        is_static = runtime.has_graphs and recipe.backbone in BACKBONES and recipe.method in METHODS
        with ExitStack() as stack:
            stack.enter_context(seeded(*key, "dropout", device=runtime.device))
            # Single steps would not repay the time that compiling takes.
            if is_static and recipe.attack_steps > 1:
                copies = (each.module for each in (frozen, self.teacher) if each)
                stack.enter_context(compiled_trunks(model, *copies))
            yield Replayed(gradients, noise) if is_static else gradients

    @contextmanager
    def _shared(self) -> Iterator[Gradients]:
        """Each process takes the first one's weights and a share of its batch."""
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        state = [*self.model.state_dict().values()]
        statistics = [each for each in self.model.buffers() if each.is_floating_point()]
        with self._alone((*self.key, rank) if rank else self.key) as own:

            def gradients(inputs: Tensors) -> Tensors:
                team.broadcast([*state, *inputs.values()])
                part = {k: t if k in _WHOLE else _share(t, rank, count) for k, t in inputs.items()}
                losses = own(part)
                found = [each.grad for each in self.model.parameters() if each.grad is not None]
                team.average([*found, *statistics, *losses.values()])
                if len(offsets := inputs["offsets"]):
                    offsets.copy_(team.gather(part["offsets"])[: len(offsets)])
                return losses

            yield gradients

    def _help(self, example: Tensors, count: int) -> None:
        with self.runtime.isolated(), self.runtime.stepping(), self._shared() as gradients:
            for _ in range(count):
                gradients(example)


def _share(rows: Tensor, rank: int, count: int) -> Tensor:
    """Shares are equal, and big enough for batch norm. The last is filled up from the first."""
    if not len(rows):
        return rows
    size = max(-(-len(rows) // count), 2)
    return rows[torch.arange(rank * size, (rank + 1) * size, device=rows.device) % len(rows)]


def _total(losses: Losses, recipe: Recipe) -> Tensor:
    is_named = isinstance(losses, dict) and len(losses) > 0
    if not is_named or any(getattr(loss, "ndim", None) != 0 for loss in losses.values()):
        raise InputError(
            f"The objective {recipe.method} must return a dictionary of scalar tensors, such as "
            "{'label': loss.mean()}."
        )
    gamma = gamma_of(recipe)
    terms = [gamma * loss if name == "distillation" else loss for name, loss in losses.items()]
    return torch.stack(terms).sum()
