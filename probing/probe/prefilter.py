"""Ranking dimensions by their class means alone.

The prefilter cuts a very wide search down to a shortlist, by the share of each dimension's variance that lies between
the classes (ANOVA's η²). The other two rankings here are rivals from the literature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.probe.examples import Examples, sums_by_value
from probing.probe.folds import FOLDS, fold_numbers

SHORTLIST = 3072
"""How many dimensions the prefilter keeps."""
# The prefilter samples about _EXAMPLES examples, and at least _PER_STRATUM of a rare class.
_EXAMPLES, _PER_STRATUM = 4000, 100


class RunningSums:
    """Weighted sums of one site's vectors and of their squares, in arrays or in tensors on any device."""

    def __init__(self) -> None:
        self.counts: Any = 0  # (cells,)
        self.sums: Any = 0  # (cells, width)
        self.squares: Any = 0  # (cells, width)
        self.origin: Any = None  # (width,)
        """The first vector, which is subtracted from all so that a large mean costs float32 no precision."""

    def add(self, weights: Any, rows: Any) -> None:
        """`weights` is (cells, rows)."""
        if self.origin is None:
            self.origin = rows[0] + 0
        rows = rows - self.origin
        self.counts += weights.sum(1)
        self.sums += weights @ rows
        rows *= rows
        self.squares += weights @ rows

    @property
    def means(self) -> Any:
        return self.origin + self.sums / self.counts[:, None]


@dataclass(frozen=True)
class Prefilter:
    """One task's train and dev examples, sorted into cells by fold and stratum."""

    spans: NDArray[np.int64]
    folds: NDArray[np.int64]
    strata: NDArray[np.int64]
    sampled: NDArray[np.bool_]

    @classmethod
    def of(cls, examples: Examples, priorities: NDArray[np.float64]) -> Self:
        """The examples' rows must be span numbers. In each stratum, those with the lowest priorities are sampled."""
        strata, sizes = examples.labels, np.bincount(examples.labels)
        places = np.lexsort((priorities, strata)).argsort() - (sizes.cumsum() - sizes)[strata]
        quotas = np.maximum(_EXAMPLES * sizes / len(strata), _PER_STRATUM)
        return cls(examples.rows, fold_numbers([examples], FOLDS), strata, places < quotas[strata])

    @property
    def cells(self) -> int:
        return (FOLDS + 1) * (int(self.strata.max()) + 1)

    def weights(self, spans: int) -> sparse.csr_array:
        """(spans, cells)"""
        cells = self.strata * (FOLDS + 1) + self.folds
        return membership(self.spans[self.sampled], cells[self.sampled], (spans, self.cells))

    def shares(self, running: RunningSums, first_cell: int) -> NDArray[np.float32]:
        """The share of each dimension's variance that lies between the strata, or −1 where it has none.

        There is a row without each fold, and then one with all: (folds + 1, width).
        """
        own = slice(first_cell, first_cell + self.cells)
        counts, sums, squares = (
            each[own].reshape(self.cells // (FOLDS + 1), FOLDS + 1, -1).astype(np.float64)
            for each in (running.counts, running.sums, running.squares)
        )
        # Examples with the fold number FOLDS are never held out.
        seen = 1 - np.diag(np.arange(FOLDS + 1) < FOLDS)
        counts, sums, squares = seen @ counts, seen @ sums, seen @ squares.sum(0)
        offset = sums.sum(0) ** 2 / counts.sum(0).clip(min=1e-9)
        between, total = (sums**2 / counts.clip(min=1e-9)).sum(0) - offset, squares - offset
        return np.divide(between, total, out=np.full(total.shape, -1.0), where=total > 1e-6 * squares).astype(
            np.float32
        )


def membership(
    spans: NDArray[np.int64], cells: NDArray[np.int64], shape: tuple[int, int]
) -> sparse.csr_array:
    """The weights that put each of these spans into its cell."""
    return sparse.csr_array((np.ones(len(spans), np.float32), (spans, cells)), shape)


def passing(shares: NDArray[np.float32]) -> list[list[int]]:
    """For each row of shares, the dimensions with the largest."""
    return np.sort(np.argpartition(-shares, SHORTLIST)[:, :SHORTLIST]).tolist()


def by_mean_difference(parts: Sequence[Examples]) -> list[int]:
    """Antverg and Belinkov's "Probeless": the gaps between the values' means, summed over pairs."""
    counts, sums, _ = sums_by_value(parts)
    means = sums / counts
    order = np.argsort(-sum(abs(means - mean).sum(0) for mean in means), kind="stable")
    return parts[0].dimensions[order].tolist()


def one_against_the_rest(parts: Sequence[Examples]) -> list[int]:
    """Each value ranks the dimensions by its standardised mean's gap from the rest's, and they pick in turn."""
    counts, sums, squares = sums_by_value(parts)
    variances = squares / counts.sum() - (sums.sum(0) / counts.sum()) ** 2
    gaps = abs(sums / counts - (sums.sum(0) - sums) / (counts.sum() - counts))
    orders = np.argsort(-gaps / np.sqrt(np.where(variances > 0, variances, np.inf)), kind="stable")
    picks = orders.T.ravel()
    return parts[0].dimensions[picks[np.sort(np.unique(picks, return_index=True)[1])]].tolist()
