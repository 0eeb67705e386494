"""The probe for a number, which gives a distribution over it.

`Grid` cuts the label's range into narrow cells, and defines a few functions of the label, its responses. `Additive`
estimates the responses from the selected dimensions. `Calibration` turns the estimates into a probability for each
cell, by Bayes' rule with Gaussian errors. The distribution's mean can follow a skewed or bimodal label, as a straight
line cannot.
"""

import math
from dataclasses import dataclass, fields
from operator import itemgetter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from probing.devices import blas, chunks, in_threads
from probing.probe.examples import Examples
from probing.probe.squash import Squash
from probing.stats.intervals import Floats
from probing.stats.quantiles import quantile_edges

_CELLS, _MOST_BINS, _WAVES = 128, 32, 4
# The bulk of a label leaves out this share at each end.
_TAIL = 0.02
# Labels are clipped to fences that lie this many times the bulk's width beyond it.
_FENCE = 0.5
# A jump of this factor in a tail marks the start of typing errors, or of codes such as 9999.
_JUMP = 4.0
# A cosine response is dropped if under this much of its variance is independent of the label itself.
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
        """The grid, and each example's orthonormal responses: (examples, responses).

        The first response is the clipped label. The others are cosines of its rank, which reveal a dimension that
        responds only to one band of the label.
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
        """The mean of each distribution. BLAS would round equal rows differently, and so break ties between them."""
        return np.einsum("...c,c->...", chances, self.means)

    def log_probabilities(self, chances: Floats, bins: NDArray[np.int64]) -> Floats:
        """The log-probability of each example's own bin, from probabilities of shape (prefixes, examples, cells).

        The prior is mixed in with the weight of one example, which bounds the loss of a confident mistake.
        """
        own = np.add.reduceat(chances, self.bin_starts, axis=-1)[:, np.arange(len(bins)), bins]
        total, usual = self.counts.sum(), np.add.reduceat(self.counts, self.bin_starts)[bins]
        return np.log((total * own + usual / total) / (total + 1))


def without_far_tails(numbers: Floats) -> Floats:
    """The numbers, clipped to the fences."""

    def middle(ordered: Floats) -> Floats:
        beyond = min(math.ceil(_TAIL * len(ordered)), (len(ordered) - 1) // 4)
        return ordered[[beyond, -1 - beyond]]

    low, high = middle(np.sort(numbers))
    if low == high:  # Nearly all are one number, such as 0.
        others = middle(np.unique(numbers))
        low, high = min(low, others[0]), max(high, others[1])
    return numbers.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))


def _without_wild(numbers: Floats, fenced: Floats) -> Floats:
    """The numbers, with each tail clipped at its first jump."""
    centre = np.median(fenced)

    def reach(side: int) -> float:
        fence, distances = (side * (fenced - centre)).max(), np.sort(side * (numbers - centre))
        tail = np.concatenate([[fence], distances[distances > fence]])
        return tail[np.append(tail[1:] > _JUMP * tail[:-1], True).argmax()]

    return numbers.clip(centre - reach(-1), centre + reach(1))


def _standardised(values: Floats) -> Floats:
    return (values - values.mean()) / values.std()


# An estimate is used only if its held-out z² exceeds this. It is high because the folds are not independent.
_BY_CHANCE = 8.0
# Temperatures below 1 are tried only at this multiple of that z², or they would undo the shrinkage of a fluke.
_STRONG_EVIDENCE = 4.0
_TEMPERATURES, _SHARPER = (1.0, 1.4, 2.0, 3.5), (0.7, 0.45)
_BALANCING_STEPS = 10
_LEAST_ERROR = 1e-4


@dataclass(frozen=True)
class Calibration:
    """For each prefix, a cell's log-odds against its share are `estimate · weights · response − offset`."""

    weights: Floats  # (prefixes, responses, responses)
    offsets: Floats  # (prefixes, cells)
    temperatures: Floats  # (prefixes,) what divides those log-odds

    @classmethod
    def fit(cls, estimates: Floats, responses: Floats, bins: NDArray[np.int64], grid: Grid) -> Self:
        """Fit to held-out `estimates`, (prefixes, examples, responses).

        If they are worthless, the probe gives the prior.
        """
        products = estimates * responses
        fits, sizes = products.sum(1), (estimates**2).sum(1)
        chance = _BY_CHANCE * (products**2).sum(1)
        trusted = (fits > np.sqrt(chance)) & (sizes > 1e-12)
        slopes = np.zeros_like(fits)
        slopes[trusted] = (1 - (chance[trusted] / fits[trusted] ** 2) ** 2) * fits[trusted] / sizes[trusted]

        def precision(errors: Floats) -> Floats:
            # The added diagonal keeps a handful of examples from promising certainty.
            count, width = responses.shape
            return np.linalg.inv(
                errors.mT @ errors / count + np.eye(width) * ((width / count) ** 2 + _LEAST_ERROR)
            )

        given = precision(responses - estimates * slopes[:, None])
        offsets = ((grid.responses @ (given - precision(responses))) * grid.responses).sum(-1) / 2
        weights = slopes[..., None] * given

        def tempered(step: int, temperature: float) -> tuple[float, Floats, float]:
            """The held-out likelihood, and the offsets under which each cell gets its share."""
            rough = cls(weights[step, None], offsets[step, None], np.array([temperature]))
            chances, boosts = _in_proportion(rough(estimates[step, None], grid)[0], grid.counts)
            likelihood = grid.log_probabilities(chances[None], bins).sum()
            return likelihood, offsets[step] - temperature * np.log(boosts), temperature

        significant = (trusted & (fits**2 > _STRONG_EVIDENCE * chance)).any(1).tolist()
        tried = (
            [tempered(step, each) for each in (_TEMPERATURES + _SHARPER if may_sharpen else _TEMPERATURES)]
            for step, may_sharpen in enumerate(significant)
        )
        _, balanced, temperatures = zip(*(max(each, key=itemgetter(0)) for each in tried), strict=True)
        return cls(weights, np.array(balanced), np.array(temperatures))

    def __call__(self, estimates: Floats, grid: Grid, prefixes: Any = slice(None)) -> Floats:
        """From these prefixes' estimates to probabilities: (prefixes, examples, cells)."""
        temperatures = self.temperatures[prefixes, None, None]
        logits = estimates @ (self.weights[prefixes] @ grid.responses.T / temperatures)
        logits += np.log(grid.counts) - self.offsets[prefixes, None] / temperatures
        logits -= logits.max(-1, keepdims=True)
        # Clipped, because `exp` is slow where it returns denormal numbers.
        odds = np.exp(np.maximum(logits, -200, out=logits), out=logits)
        return np.divide(odds, odds.sum(-1, keepdims=True), out=odds)


