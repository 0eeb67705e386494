"""A monotone map of each dimension that tames outliers, skew and sparsity.

Whatever is computed from the mapped vectors is a function of the vectors, so the bound on MI still holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.devices import chunks, in_threads
from probing.probe.examples import Examples, outlier_size
from probing.stats.intervals import Floats

_SAMPLE = 512
# The map of a symmetric dimension turns from linear to a square root at this many interquartile ranges.
_KNEE = 4.0
_LEAST_KNEE = 1e-12


@dataclass(frozen=True)
class Squash:
    """`u / √(knee + |u|)`, of `u = (x − centre) / radius` held within ±1.

    That is linear in the bulk of a bell curve, and a square root of a feature that is mostly zero.
    """

    centres: Floats
    radii: Floats
    knees: Floats

    @classmethod
    def fit(cls, parts: Sequence[Examples], examples: Examples) -> "Squash":
        sample = examples.take(
            np.linspace(0, len(examples) - 1, min(_SAMPLE, len(examples))).astype(np.int64)
        ).matrix()
        # The quartiles of a column that is over three quarters zeros need no sorting.
        filled = np.flatnonzero(4 * (sample != 0).sum(0) > sample.shape[0])
        quantiles = np.zeros((5, examples.width))
        ranks = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * sample.shape[0]).astype(int)

        def measure(chunk: slice) -> None:
            columns = sample[:, filled[chunk]].T
            ordered = np.sort(
                columns.toarray() if sparse.issparse(columns) else np.ascontiguousarray(columns)
            )
            quantiles[:, filled[chunk]] = ordered[:, ranks].T

        list(in_threads(measure, chunks(len(filled), sample.shape[0])))
        lowest, lower, centres, upper, highest = quantiles

        def farthest(parts: Sequence[Examples]) -> Floats:
            extents = [part.extent for part in parts if len(part)]
            return np.max([np.maximum(e.highest - centres, centres - e.lowest) for e in extents], axis=0)

        limit = outlier_size(parts[0])
        ordinary = [p if (usual := p.extent.sizes <= limit).all() else p.take(usual) for p in parts]
        radii = 2 * farthest(ordinary)
        radii = np.where(radii > 0, radii, farthest(parts))
        radii[radii == 0] = 1
        short, long = np.sort([centres - lowest, highest - centres], axis=0)
        symmetry = short / np.where(long > 0, long, 1)
        return cls(centres, radii, _KNEE * symmetry**2 * (upper - lower) / radii + _LEAST_KNEE)

    def take(self, dimensions: Any) -> "Squash":
        return Squash(self.centres[dimensions], self.radii[dimensions], self.knees[dimensions])

    def __call__(self, points: NDArray[np.floating]) -> NDArray[np.floating]:
        """In float32, unless the points are float64."""
        kind = np.result_type(points, np.float32)
        with np.errstate(over="ignore"):
            u = points - self.centres.astype(kind)
            u /= self.radii.astype(kind)
        np.clip(u, -1, 1, out=u)
        root = np.abs(u)
        root += self.knees.astype(kind)
        return np.divide(u, np.sqrt(root, out=root), out=u)

    def inverse(self, mapped: Floats) -> Floats:
        u = mapped * (abs(mapped) + np.sqrt(mapped**2 + 4 * self.knees)) / 2
        return self.centres + self.radii * u

    def matrix(self, examples: Examples) -> Any:
        """All the examples, mapped, in float32.

        Sparse ones stay sparse: each dimension is shifted so that 0 maps to 0.
        """
        if examples.is_sparse:
            matrix, origin = examples.matrix(), self(np.zeros(examples.width))
            cells = np.empty(matrix.nnz, np.float32)
            for chunk in chunks(matrix.nnz, 1):
                columns = matrix.indices[chunk]
                cells[chunk] = self.take(columns)(matrix.data[chunk]) - origin[columns]
            return sparse.csr_array((cells, matrix.indices, matrix.indptr), matrix.shape)
        mapped = np.empty((len(examples), examples.width), np.float32)

        def fill(chunk: slice) -> None:
            mapped[chunk] = self(examples.block(chunk))

        list(in_threads(fill, chunks(*mapped.shape)))
        return mapped
