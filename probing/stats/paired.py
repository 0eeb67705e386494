"""Is one result better than another on the same test words?"""

from dataclasses import dataclass

import numpy as np

from probing.errors import DimprobeError
from probing.schema.results import TokenScores
from probing.stats.bootstrap import MIN_SENTENCES, QUANTILES, batch_sizes, resampled_totals, sentence_totals
from probing.stats.metrics import entropy

_RESAMPLES = 9999


@dataclass(frozen=True)
class Difference:
    """The first result's score minus the second's."""

    estimate: float
    low: float
    high: float
    """With `low`, a 95% bootstrap interval over sentences."""
    p_value: float
    """Two-sided, from swapping the two results at random within each sentence."""


@dataclass(frozen=True)
class PairedTest:
    k: int
    sentences: int
    tokens: int
    nmi: Difference
    accuracy: Difference


def paired_test(first: TokenScores, second: TokenScores, k: int | None = None) -> PairedTest:
    """Compare at `k` dimensions: by default, as many as both have."""
    if first.tokens != second.tokens:
        raise DimprobeError(
            f"The two results were scored on different test words ({len(first.tokens)} and {len(second.tokens)} "
            "tokens). Pair results that share the treebank, the attribute, the schema and the split."
        )
    steps = min(len(first.log_probabilities), len(second.log_probabilities))
    k = steps if k is None else k
    if not 1 <= k <= steps:
        raise DimprobeError(f"k must be from 1 to {steps}, the dimensions that both results have.", field="k")
    labels = np.unique([value for *_, value in first.tokens], return_inverse=True)[1]
    bits = (first.log_probabilities[k - 1] - second.log_probabilities[k - 1]) / np.log(2)
    hits = first.correct[k - 1].astype(float) - second.correct[k - 1]
    columns = np.stack([bits / entropy(np.bincount(labels)), hits, np.ones(len(labels))])
    totals = sentence_totals(columns, first.sentences)
    if len(totals) < MIN_SENTENCES:
        raise DimprobeError(
            f"A paired test needs {MIN_SENTENCES} test sentences, and there are {len(totals)}."
        )

    generator = np.random.default_rng(0)
    observed = totals.sum(0)[:2]
    resampled = resampled_totals(totals, _RESAMPLES, generator)
    low, high = np.quantile(resampled[:, :2] / resampled[:, 2:], QUANTILES, axis=0)
    as_extreme = np.zeros(2)
    for size in batch_sizes(_RESAMPLES, len(totals)):
        swapped = generator.choice([-1.0, 1.0], (size, len(totals))) @ totals[:, :2]
        as_extreme += (np.abs(swapped) >= np.abs(observed) * (1 - 1e-9)).sum(0)
    figures = np.stack([observed / len(labels), low, high, (as_extreme + 1) / (_RESAMPLES + 1)], axis=1)
    nmi, accuracy = (Difference(*row) for row in figures.tolist())
    return PairedTest(k, len(totals), len(labels), nmi, accuracy)
