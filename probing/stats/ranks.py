"""How well single dimensions go with a label, by ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.stats.intervals import Floats


def value_aurocs(activations: Floats, labels: NDArray[np.int64], values: Sequence[str]) -> dict[str, float]:
    """The AUROC of each value that occurs, against the rest."""
    counts, rank_sums = np.bincount(labels), np.bincount(labels, _ranks(activations))
    return {
        value: float((ranks - count * (count + 1) / 2) / (count * (len(labels) - count)))
        for value, count, ranks in zip(values, counts, rank_sums, strict=False)
        if 0 < count < len(labels)
    }


def spearman(activations: Floats, numbers: NDArray[Any]) -> float:
    varies = np.ptp(activations) and (numbers != numbers[0]).any()
    return float(np.corrcoef(_ranks(activations), _ranks(numbers))[0, 1]) if varies else 0.0


def _ranks(numbers: Floats) -> Floats:
    """Ranks from 1, with ties sharing their mean. `scipy.stats.rankdata` takes too long to import."""
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def column_aurocs(matrix: NDArray[np.floating], is_own: NDArray[np.bool_]) -> Floats:
    """Each column's AUROC for telling the marked rows from the others."""
    from scipy.stats import rankdata  # noqa: PLC0415 (it is slow to import)

    own, others = is_own.sum(), (~is_own).sum()
    blocks = np.array_split(matrix, matrix.size // 2**20 + 1, axis=1)
    rank_sums = np.concatenate([rankdata(block, axis=0)[is_own].sum(0) for block in blocks])
    return (rank_sums - own * (own + 1) / 2) / (own * others)
