"""Is one result better than another on the same test examples?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.errors import DimprobeError
from probing.schema.curves import HEADLINES, Difference
from probing.schema.results import TokenScores
from probing.stats.bootstrap import MIN_SENTENCES, Floats, ScoreTerms, batch_sizes, bounds, sentence_totals
from probing.stats.metrics import entropy

_RESAMPLES = 9999


@dataclass(frozen=True)
class PairedTest:
    """A score that either result lacks has no difference."""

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
            f"The two results were scored on different test words ({len(first.tokens)} and {len(second.tokens)} "
            "tokens). Pair results that share the treebank, the attribute, the schema, the split and the use of folds."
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
    """For each headline score that both have. Each gives a number for each example, whose mean is that score."""
    names = [score.name for score in HEADLINES if score.name in first and score.name in second]
    gaps = np.stack([first[name] - second[name] for name in names])
    # An example that the sample missed may favour either side, by as much as any did or by a score's whole range.
    # Only a result that is compared with itself can have no such example.
    reach = abs(gaps).max(1).clip(min=1) * gaps.any()
    [(low, high)] = bounds([ScoreTerms(gaps, 1.0, -reach, reach)], groups, resamples, seed=0)
    totals, generator = sentence_totals(gaps, groups), np.random.default_rng(0)
    as_extreme = np.zeros(len(names))
    for size in batch_sizes(resamples, len(totals)):
        swapped = generator.choice([-1.0, 1.0], (size, len(totals))) @ totals
        as_extreme += (abs(swapped) >= abs(totals.sum(0)) * (1 - 1e-9)).sum(0)
    figures = np.stack([gaps.mean(1), low, high, (as_extreme + 1) / (resamples + 1)], axis=1)
    return {name: Difference(*row) for name, row in zip(names, figures.tolist(), strict=True)}


def _contributions(scores: TokenScores, k: int) -> dict[str, Floats]:
    """Classes store a log-probability and a hit. Any other column is named after the score that is its mean."""
    found = {name: column[k - 1].astype(np.float64) for name, column in scores.columns.items()}
    if "log_p" in found:
        counts = np.unique([value for *_, value in scores.tokens], return_counts=True)[1]
        found |= {"nmi": 1 + found["log_p"] / np.log(2) / entropy(counts), "accuracy": found["correct"]}
    return found
