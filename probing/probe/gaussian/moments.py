"""Each value's count, mean and scatter: all that an estimator needs to know of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from probing.probe.examples import Examples
from probing.probe.gaussian.tokens import Tokens

_PANEL = 96


@dataclass(frozen=True)
class Moments:
    """A value's scatter is `Σ (x − x̄)(x − x̄)ᵀ` over its vectors."""

    counts: Tensor  # (values,)
    means: Tensor  # (values, width)
    scatters: Tensor  # (values, width, width)

    @property
    def diagonals(self) -> Tensor:
        return self.scatters.diagonal(dim1=1, dim2=2)

    def rows(self, dimensions: Tensor) -> Tensor:
        return self.scatters[:, dimensions]


def measure(parts: Sequence[Examples], values: int, device: torch.device) -> Moments:
    """The moments of all the parts together, in one pass and in float64. Every value must occur."""
    width = parts[0].width
    counts = torch.zeros(values, dtype=torch.float64, device=device)
    means = counts.new_zeros((values, width))
    scatters = counts.new_zeros((values, width, width))
    for value, scatter in enumerate(scatters):
        # Measured from a data point, sums do not cancel, and a constant dimension's scatter is exactly 0.
        origin = None
        total = counts.new_zeros(width)
        for part in parts:
            tokens = Tokens(part.take(part.labels == value), device)
            # Blocks must be tall, whatever the width, to pay for each pass over the scatter.
            for chunk in tokens.chunks(cells_per_token=min(width, 768)):
                block, weights = tokens.block(chunk), tokens.weights[chunk]
                origin = block[0].clone() if origin is None else origin
                total += weights @ block.sub_(origin)
                _add_upper_product(scatter, block.mul_(weights.sqrt()[:, None]))
            counts[value] += tokens.weights.sum()
        assert origin is not None
        scatter.triu_()
        scatter += scatter.triu(1).T
        scatter.addr_(total, total, alpha=-1 / counts[value].item())
        means[value] = origin + total / counts[value]
    return Moments(counts, means, scatters)


def panels(block: Tensor) -> list[slice]:
    """Runs of columns in which to work on a triangular matrix. A GPU is faster on the whole."""
    width = block.shape[1]
    size = _PANEL if block.is_cpu else width
    return [slice(start, start + size) for start in range(0, width, size)]


def _add_upper_product(scatter: Tensor, block: Tensor) -> None:
    """Add the upper triangle of `blockᵀ block`. PyTorch has no syrk; panels save nearly as much."""
    for panel in panels(block):
        scatter[panel, panel.start :].addmm_(block[:, panel].T, block[:, panel.start :])
