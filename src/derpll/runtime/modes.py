"""A caller's model in eval mode, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    # Not through `eval`, which a model may override, or refuse as an exported one does.
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
