"""Train and dev for a label of classes, with each value's moments in each fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.probe.classes.products import products_of
from probing.probe.examples import Examples, joined
from probing.probe.folds import FOLDS, RARE, FoldedMatrix, capacity, fold_numbers
from probing.probe.threads import chunks, in_threads
from probing.stats.bootstrap import Floats

_LEAST_VARIANCE = 1e-4


@dataclass(frozen=True)
class ClassMoments:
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


class ClassMatrix(FoldedMatrix):
    """`device` is where PyTorch multiplies by the dense matrix, or None for NumPy."""

    def __init__(self, parts: Sequence[Examples], values: int, device: str | None) -> None:
        labels = np.concatenate([part.labels for part in parts])
        examples = joined(parts, _sample(labels, capacity(parts[0])))
        # Sorted by fold and then by value, so that each such cell is a run of rows.
        cells = fold_numbers([examples], FOLDS) * values + examples.labels
        order = np.argsort(cells, kind="stable")
        super().__init__(parts, examples.take(order), cells[order] // values)
        self.counts = np.bincount(labels)
        self.weights = (self.counts / np.bincount(self.labels))[self.labels]  # These undo the thinning.
        self._cells_per_row = examples.cells_per_row
        self.products = products_of(self.matrix, self.by_column, self.folds, device)
        self._measure(np.searchsorted(cells[order], np.arange((FOLDS + 1) * values + 1)), values)

    def _measure(self, starts: NDArray[np.int64], values: int) -> None:
        """Sums of powers, for each fold and value."""
        self._powers = np.zeros((2, FOLDS + 1, values, self.width), np.float32)

        def add_fold(fold: int) -> Floats:
            fourth_powers = np.zeros(self.width)
            for value in range(values):
                cell = self.matrix[starts[fold * values + value] : starts[fold * values + value + 1]]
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
        added_share = _LEAST_VARIANCE + RARE * (self.kurtosis - 3) / total
        self.ridge = np.where(self.varies, variance, 1) * added_share

    def moments(self, without: int | None = None) -> ClassMoments:
        """Of all folds but one, or of all."""
        seen = self.folds != without
        counts = np.bincount(self.labels[seen]).astype(np.float64)
        folds = [fold for fold in range(FOLDS + 1) if fold != without]
        means, squares = sum(self._powers[:, fold] for fold in folds) / counts[:, None]
        return ClassMoments(folds, seen, counts, means, np.maximum(squares - means**2, 0))

    def standardised(self) -> Any:
        """A copy of the matrix, with each column divided by its standard deviation."""
        mean, second = self._powers.sum((1, 2), np.float64) / len(self.labels)
        scales = np.sqrt(np.maximum(second - mean**2, 0) + self.ridge)
        scaled = self.matrix * (1 / scales).astype(np.float32)
        return scaled.tocsr() if self.is_sparse else scaled

    def covariance_times(self, directions: Floats, moments: ClassMoments) -> Floats:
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
