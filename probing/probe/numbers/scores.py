"""From what a regression expects of its examples to their scores."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.probe.numbers.regression import Integers
from probing.stats.bootstrap import Floats, ScoreTerms
from probing.stats.scores import Scores


@dataclass(frozen=True)
class NumberScores(Scores):
    numbers: Floats  # (examples,)
    predictions: Floats  # (steps, examples)
    bits: Floats  # (steps, examples) what the probe saves in naming the label's bin

    @classmethod
    def of(
        cls, labels: Integers, numbers: Floats, bins: Integers, log_probabilities: Floats, expected: Floats
    ) -> Self:
        counts = np.bincount(bins)
        # The entropy of a sample is too low by about this (Miller and Madow).
        shortfall = (np.count_nonzero(counts) - 1) / (2 * len(bins))
        nats = log_probabilities - np.log(counts[bins] / len(bins)) + shortfall
        return cls(labels, numbers, expected, nats / np.log(2))

    def terms(self) -> dict[str, ScoreTerms]:
        spread = self.numbers.std()
        deviations, errors = (
            ((each - self.numbers) / spread) ** 2 for each in (self.numbers.mean(), self.predictions)
        )
        return {
            "r2": _with_extremes(deviations - errors, deviations),
            "spearman": _with_extremes(
                np.stack([_spearman(each, self.numbers) for each in self.predictions])
            ),
            "mi": _with_extremes(self.bits, least=-np.log2(len(self.numbers))),
        }

    def stored(self) -> dict[str, NDArray[Any]]:
        return {"predicted": self.predictions, **super().stored()}


def _with_extremes(numerators: Floats, denominators: Floats | float = 1.0, least: float = 0.0) -> ScoreTerms:
    """No bound holds a number's error. An example that test missed is as extreme as any that it has, or as `least`."""
    usual = numerators.mean(1)
    pulls = numerators - usual[:, None] * denominators / np.mean(denominators)
    return ScoreTerms(
        numerators, denominators, (usual + pulls.min(1)).clip(max=least), (usual + pulls.max(1)).clip(min=1)
    )


def _spearman(predictions: Floats, numbers: Floats) -> Floats:
    """ρ plus each example's influence on it, directly and through the others' ranks. ρ is 0 for a constant."""
    if not np.ptp(predictions):
        return np.zeros(len(numbers))
    places = [np.unique(each, return_inverse=True)[1] for each in (predictions, numbers)]
    ranks = [_below(place, np.ones(len(place))) for place in places]
    first, second = ((rank - 0.5) / rank.std() for rank in ranks)
    pulls = first * second - sum(
        _below(place, other) / rank.std()
        for place, rank, other in zip(places, ranks, (second, first), strict=True)
    )
    return (first * second).mean() + pulls - pulls.mean()


def _below(places: Integers, weights: Floats) -> Floats:
    """For each example, the mean of the weights counting only those placed below it, and ties by half."""
    totals = np.bincount(places, weights)
    return (totals.cumsum() - totals / 2)[places] / len(places)
