"""Intervals from resampling test sentences. Words in one sentence are not independent; sentences nearly are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

Floats = NDArray[np.float64]

MIN_SENTENCES = 10
QUANTILES = (0.025, 0.975)
_CELLS_PER_BATCH = 2**22


def sentence_totals(scores: NDArray[np.number] | NDArray[np.bool_], sentences: NDArray[np.int64]) -> Floats:
    """From (columns, tokens) to (sentences, columns), for the sentences that have a token."""
    index = np.unique(sentences, return_inverse=True)[1]
    return csr_array((np.ones(len(index)), (index, np.arange(len(index))))) @ scores.T.astype(np.float64)


def batch_sizes(resamples: int, sentences: int) -> Iterator[int]:
    size = max(_CELLS_PER_BATCH // sentences, 1)
    return (min(size, resamples - start) for start in range(0, resamples, size))


def resampled_totals(totals: Floats, resamples: int, generator: np.random.Generator) -> Floats:
    """Column sums over sentences drawn with replacement: (resamples, columns)."""
    count = len(totals)
    batches = []
    for size in batch_sizes(resamples, count):
        draws = generator.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        batches.append(np.bincount(draws.ravel(), minlength=size * count).reshape(size, count) @ totals)
    return np.concatenate(batches)


@dataclass(frozen=True)
class ScoreTerms:
    """A score at each step, as the sum of the numerators over the sum of the denominators."""

    numerators: Floats  # (steps, examples)
    denominators: Floats | float  # (examples,)
    worst: Floats | float  # (steps,)
    """The numerator of a bad example, such as the sample may have missed by luck."""
    best: Floats | float  # (steps,)
    bias: Floats | float = 0.0  # (steps,)
    """How far the estimate is expected to fall short of the truth."""

    @property
    def estimates(self) -> Floats:
        return self.numerators.mean(1) / np.mean(self.denominators)

    @property
    def contributions(self) -> Floats:
        """Their mean over the examples is the estimate."""
        return self.numerators / np.mean(self.denominators)


def bounds(
    scores: Sequence[ScoreTerms], groups: NDArray[np.int64], resamples: int, seed: int
) -> list[tuple[Floats, Floats]]:
    """Each score's 95% interval at each step, by a Bayesian bootstrap over groups with one example added (Gaffke).

    A small sample usually holds none of the rare confident mistakes, so no resampling of it can show them. The lower
    bound therefore adds a worst example, and the upper a best. For a proportion that is Clopper and Pearson's.
    """
    columns = [
        np.vstack([each.numerators, np.broadcast_to(each.denominators, len(groups))]) for each in scores
    ]
    totals = [sentence_totals(each, groups) for each in columns]
    generator, count, stacked = np.random.default_rng(seed), len(totals[0]), np.hstack(totals)
    extra = generator.standard_exponential((resamples, 1))
    drawn = np.concatenate(
        [generator.standard_exponential((size, count)) @ stacked for size in batch_sizes(resamples, count)]
    )
    found = []
    for terms, sums in zip(
        scores, np.split(drawn, np.cumsum(list(map(len, columns)))[:-1], axis=1), strict=True
    ):
        added = extra * _design_effect(terms, groups)
        denominators = sums[:, -1:] + added * np.mean(terms.denominators)
        low, high = (
            np.quantile((sums[:, :-1] + added * end) / denominators, quantile, axis=0)
            for end, quantile in zip((terms.worst, terms.best), QUANTILES, strict=True)
        )
        found.append((np.minimum(low, terms.estimates), np.maximum(high + terms.bias, terms.estimates)))
    return found


def _design_effect(terms: ScoreTerms, groups: NDArray[np.int64]) -> Floats:
    """How many examples move as one, at each step. Where none differs from another, a whole group might."""
    residuals = terms.numerators - terms.estimates[:, None] * terms.denominators
    totals = sentence_totals(residuals, groups)
    alone, size = (residuals**2).sum(1), len(groups) / len(totals)
    effect = np.divide((totals**2).sum(0), alone, out=np.full(len(alone), size), where=alone > 1e-20)
    return effect.clip(1, size)
