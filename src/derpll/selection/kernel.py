"""How alike two images look to the model, and the greedy way to match a class under that."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from derpll.selection.pool import Description

# A class larger than this is stood in for by a sample of it, which keeps the cost linear.
REFERENCE_SIZE = 5000
_WIDTH_SAMPLE_SIZE = 1000
_ROWS_AT_ONCE = 1024


class Kernel:
    """The sum of two Gaussians, on the pooled features and on the coarse layout.

    Each is as wide as the median distance. Where an image has several `forms`, such as its mirror
    image, the kernel is the mean over all pairs of forms. `affinity` is each image's mean kernel to
    the class.
    """

    def __init__(
        self, forms: Sequence[Description], generator: torch.Generator, sample: int = REFERENCE_SIZE
    ) -> None:
        self._count = len(forms[0].features)
        reference = torch.randperm(self._count, generator=generator)[:sample]
        self._views = [
            _unit_width(torch.stack(view), reference[:_WIDTH_SAMPLE_SIZE])
            for view in ([form.features for form in forms], [form.layout for form in forms])
        ]
        self._norms = [view.square().sum(2) for view in self._views]
        # Where the class is its own sample, the affinity takes every pair, so they are kept.
        self._pairs = torch.empty(self._count, self._count) if self._count <= sample else None
        self.affinity = torch.empty(self._count)
        for rows in torch.arange(self._count).split(_ROWS_AT_ONCE):
            block = self._between(rows, reference.sort().values)
            self.affinity[rows] = block.mean(1)
            if self._pairs is not None:
                self._pairs[rows] = block

    def to(self, row: Tensor) -> Tensor:
        """Between every image and one."""
        if self._pairs is not None:
            return self._pairs[row]
        return self._between(slice(None), row[None])[:, 0]

    def diagonal(self) -> Tensor:
        distances = [
            (view - form).square().sum(2) for view in self._views for form in view.unbind()
        ]
        return torch.cat(distances).neg().exp().sum(0) / len(self._views[0]) ** 2

    def _between(self, rows: Tensor | slice, columns: Tensor) -> Tensor:
        total = None
        for view, norms in zip(self._views, self._norms, strict=True):
            for form in range(len(view)):
                # exp(-|a - b|²), with the square expanded so that one product does the work.
                closeness = (view[:, rows] @ (2 * view[form, columns].T)).sub_(norms[form, columns])
                gaussians = closeness.sub_(norms[:, rows, None]).exp_().sum(0)
                total = gaussians if total is None else total.add_(gaussians)
        assert total is not None
        return total.div_(len(self._views[0]) ** 2)


def match_distribution(
    affinity: Tensor,
    kernel_to: Callable[[Tensor], Tensor],
    quota: int,
    diagonal: Tensor | float = 0.0,
) -> Tensor:
    """Greedily minimise the maximum mean discrepancy from the class, under a kernel k.

    The n-th image chosen maximises mean_class k(x, ·) - (k(x, x) / 2 + Σ_chosen k(x, ·)) / n.
    `affinity` is the first term, and `kernel_to(i)` is k between each image and image i.
    A constant `diagonal` changes nothing.
    """
    affinity, crowding = affinity.clone(), torch.zeros_like(affinity) + diagonal / 2
    chosen = []
    for size in range(1, quota + 1):
        best = (affinity - crowding / size).argmax()
        chosen.append(best)
        affinity[best] = -torch.inf
        crowding += kernel_to(best)
    return torch.stack(chosen)


def _unit_width(view: Tensor, sample: Tensor) -> Tensor:
    """`view`, centred and scaled so that the median distance between distinct images is 1."""
    distances = torch.pdist(view[0, sample])
    distances = distances[distances > 0]
    return (view - view[0].mean(0)) / (distances.median() if len(distances) else 1.0)