def _in_proportion(chances: Floats, counts: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Sinkhorn scaling of probabilities, (examples, cells), so that each cell's total follows its count.

    Also returns the factors. A skewed label's responses are far from Gaussian, so without this its tail is misjudged.
    """
    totals, boosts = counts / counts.sum() * len(chances), np.ones(len(counts))
    for _ in range(_BALANCING_STEPS):
        boosts = totals / ((1 / (chances @ boosts)) @ chances + 1e-9)
    return chances * boosts / (chances @ boosts)[:, None], boosts


Integers = NDArray[np.int64]
STRAIGHT = -1.0
"""A knot below every squashed value, whose term is therefore the dimension itself."""
_LEAST_RIDGE = 1e-4


@dataclass(frozen=True)
class Additive:
    """Least squares on the terms `max(dimension, knot)`. One triangular factor serves every prefix."""

    owners: Integers  # (terms,) ascending places among the dimensions
    knots: Floats  # (terms,)
    centres: Floats  # (terms,)
    whitener: Floats  # (terms, terms) lower triangular
    loadings: Floats  # (terms, responses)

    @classmethod
    def fit(cls, points: Floats, knots: list[Floats], targets: Floats, ridge: Floats) -> Self:
        """`knots` and `ridge` have an entry for each dimension. The ridge is a share of that dimension's variance."""
        owners, flat = np.repeat(np.arange(len(knots)), list(map(len, knots))), np.concatenate(knots)
        terms = np.maximum(points[:, owners], flat)
        centres = terms.mean(0)
        terms -= centres
        gram = terms.T @ terms
        penalties = np.where(gram.diagonal() > 1e-20, gram.diagonal() * (ridge[owners] + _LEAST_RIDGE), 1)
        whitener = np.tril(np.linalg.inv(np.linalg.cholesky(gram + np.diag(penalties))))
        return cls(owners, flat, centres, whitener, whitener @ (terms.T @ targets))

    def __call__(self, points: NDArray[np.floating]) -> Floats:
        """(prefixes, examples, responses)"""
        whitened = self.whitener @ (np.maximum(points[:, self.owners], self.knots) - self.centres).T
        last_terms = np.flatnonzero(np.diff(self.owners, append=-1))
        return np.cumsum(whitened[..., None] * self.loadings[:, None], axis=0)[last_terms]


@dataclass(frozen=True)
class Regression:
    format_version: ClassVar[int] = 3

    dimensions: list[int]
    squash: Squash
    additive: Additive
    calibration: Calibration
    grid: Grid

    @property
    def temperature(self) -> float:
        """The softmax temperature on all the dimensions."""
        return float(self.calibration.temperatures[-1])

    def predict(self, points: Floats) -> Floats:
        """The expected label, on all the dimensions."""
        last = slice(-1, None)
        estimates = (self.additive(self.squash(points[chunk]))[last] for chunk in self._chunks(len(points)))
        return np.concatenate(
            [self.grid.expected(self.calibration(each, self.grid, last)[0]) for each in estimates]
        )

    def score(self, examples: Examples) -> tuple[Floats, Floats]:
        """The log-probability of the true label's bin, and the expected label: (prefixes, examples) each."""
        grid, points = self.grid, examples.columns(self.dimensions)
        bins = grid.bins_of(examples.quantities)

        def scored(chunk: slice) -> tuple[Floats, Floats]:
            chances = self.calibration(self.additive(self.squash(points[chunk])), grid)
            return grid.log_probabilities(chances, bins[chunk]), grid.expected(chances)

        with blas().limit(limits=1):
            true, expected = zip(*in_threads(scored, self._chunks(len(points))), strict=True)
        return np.hstack(true), np.hstack(expected)

    def _chunks(self, examples: int) -> list[slice]:
        return chunks(examples, self.calibration.offsets.size, 2**20)

    def arrays(self) -> dict[str, NDArray[Any]]:
        parts = {name: vars(getattr(self, name)) for name in _PARTS}
        return {f"{name}.{field}": array for name, part in parts.items() for field, array in part.items()}

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, Any]) -> Self:
        parts = {
            name: kind(*(arrays[f"{name}.{field.name}"] for field in fields(kind)))
            for name, kind in _PARTS.items()
        }
        return cls(dimensions, **parts)


_PARTS: dict[str, Any] = {"squash": Squash, "additive": Additive, "calibration": Calibration, "grid": Grid}
