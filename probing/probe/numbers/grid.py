"""A numeric label as a row of narrow cells, and as the few functions of it that are regressed."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from probing.stats.bootstrap import Floats
from probing.stats.quantiles import quantile_edges

_CELLS, _MOST_BINS, _WAVES = 128, 32, 4
# The middle of a label is all but this share at each end.
_TAIL = 0.02
# The fences lie this many times the middle's width beyond it.
_FENCE = 0.5
# A tail ends where the next number is this many times as far out, as a slip or a code such as 9999 is.
_JUMP = 4.0
# A wave is dropped if the label itself leaves less than this of its variance.
_DISTINCT = 0.1


@dataclass(frozen=True)
class Grid:
    means: Floats  # (cells,) of the label
    counts: NDArray[np.int64]  # (cells,)
    responses: Floats  # (cells, responses) their means
    bin_edges: Floats  # (bins - 1,) the coarser division on which information is measured
    bin_starts: NDArray[np.int64]  # (bins,) each one's first cell

    @classmethod
    def fit(cls, numbers: Floats) -> tuple[Self, Floats]:
        """With each example's responses, which are orthonormal: (examples, responses).

        The first is the label, without its far tails. The others are waves over its ranks, by which a dimension
        that responds only to a band of the label is seen.
        """
        bin_edges = quantile_edges(numbers, int(np.clip(np.sqrt(len(numbers)) / 3, 2, _MOST_BINS)))
        # Cells are finer in the tails, where numbers lie far apart.
        ordered = np.sort(numbers)
        edges = ordered[(ndtr(np.linspace(-3.2, 3.2, _CELLS)) * len(numbers)).astype(np.int64)]
        edges = np.union1d(edges[edges > ordered[0]], bin_edges)
        cells = np.searchsorted(edges, numbers, side="right")
        counts = np.bincount(cells)
        fenced = without_far_tails(numbers)
        label = _standardised(fenced / abs(fenced).max())
        ranks = (counts.cumsum() - counts / 2)[cells] / len(cells)
        waves = np.sqrt(2) * np.cos(np.pi * np.outer(ranks, np.arange(1, _WAVES + 1)))
        waves[:, 0] = ndtri(ranks)
        waves -= waves.mean(0) + np.outer(label, label @ waves / len(label))
        variances, turns = np.linalg.eigh(waves.T @ waves / len(label))
        kept = variances > _DISTINCT
        responses = np.column_stack([label, waves @ turns[:, kept] / np.sqrt(variances[kept])])

        means, *in_cells = (
            np.bincount(cells, each) / counts for each in (_without_wild(numbers, fenced), *responses.T)
        )
        starts = np.concatenate([[0], np.searchsorted(edges, bin_edges) + 1])
        return cls(means, counts, np.column_stack(in_cells), bin_edges, starts), responses

    def bins_of(self, numbers: Floats) -> NDArray[np.int64]:
        return np.searchsorted(self.bin_edges, numbers, side="right")

    def expected(self, chances: Floats) -> Floats:
        """Not by BLAS, whose rounding depends on a row's place, and would rank equal predictions apart."""
        return np.einsum("...c,c->...", chances, self.means)

    def log_probabilities(self, chances: Floats, bins: NDArray[np.int64]) -> Floats:
        """Of each example's own bin, from (prefixes, examples, cells).

        One example's worth of probability stays with the label's own distribution, so that no mistake is ruinous.
        """
        own = np.add.reduceat(chances, self.bin_starts, axis=-1)[:, np.arange(len(bins)), bins]
        total, usual = self.counts.sum(), np.add.reduceat(self.counts, self.bin_starts)[bins]
        return np.log((total * own + usual / total) / (total + 1))


def without_far_tails(numbers: Floats) -> Floats:
    """Held within the fences."""

    def middle(ordered: Floats) -> Floats:
        beyond = min(math.ceil(_TAIL * len(ordered)), (len(ordered) - 1) // 4)
        return ordered[[beyond, -1 - beyond]]

    low, high = middle(np.sort(numbers))
    if low == high:  # Nearly all are one number, such as 0.
        others = middle(np.unique(numbers))
        low, high = min(low, others[0]), max(high, others[1])
    return numbers.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))


def _without_wild(numbers: Floats, fenced: Floats) -> Floats:
    """A tail counts in predictions for as far as it goes on unbroken."""
    centre = np.median(fenced)

    def reach(side: int) -> float:
        fence, distances = (side * (fenced - centre)).max(), np.sort(side * (numbers - centre))
        tail = np.concatenate([[fence], distances[distances > fence]])
        return tail[np.append(tail[1:] > _JUMP * tail[:-1], True).argmax()]

    return numbers.clip(centre - reach(-1), centre + reach(1))


def _standardised(values: Floats) -> Floats:
    return (values - values.mean()) / values.std()
