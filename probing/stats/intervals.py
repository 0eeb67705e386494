"""Confidence intervals, which resample whole groups since a group's examples are not independent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import stdtrit

from probing.schema.fields import Interval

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


@dataclass(frozen=True)
class ScoreTerms:
    """A score at each step, as the sum of the numerators over the sum of the denominators."""

    numerators: Floats  # (steps, examples)
    denominators: Floats | float  # (examples,)
    worst: Floats | float  # (steps,)
    """The numerator of the worst example that the sample may have missed by luck. `best` is its opposite."""
    best: Floats | float  # (steps,)
    bias: Floats | float = 0.0  # (steps,)
    """How far the estimate is expected to fall short of the truth."""

    @property
    def estimates(self) -> Floats:
        return self.numerators.mean(1) / np.mean(self.denominators)

    @property
    def contributions(self) -> Floats:
        """A number for each example, whose mean is the estimate."""
        return self.numerators / np.mean(self.denominators)


def bootstrap_ends(
    scores: Sequence[ScoreTerms], groups: NDArray[np.int64], resamples: int, seed: int
) -> list[tuple[Floats, Floats]]:
    """Each score's low and high draws, (resamples, steps), by a Bayesian bootstrap over groups (Gaffke).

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
        low, high = ((sums[:, :-1] + added * end) / denominators for end in (terms.worst, terms.best))
        found.append((low, high + terms.bias))
    return found


def interval_of(terms: ScoreTerms, lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
    """The 95% interval at each step, from the draws of `bootstrap_ends`."""
    low, high = np.quantile(lows, QUANTILES[0], axis=0), np.quantile(highs, QUANTILES[1], axis=0)
    return np.minimum(low, terms.estimates), np.maximum(high, terms.estimates)


def bounds(
    scores: Sequence[ScoreTerms], groups: NDArray[np.int64], resamples: int, seed: int
) -> list[tuple[Floats, Floats]]:
    """Each score's 95% interval at each step."""
    draws = bootstrap_ends(scores, groups, resamples, seed)
    return [interval_of(terms, *ends) for terms, ends in zip(scores, draws, strict=True)]


def _design_effect(terms: ScoreTerms, groups: NDArray[np.int64]) -> Floats:
    """Kish's design effect at each step: how many examples count as one.

    With no variance, it is the mean group size.
    """
    residuals = terms.numerators - terms.estimates[:, None] * terms.denominators
    totals = sentence_totals(residuals, groups)
    alone, size = (residuals**2).sum(1), len(groups) / len(totals)
    effect = np.divide((totals**2).sum(0), alone, out=np.full(len(alone), size), where=alone > 1e-20)
    return effect.clip(1, size)


_FEWEST_GROUPS = 5


def ratio_interval(sums: Floats, sizes: Floats) -> tuple[float, float] | None:
    """A cluster-robust 95% interval for a mean, from each group's sum and size. None with too few groups."""
    if (groups := len(sums)) < _FEWEST_GROUPS:
        return None
    mean = float(sums.sum() / sizes.sum())
    reach = float(stdtrit(groups - 1, 0.975) * (sums - mean * sizes).std(ddof=1) * sqrt(groups) / sizes.sum())
    return mean - reach, mean + reach


def share_interval(verdicts: Floats) -> tuple[float, float] | None:
    """Wilson's 95% interval for a share, at the effective sample size. `verdicts` is 0 or 1: (groups, samples)."""
    if (groups := len(verdicts)) < _FEWEST_GROUPS:
        return None
    share, variance = float(verdicts.mean()), float(verdicts.mean(1).var(ddof=1)) / groups
    worth = min(max(share * (1 - share) / variance, groups), verdicts.size) if variance else groups
    pull = float(stdtrit(groups - 1, 0.975)) ** 2 / worth
    reach = sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (share + pull / 2 - reach) / (1 + pull)), min(1, (share + pull / 2 + reach) / (1 + pull))


Shares = tuple[list[float], list[Interval] | None]


@dataclass(frozen=True)
class Resampling:
    """A Bayesian bootstrap over groups of pairs.

    A few test pairs may hold none of the rare ones that behave otherwise, and resampling cannot see what is absent.
    Each end of an interval therefore comes from the groups and one more, at that end of the scale (after Gaffke).
    """

    groups: NDArray[np.int64]  # (pairs,)
    resamples: int
    seed: int

    def shares(self, parts: Floats, wholes: Floats) -> Shares:
        """For each row of `parts`, (rows, pairs), its sum divided by that of `wholes`; and their intervals."""
        totals = sentence_totals(np.vstack([wholes, parts]), self.groups)
        whole, shares = totals[:, 0].mean(), totals[:, 1:].sum(0) / totals[:, 0].sum()
        if not self.resamples or len(totals) < MIN_SENTENCES:
            return shares.tolist(), None
        random, sizes = np.random.default_rng(self.seed), batch_sizes(self.resamples, len(totals))
        sums = np.concatenate([random.exponential(size=(size, len(totals))) @ totals for size in sizes])
        added = whole * random.exponential(size=(self.resamples, 1))
        strays = shares + (totals[:, 1:] - shares * totals[:, :1]) / whole
        low, high = (
            np.quantile((sums[:, 1:] + added * end) / (sums[:, :1] + added), quantile, axis=0)
            for end, quantile in zip(
                (strays.min(0, initial=0), strays.max(0, initial=1)), QUANTILES, strict=True
            )
        )
        return shares.tolist(), list(
            zip(np.minimum(low, shares).tolist(), np.maximum(high, shares).tolist(), strict=True)
        )

    def rates(self, events: NDArray[np.bool_]) -> Shares:
        """The share of pairs in each row of `events`."""
        rates, intervals = self.shares(events.astype(np.float64), np.ones(len(self.groups)))
        return rates, intervals and [(max(low, 0.0), min(high, 1.0)) for low, high in intervals]
