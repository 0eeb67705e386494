"""The area under the ROC curve, of each value against the rest and averaged over values, example by example."""

import numpy as np
from numpy.typing import NDArray

from probing.stats.bootstrap import Floats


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
    """A tie counts half."""
    _, level = np.unique(scores, return_inverse=True)
    everyone, own = np.bincount(level), np.bincount(level, is_own)
    others, own_count = everyone - own, own.sum()
    other_count = len(scores) - own_count
    beaten, beating = (others.cumsum() - others / 2) / other_count, 1 - (own.cumsum() - own / 2) / own_count
    area = (own * beaten).sum() / own_count
    influence = np.where(is_own, (beaten[level] - area) / own_count, (beating[level] - area) / other_count)
    return area + influence * len(scores)
