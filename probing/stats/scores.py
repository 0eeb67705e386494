"""Scores and paired tests of them. Each score is a ratio of two sums over examples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from probing.errors import DimprobeError
from probing.schema.curves import HEADLINES, Curves, Difference, Intervals
from probing.schema.results import TokenScores, ValueScores
from probing.stats.intervals import (
    MIN_SENTENCES,
    Floats,
    ScoreTerms,
    bootstrap_ends,
    bounds,
    interval_of,
)

Value = TypeVar("Value")


def entropy(counts: NDArray[np.number]) -> Floats:
    """The entropy in bits of the frequencies along the last axis."""
    return entr(counts / counts.sum(-1, keepdims=True)).sum(-1) / np.log(2)


def confusion_matrix(
    predictions: NDArray[np.int64], labels: NDArray[np.int64], values: int
) -> NDArray[np.int64]:
    return np.bincount(labels * values + predictions, minlength=values**2).reshape(values, values)


def value_scores(confusion: NDArray[np.int64], values: Sequence[Value]) -> dict[Value, ValueScores]:
    """Each value's precision, recall and F1. A ratio whose denominator is 0 counts as 0."""
    hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    return {
        value: ValueScores(
            precision=float(hits[index] / max(predicted[index], 1)),
            recall=float(hits[index] / max(true[index], 1)),
            f1=float(2 * hits[index] / max(true[index] + predicted[index], 1)),
            tokens=int(true[index]),
        )
        for index, value in enumerate(values)
    }


def auroc_contributions(log_proba: Floats, labels: NDArray[np.int64]) -> Floats:
    """AUROC plus each example's influence on it, from (examples, values): their mean is AUROC, and their variance
    DeLong's. A value that does not occur is left out of the average.
    """
    present = np.unique(labels)
    if len(present) < 2:
        return np.full(len(labels), 0.5)
    if log_proba.shape[1] == 2:  # Log-odds keep apart the probabilities that round to 1.
        return _of_one_value(log_proba[:, 1] - log_proba[:, 0], labels == 1)
    return np.mean([_of_one_value(log_proba[:, value], labels == value) for value in present], axis=0)


def greatest_influence(labels: NDArray[np.int64]) -> float:
    """How far one example of the rarest value, if it were out of order, could move the contributions' sum."""
    counts = np.unique(labels, return_counts=True)[1]
    as_other = len(labels) / (len(labels) - counts).clip(min=1)
    return float((len(labels) / counts + as_other.sum() - as_other).max() / len(counts))


def _of_one_value(scores: Floats, is_own: NDArray[np.bool_]) -> Floats:
    """The AUROC contributions of one value against the rest. A tie counts half."""
    _, level = np.unique(scores, return_inverse=True)
    everyone, own = np.bincount(level), np.bincount(level, is_own)
    others, own_count = everyone - own, own.sum()
    other_count = len(scores) - own_count
    beaten, beating = (others.cumsum() - others / 2) / other_count, 1 - (own.cumsum() - own / 2) / own_count
    area = (own * beaten).sum() / own_count
    influence = np.where(is_own, (beaten[level] - area) / own_count, (beating[level] - area) / other_count)
    return area + influence * len(scores)


