"""Entropy, and what a confusion matrix says of each value."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from probing.schema.results import ValueScores
from probing.stats.bootstrap import Floats

Value = TypeVar("Value")


def entropy(counts: NDArray[np.number]) -> Floats:
    """In bits, of the frequencies along the last axis."""
    return entr(counts / counts.sum(-1, keepdims=True)).sum(-1) / np.log(2)


def confusion_matrix(
    predictions: NDArray[np.int64], labels: NDArray[np.int64], values: int
) -> NDArray[np.int64]:
    return np.bincount(labels * values + predictions, minlength=values**2).reshape(values, values)


def value_scores(confusion: NDArray[np.int64], values: Sequence[Value]) -> dict[Value, ValueScores]:
    """A ratio with nothing under it counts as 0."""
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
