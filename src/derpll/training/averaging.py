"""A moving average of the weights, which overfits a small memory less than the last step does."""

import math

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """Of every weight and batch-norm statistic. A step's part in it falls by e in `span` steps."""

    def __init__(self, model: nn.Module, span: float) -> None:
        state = model.state_dict() if span else {}
        self._live = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
        self.tensors = {name: tensor.clone() for name, tensor in self._live.items()}
        self._blend = get_ema_multi_avg_fn(math.exp(-1 / span) if span else 0.0)

    def update(self) -> None:
        if self.tensors:
            self._blend([*self.tensors.values()], [*self._live.values()], None)

    def apply(self) -> None:
        """Give the model the averaged weights."""
        for name, tensor in self._live.items():
            tensor.copy_(self.tensors[name])