@dataclass(frozen=True)
class Scores(ABC):
    """What a probe made of each example, on each prefix of its dimensions.

    Every field is an array of shape (examples,) or (steps, examples).
    """

    labels: NDArray[Any]

    @abstractmethod
    def terms(self) -> dict[str, ScoreTerms]:
        """The terms of each curve, by its name. The running maxima, LBNMI and LBA, follow from these."""

    def curves(self) -> Curves:
        return Curves.of({name: terms.estimates.tolist() for name, terms in self.terms().items()})

    def intervals(self, groups: NDArray[np.int64], resamples: int, seed: int) -> Intervals | None:
        """Bootstrap intervals that resample whole groups. None with too few groups."""
        if not resamples or len(np.unique(groups)) < MIN_SENTENCES:
            return None
        terms = self.terms()
        ends = zip(*bounds(list(terms.values()), groups, resamples, seed), strict=True)
        low, high = (Curves.of(dict(zip(terms, map(list, end), strict=True))) for end in ends)
        return Intervals(low=low, high=high, resamples=resamples)

    def stored(self) -> dict[str, NDArray[Any]]:
        """What test_scores.csv keeps of each example: by default, numbers whose mean is each score."""
        return {name: terms.contributions for name, terms in self.terms().items()}

    @classmethod
    def concatenated(cls, parts: Sequence[Self], steps: int, order: NDArray[np.int64]) -> Self:
        """The examples of all the parts, in this order. A part with too few steps repeats its last."""

        def joined(name: str) -> NDArray[Any]:
            arrays = [getattr(part, name) for part in parts]
            if arrays[0].ndim > 1:
                arrays = [array.take(range(steps), axis=0, mode="clip") for array in arrays]
            return np.concatenate(arrays, axis=-1)[..., order]

        return cls(**{field.name: joined(field.name) for field in fields(cls)})


_RESAMPLES = 9999


@dataclass(frozen=True)
class PairedTest:
    """The differences between two results. One is None if either result lacks that score."""

    k: int
    sentences: int
    tokens: int
    nmi: Difference | None = None
    accuracy: Difference | None = None
    auroc: Difference | None = None
    r2: Difference | None = None
    spearman: Difference | None = None


def paired_test(first: TokenScores, second: TokenScores, k: int | None = None) -> PairedTest:
    """Compare at `k` dimensions: by default, as many as both have."""
    if first.tokens != second.tokens:
        raise DimprobeError(
            f"The two results were scored on different test examples ({len(first.tokens)} and {len(second.tokens)}). "
            "Pair results that share the dataset, the attribute, the schema, the split and the use of folds."
        )
    steps = min(first.steps, second.steps)
    k = steps if k is None else k
    if not 1 <= k <= steps:
        raise DimprobeError(f"k must be from 1 to {steps}, the dimensions that both results have.", field="k")
    if (sentences := len(np.unique(first.sentences))) < MIN_SENTENCES:
        raise DimprobeError(f"A paired test needs {MIN_SENTENCES} test sentences, and there are {sentences}.")
    found = differences(_contributions(first, k), _contributions(second, k), first.sentences, _RESAMPLES)
    return PairedTest(k, sentences, len(first.tokens), **found)


def differences(
    first: Mapping[str, Floats], second: Mapping[str, Floats], groups: NDArray[np.int64], resamples: int
) -> dict[str, Difference]:
    """A paired bootstrap interval and its p-value for each headline score that both sides have.

    Each side gives a number for each example, whose mean is that score.
    """
    names = [score.name for score in HEADLINES if score.name in first and score.name in second]
    gaps = np.stack([first[name] - second[name] for name in names])
    # An example that the sample missed may favour either side, by as much as any did or by a score's whole range.
    # Only a result that is compared with itself can have no such example.
    reach = abs(gaps).max(1).clip(min=1) * gaps.any()
    terms = ScoreTerms(gaps, 1.0, -reach, reach)
    [(lows, highs)] = bootstrap_ends([terms], groups, resamples, seed=0)
    beyond_zero = np.minimum((lows <= 0).sum(0), (highs >= 0).sum(0))
    p_values = np.minimum(2 * (beyond_zero + 1) / (resamples + 1), 1)
    figures = np.stack([gaps.mean(1), *interval_of(terms, lows, highs), p_values], axis=1)
    return {name: Difference(*row) for name, row in zip(names, figures.tolist(), strict=True)}


def _contributions(scores: TokenScores, k: int) -> dict[str, Floats]:
    """Each score's per-example contributions, from the columns of test_scores.csv."""
    found = {name: column[k - 1].astype(np.float64) for name, column in scores.columns.items()}
    if "log_p" in found:
        counts = np.unique([value for *_, value in scores.tokens], return_counts=True)[1]
        found |= {"nmi": 1 + found["log_p"] / np.log(2) / entropy(counts), "accuracy": found["correct"]}
    return found
