"""Batch-norm statistics for a task too short for their running averages to catch up."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

# The averages trail the weights by ten steps, in which a shorter schedule still moves them.
SHORT_TASK_STEPS = 200
MEASURED_BATCHES = 8


@contextmanager
def measuring_norms(model: nn.Module) -> Iterator[None]:
    """Leave each statistic at its plain mean over the training passes made within."""
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    for layer in momenta:
        layer.momentum = None
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.zero_()
    yield
    for layer, momentum in momenta.items():
        layer.momentum = momentum
