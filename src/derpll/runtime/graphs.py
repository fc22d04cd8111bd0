"""On a GPU, a step is thousands of short kernels: fuse them, and launch them all with one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

# Kernels are compiled and chosen in these, which cannot happen during a capture.
_EAGER_CALLS = 2


class Replayed:
    """`step` as a CUDA graph. Its inputs must keep their shapes, and it may change them in place.

    Each call overwrites the result of the one before.
    """

    def __init__(self, step: Callable[[Tensors], Tensors], generator: torch.Generator) -> None:
        self._step, self._calls = step, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._generator = generator

    def __call__(self, inputs: Tensors) -> Tensors:
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                outputs = self._step(inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return outputs
        if self._calls == _EAGER_CALLS + 1:
            self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
            self._graph.register_generator_state(self._generator)
            with torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                self._outputs = self._step(self._inputs)
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor)
        self._graph.replay()
        for name, tensor in inputs.items():
            tensor.copy_(self._inputs[name])
        return self._outputs


@contextmanager
def compiled_trunks(*models: Any, **options: Any) -> Iterator[None]:
    """Not their heads, which change shape. Only for a while, as selectors differentiate twice."""
    # Otherwise, some kernels are chosen by timing them, and a seed does not repeat.
    options = options or {"options": {"deterministic": True}}
    for model in models:
        model.trunk = torch.compile(model.trunk, dynamic=False, **options)
    try:
        # Without Triton or a C compiler, the model runs as it is.
        with torch._dynamo.config.patch(suppress_errors=not options.get("fullgraph")):
            yield
    finally:
        for model in models:
            del model.trunk
