"""Train and dev for a numeric label, with a straight and a bell-shaped term for each column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from probing.probe.examples import Examples, joined
from probing.probe.folds import FOLDS, FoldedMatrix, Subset, capacity, fold_numbers
from probing.probe.least_squares import ForwardSelection, Terms
from probing.probe.numbers.grid import Grid
from probing.probe.numbers.regression import STRAIGHT
from probing.probe.threads import chunks
from probing.stats.bootstrap import Floats

_KNOTS = np.array([0.02, 0.08, 0.2, 0.32, 0.44, 0.56, 0.68, 0.8, 0.92, 0.98])


class NumberMatrix(FoldedMatrix):
    def __init__(self, parts: Sequence[Examples]) -> None:
        total = sum(map(len, parts))
        kept = np.linspace(0, total - 1, min(total, capacity(parts[0], copies=2))).astype(np.int64)
        examples = joined(parts, kept)
        super().__init__(parts, examples, fold_numbers([examples], FOLDS))
        self.grid, self.responses = Grid.fit(examples.quantities)
        self.bins = self.grid.bins_of(examples.quantities)
        self.straight = Terms.of(self.matrix, self.folds)
        self.bent = Terms.of(self._bumps(), self.folds)

    def points(self, columns: list[int]) -> Floats:
        return super().points(columns).astype(np.float64)

    def knots(self, column: int, curved: bool) -> Floats:
        """A curve bends at quantiles of the column's distinct numbers, since a sparse one is mostly 0."""
        inner = np.unique(self.points([column]))[1:-1] if curved else np.zeros(0)
        return np.union1d([STRAIGHT], np.quantile(inner, _KNOTS, method="nearest") if len(inner) else [])

    def _bumps(self) -> Any:
        """A bell over each column's middle, less its straight part: by this a curve with no slope is found."""
        matrix, count = self.straight.matrix, len(self.folds)
        means = self.straight.sums.sum(0) / count
        variances = np.maximum(self.straight.squares.sum(0) / count - means**2, 1e-20)
        centres, rates = means.astype(np.float32), (-1 / variances).astype(np.float32)

        def bell(cells: Any, columns: Any = slice(None)) -> Any:
            return np.exp(np.maximum((cells - centres[columns]) ** 2 * rates[columns], -30))

        blocks = chunks(count, matrix.size / count)
        if sparse.issparse(matrix):
            bumps = matrix.copy()
            bumps.data = bell(matrix.data, matrix.indices) - bell(np.float32(0))[matrix.indices]
        else:
            bumps = np.empty_like(matrix)
            for block in blocks:
                bumps[block] = bell(matrix[block])
        moments = sum((bumps[block] * matrix[block]).sum(0) for block in blocks)
        slopes = ((moments - bumps.sum(0) * means) / (count * variances)).astype(np.float32)
        if sparse.issparse(matrix):
            bumps.data -= matrix.data * slopes[matrix.indices]
        else:
            for block in blocks:
                bumps[block] -= matrix[block] * slopes
        return bumps


class SplineSelection(ForwardSelection):
    """The columns in `curved` enter as linear splines, and the others as straight lines. With None, all are curved."""

    def __init__(self, data: NumberMatrix, seen: Subset, targets: Floats, curved: list[int] | None) -> None:
        super().__init__(data, data.straight, seen, targets, copy_share=1e-4, damped=True)
        self._knots, self._curved = data.knots, curved
        if curved is None:
            self.also_score(slice(None), data.bent)
        else:
            self.also_score(curved, data.bent.take(curved))

    def _terms_of(self, column: int) -> Floats:
        knots = self._knots(column, self._curved is None or column in self._curved)
        return np.maximum(super()._terms_of(column), knots)
