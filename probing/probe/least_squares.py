"""Forward selection by orthogonal least squares, for several targets at once. A step is one pass over the matrix."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.devices import chunks
from probing.probe.folds import FOLDS, RARE, FoldedMatrix, Subset
from probing.stats.intervals import Floats


@dataclass(frozen=True)
class Terms:
    """The regressors: one function of each column. They are not centred, so that sparse ones stay sparse."""

    matrix: Any  # (examples, terms) float32
    sums: Floats  # (folds + 1, terms)
    squares: Floats  # (folds + 1, terms)
    rarity: Floats  # (terms,) the share that is added to each one's variance

    @classmethod
    def of(cls, matrix: Any, folds: NDArray[np.int64]) -> Self:
        sums, squares, fourth_powers = powers = np.zeros((3, FOLDS + 1, matrix.shape[1]))
        in_fold = (folds == np.arange(FOLDS + 1)[:, None]).astype(np.float32)
        for chunk in chunks(len(folds), matrix.size / len(folds), 2**20):
            block = matrix[chunk]
            squared = block * block
            powers += [in_fold[:, chunk] @ each for each in (block, squared, squared * squared)]
        kurtosis = len(folds) * fourth_powers.sum(0) / np.maximum(squares.sum(0) ** 2, 1e-300)
        return cls(matrix, sums, squares, RARE * (kurtosis - 3).clip(min=0) / len(folds))

    def take(self, columns: list[int]) -> "Terms":
        return Terms(
            self.matrix[:, columns], self.sums[:, columns], self.squares[:, columns], self.rarity[columns]
        )

    def scatter(self, seen: Subset) -> Floats:
        """Each term's sum of squares about its mean, or 0 where that is only rounding."""
        sums, squares = seen.folds @ self.sums, seen.folds @ self.squares
        scatter = squares - sums**2 / seen.count
        return np.where(scatter > 1e-5 * squares, scatter, 0)

    def products(self, vectors: Floats) -> Floats:
        """From (examples, vectors) to (vectors, terms)."""
        return (vectors.T.astype(np.float32) @ self.matrix).astype(np.float64)


class _Candidates:
    """Candidate regressors, with the columns chosen so far regressed out."""

    def __init__(self, terms: Terms, seen: Subset, targets: Floats, damped: bool) -> None:
        self.terms, self.scatter = terms, terms.scatter(seen)
        self.unexplained, self.products = self.scatter.copy(), terms.products(targets)
        self._damping = (terms.rarity + 1e-3) * self.scatter if damped else 1e-12

    def gains(self, weights: Floats) -> Floats:
        variances = self.unexplained.clip(min=0) + self._damping
        return weights @ self.products**2 / np.where(self.scatter > 0, variances, np.inf)

    def remove(self, directions: Floats, loadings: Floats) -> None:
        overlaps = self.terms.products(directions)
        self.unexplained -= (overlaps**2).sum(0)
        self.products -= loadings.T @ overlaps


class ForwardSelection:
    """Adds columns one at a time, each for the squared error of `targets`, (examples, targets), that it removes.

    A column is skipped as a copy once the chosen ones leave less than `copy_share` of its variance. `damped` lowers
    the gain of a column that seldom fires.
    """

    def __init__(
        self,
        data: FoldedMatrix,
        terms: Terms,
        seen: Subset,
        targets: Floats,
        *,
        copy_share: float,
        damped: bool,
    ) -> None:
        self._data, self._seen, self._copy_share, self._damped = data, seen, copy_share, damped
        self.residuals = seen.centred(targets)
        self._straight = _Candidates(terms, seen, self.residuals, damped)
        self._further: list[tuple[Any, _Candidates]] = []
        self._basis = np.zeros((0, len(targets)))
        self.chosen: list[int] = []

    def also_score(self, columns: list[int] | slice, terms: Terms) -> None:
        """Credit these columns with the gain of a second term each."""
        self._further.append((columns, _Candidates(terms, self._seen, self.residuals, self._damped)))

    def best(self, weights: Floats) -> tuple[int, float]:
        """The column that removes most weighted squared error, and how much: −∞ if none is left."""
        gains = self._straight.gains(weights)
        for columns, candidates in self._further:
            gains[columns] += candidates.gains(weights)
        is_copy = self._straight.unexplained <= self._copy_share * self._straight.scatter
        gains[is_copy | ~self._seen.candidates] = -np.inf
        gains[self.chosen] = -np.inf
        return int(gains.argmax()), float(gains.max())

    def select(self, k: int, weights: Floats) -> list[int]:
        while len(self.chosen) < k and (best := self.best(weights))[1] > -np.inf:
            self.add(best[0])
        return self.chosen

    def add(self, column: int) -> None:
        terms = self._seen.centred(self._terms_of(column))
        size = np.linalg.norm(terms)
        directions, lengths, _ = np.linalg.svd(
            terms - self._basis.T @ (self._basis @ terms), full_matrices=False
        )
        directions = directions[:, lengths > 1e-5 * size]
        loadings = directions.T @ self.residuals
        self.residuals -= directions @ loadings
        for candidates in (self._straight, *(each for _, each in self._further)):
            candidates.remove(directions, loadings)
        self._basis = np.vstack([self._basis, directions.T])
        self.chosen.append(column)

    def _terms_of(self, column: int) -> Floats:
        """What a chosen column brings into the regression: (examples, terms)."""
        return self._data.points([column]).astype(np.float64)
