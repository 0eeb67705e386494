"""One Gaussian per value, by maximum likelihood or as the paper's MAP estimate.

With `S` the scatter matrix of a value's vectors, both covariances have the form `scale × S + diag(ridge)`. Rows
are computed on demand, since selection reads few of them.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from probing.probe.examples import Examples

# On a CPU a block should stay in cache; on a GPU it should fill the chip.
_BLOCK_CELLS = {"cpu": 2**20, "cuda": 2**25}


def block_length(cells_per_example: int, device: torch.device) -> int:
    return max(16, _BLOCK_CELLS[device.type] // max(cells_per_example, 1))


class WeightedExamples:
    """The distinct (vector, value) pairs among some examples, each weighted by how often it occurs."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        values = int(examples.labels.max(initial=0)) + 1
        pairs, counts = np.unique(examples.rows * values + examples.labels, return_counts=True)
        # The CPU kernel takes one logarithm for each run of equal weights.
        order = np.argsort(counts, kind="stable")
        rows, labels = np.divmod(pairs[order], values)
        self.device = device
        self.labels = torch.from_numpy(labels).to(device)  # (examples,)
        self.weights = torch.from_numpy(counts[order]).to(device, torch.float64)  # (examples,)
        self._rows = torch.from_numpy(rows)
        vectors = examples.vectors
        if examples.is_sparse:
            vectors, self._rows = vectors[rows].toarray(), torch.arange(len(rows))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self._vectors = torch.from_numpy(vectors)

    def __len__(self) -> int:
        return len(self._rows)

    def chunks(self, cells_per_example: int) -> Iterator[slice]:
        length = block_length(cells_per_example, self.device)
        return (slice(start, start + length) for start in range(0, len(self), length))

    def block(self, which: slice | Tensor) -> Tensor:
        """A float64 copy of these examples' vectors, on the device."""
        return self._gather(self._rows[which]).double()

    def column(self, dimension: int) -> Tensor:
        """(examples,) in float64, on the device."""
        return self._vectors[:, dimension].index_select(0, self._rows).to(self.device).double()

    def columns(self, dimensions: Tensor, which: slice = slice(None)) -> Tensor:
        """(examples, dimensions) in float64, on the device."""
        rows, dimensions = self._rows[which], dimensions.to(self._vectors.device)
        # Cell by cell is slow, so past a few columns it pays to take whole rows first.
        if len(dimensions) > self._vectors.shape[1] // 8:
            cells = self._vectors[rows].index_select(1, dimensions)
        else:
            cells = self._vectors[rows[:, None], dimensions]
        return cells.to(self.device).double()

    def pin(self) -> None:
        """On a GPU, keep the vectors there: selection reads them at every step."""
        if self.device.type != "cpu":
            blocks = [self._gather(self._rows[chunk]) for chunk in self.chunks(self._vectors.shape[1])]
            self._vectors, self._rows = torch.cat(blocks), torch.arange(len(self), device=self.device)

    def _gather(self, rows: Tensor) -> Tensor:
        if self._vectors.device.type == self.device.type:
            return self._vectors.index_select(0, rows)
        staged = torch.empty((len(rows), self._vectors.shape[1]), dtype=self._vectors.dtype, pin_memory=True)
        return torch.index_select(self._vectors, 0, rows, out=staged).to(self.device, non_blocking=True)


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
        # Shifting by the first vector avoids cancellation, and gives a constant dimension a scatter of exactly 0.
        origin = None
        total = counts.new_zeros(width)
        for part in parts:
            own = WeightedExamples(part.take(part.labels == value), device)
            # Each block costs a pass over the scatter matrix, so blocks keep many rows even if the vectors are wide.
            for chunk in own.chunks(cells_per_example=min(width, 768)):
                block, weights = own.block(chunk), own.weights[chunk]
                origin = block[0].clone() if origin is None else origin
                total += weights @ block.sub_(origin)
                _add_upper_product(scatter, block.mul_(weights.sqrt()[:, None]))
            counts[value] += own.weights.sum()
        assert origin is not None
        scatter.triu_()
        scatter += scatter.triu(1).T
        scatter.addr_(total, total, alpha=-1 / counts[value].item())
        means[value] = origin + total / counts[value]
    return Moments(counts, means, scatters)


def panels(block: Tensor) -> list[slice]:
    """Blocks of columns, by which a CPU skips the zero half of a triangular matrix. A GPU is faster on the whole."""
    width = block.shape[1]
    size = _PANEL if block.is_cpu else width
    return [slice(start, start + size) for start in range(0, width, size)]


def _add_upper_product(scatter: Tensor, block: Tensor) -> None:
    """Add the upper triangle of `blockᵀ block`. PyTorch has no syrk; panels save nearly as much."""
    for panel in panels(block):
        scatter[panel, panel.start :].addmm_(block[:, panel].T, block[:, panel.start :])


_RELATIVE_FLOOR = 1e-10


@dataclass(frozen=True)
class Gaussians:
    moments: Moments
    scale: Tensor  # (values,)
    ridge: Tensor  # (values, width)

    @property
    def means(self) -> Tensor:
        return self.moments.means

    @cached_property
    def log_priors(self) -> Tensor:
        return (self.moments.counts / self.moments.counts.sum()).log()

    @cached_property
    def total_variance(self) -> Tensor:
        """Each dimension's variance over all training examples: exactly 0 where it is constant."""
        counts = self.moments.counts
        shares = counts / counts.sum()
        offsets = self.means - self.means[0]
        return self.moments.diagonals.sum(0) / counts.sum() + shares @ (offsets - shares @ offsets) ** 2

    @cached_property
    def spread(self) -> Tensor:
        """Standard deviations over all training examples, or 1 for a constant dimension."""
        return torch.where(self.total_variance > 0, self.total_variance.sqrt(), 1)

    @cached_property
    def floor(self) -> Tensor:
        """The least that a conditional variance may be."""
        return _RELATIVE_FLOOR * self.spread**2

    def variances(self) -> Tensor:
        """(values, width)"""
        return self.scale[:, None] * self.moments.diagonals + self.ridge

    def covariance_rows(self, dimensions: Tensor) -> Tensor:
        """(values, dimensions, width)"""
        rows = self.moments.rows(dimensions).mul_(self.scale[:, None, None])
        rows[:, torch.arange(len(dimensions), device=rows.device), dimensions] += self.ridge[:, dimensions]
        return rows

    def diagonal(self) -> "Gaussians":
        """The same Gaussians without the covariances between dimensions."""
        return replace(self, scale=torch.zeros_like(self.scale), ridge=self.variances())


def maximum_likelihood(moments: Moments) -> Gaussians:
    """`S / n`."""
    n = moments.counts
    return Gaussians(moments, scale=1 / n, ridge=torch.zeros_like(moments.means))


def posterior_mode(moments: Moments, prior_dof: float) -> Gaussians:
    """The paper's `(diag(S / n) + S) / (ν₀ + n + d + 2)`, with `d` the full width whatever the subset."""
    n, width = moments.counts, moments.means.shape[1]
    scale = 1 / (prior_dof + n + width + 2)
    return Gaussians(moments, scale, ridge=(scale / n)[:, None] * moments.diagonals)
