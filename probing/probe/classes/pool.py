"""Train and dev as one mapped matrix in folds, and its moments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.probe.classes.products import products_of
from probing.probe.classes.squash import Squash
from probing.probe.examples import Examples, joined
from probing.probe.folds import FOLDS, fold_numbers
from probing.probe.threads import chunks, in_threads
from probing.stats.metrics import Floats

MAX_EXAMPLES = 30_000
# Dense vectors too wide for that many examples still get the least number.
_MAX_CELLS, _LEAST_EXAMPLES = 2**28, 4000
# A feature that fires in this many examples has its variance doubled, so that chance counts for less.
_RARE = 10.0
_LEAST_VARIANCE = 1e-4


@dataclass(frozen=True)
class SeenMoments:
    """The moments of the examples that one fit may see."""

    folds: list[int]
    seen: NDArray[np.bool_]  # (examples,)
    counts: Floats  # (values,)
    means: Floats  # (values, width)
    variances: Floats  # (values, width)

    @property
    def shares(self) -> Floats:
        return self.counts / self.counts.sum()

    def covariance_row(self, dimension: int, fold_products: NDArray[np.float32]) -> Floats:
        """Of the covariance within values, from the dimension's `Products.by_fold`."""
        between = (self.means[:, dimension] * self.shares) @ self.means
        return fold_products[self.folds].sum(0) / self.counts.sum() - between


class Pool:
    """`device` is where PyTorch multiplies by the dense matrix, or None for NumPy."""

    def __init__(self, parts: Sequence[Examples], values: int, device: str | None) -> None:
        labels, self.width = np.concatenate([part.labels for part in parts]), parts[0].width
        room = MAX_EXAMPLES if parts[0].is_sparse else max(_MAX_CELLS // self.width, _LEAST_EXAMPLES)
        examples = joined(parts, _sample(labels, min(room, MAX_EXAMPLES)))
        cells = fold_numbers([examples], FOLDS) * values + examples.labels
        order = np.argsort(cells, kind="stable")
        examples, self.folds = examples.take(order), cells[order] // values
        self.labels, self.counts = examples.labels, np.bincount(labels)
        self.weights = (self.counts / np.bincount(self.labels))[self.labels]  # undo the thinning
        self.squash = Squash.fit(parts, examples)
        self._matrix, self._cells_per_row = self.squash.matrix(examples), examples.cells_per_row
        self.is_sparse = parts[0].is_sparse
        self._by_column = self._matrix.tocsc() if self.is_sparse else self._matrix
        self.products = products_of(self._matrix, self._by_column, self.folds, device)
        self._measure(np.searchsorted(cells[order], np.arange((FOLDS + 1) * values + 1)), values)

    def _measure(self, starts: NDArray[np.int64], values: int) -> None:
        """Sums of powers, for each fold and value."""
        self._powers = np.zeros((2, FOLDS + 1, values, self.width), np.float32)

        def add_fold(fold: int) -> Floats:
            fourth_powers = np.zeros(self.width)
            for value in range(values):
                cell = self._matrix[starts[fold * values + value] : starts[fold * values + value + 1]]
                for chunk in chunks(cell.shape[0], self._cells_per_row):
                    block = cell[chunk]
                    squares = block * block
                    self._powers[0, fold, value] += block.sum(0)
                    self._powers[1, fold, value] += squares.sum(0)
                    fourth_powers += (squares * squares).sum(0)
            return fourth_powers

        total = len(self.labels)
        fourth = sum(in_threads(add_fold, range(FOLDS + 1))) / total
        mean, second = self._powers.sum((1, 2), np.float64) / total
        # About the median, where the map has put zero.
        self.kurtosis = (fourth / np.maximum(second**2, 1e-300)).clip(min=3)
        variance = np.maximum(second - mean**2, 0)
        self.varies = variance > 1e-6 * second
        added_share = _LEAST_VARIANCE + _RARE * (self.kurtosis - 3) / total
        self.ridge = np.where(self.varies, variance, 1) * added_share

    def moments(self, without: int | None = None) -> SeenMoments:
        """Of all folds but one, or of all."""
        seen = self.folds != without
        counts = np.bincount(self.labels[seen]).astype(np.float64)
        folds = [fold for fold in range(FOLDS + 1) if fold != without]
        means, squares = sum(self._powers[:, fold] for fold in folds) / counts[:, None]
        return SeenMoments(folds, seen, counts, means, np.maximum(squares - means**2, 0))

    def points(self, dimensions: list[int]) -> NDArray[np.floating]:
        """Mapped: (examples, dimensions)."""
        if self.is_sparse:
            origin = self.squash.take(dimensions)(np.zeros(len(dimensions))).astype(np.float32)
            return self._by_column[:, dimensions].toarray() + origin
        return self._matrix.take(dimensions, axis=1)

    def standardised(self) -> tuple[Any, Floats]:
        """A copy of the mapped matrix in float32, with each column divided by its scale; and the scales."""
        mean, second = self._powers.sum((1, 2), np.float64) / len(self.labels)
        scales = np.sqrt(np.maximum(second - mean**2, 0) + self.ridge)
        scaled = self._matrix * (1 / scales).astype(np.float32)
        return scaled.tocsr() if self.is_sparse else scaled, scales

    def covariance_times(self, directions: Floats, moments: SeenMoments) -> Floats:
        """Each row times the covariance within values, over the whole pool."""
        between = (directions @ moments.means.T * moments.shares) @ moments.means
        return (
            self.products.times(np.ascontiguousarray(directions.T, np.float32)) / len(self.labels) - between
        )


def _sample(labels: NDArray[np.int64], room: int) -> NDArray[np.int64]:
    """Thin the commonest values evenly until the rest fit. A rare value keeps all its examples."""
    counts = np.bincount(labels)
    ascending = np.sort(counts)
    most = ((room - ascending.cumsum() + ascending) // np.arange(len(counts), 0, -1)).max()
    own = np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1])
    kept = [
        rows[np.linspace(0, len(rows) - 1, min(len(rows), max(most, 4 * FOLDS))).astype(int)] for rows in own
    ]
    return np.sort(np.concatenate(kept))
