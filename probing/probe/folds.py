"""Inner cross-validation: train and dev as one matrix in folds.

A probe is selected and fitted on all the folds. To calibrate it, the whole procedure is repeated without one fold at
a time, and judged on that fold. Examples that are not independent share a fold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.probe.examples import Examples
from probing.probe.squash import Squash
from probing.stats.intervals import Floats

FOLDS = 5
MAX_EXAMPLES = 30_000
# The matrix holds at most _MAX_CELLS numbers, but never fewer than _LEAST_EXAMPLES rows.
_MAX_CELLS, _LEAST_EXAMPLES = 2**28, 4000
_HELD_OUT = 1500
# A column that is non-zero in only this many examples has its variance doubled, so that it is not chosen by luck.
RARE = 10.0


def capacity(examples: Examples, copies: int = 1) -> int:
    """How many examples a fit learns from, if it keeps this many copies of their matrix."""
    fitting = _MAX_CELLS // (copies * max(examples.cells_per_row, 1))
    return int(min(max(fitting, _LEAST_EXAMPLES), MAX_EXAMPLES))


def held_out_folds(folds: NDArray[np.int64], examples: int = _HELD_OUT) -> list[int]:
    """The folds to hold out in turn: from the last, until they have about this many examples."""
    return np.setdiff1d(folds, [FOLDS])[::-1][: math.ceil(examples * FOLDS / len(folds))].tolist()


@dataclass(frozen=True)
class Subset:
    """Masks of what one fit may use."""

    folds: NDArray[np.bool_]  # (folds + 1,)
    examples: NDArray[np.bool_]  # (examples,)
    candidates: NDArray[np.bool_]  # (width,)

    @property
    def count(self) -> int:
        return int(self.examples.sum())

    def centred(self, vectors: Floats) -> Floats:
        """(examples, any), centred on the subset's mean, with 0 in the rows outside it."""
        return (vectors - vectors[self.examples].mean(0)) * self.examples[:, None]


class FoldedMatrix:
    """The `examples` drawn from train and dev, squashed, in float32. A sparse matrix stays sparse."""

    def __init__(self, parts: Sequence[Examples], examples: Examples, folds: NDArray[np.int64]) -> None:
        self.train, self.folds, self.labels = parts[0], folds, examples.labels
        self.width, self.is_sparse = examples.width, examples.is_sparse
        self.squash = Squash.fit(parts, examples)
        self.matrix = self.squash.matrix(examples)
        self.by_column = self.matrix.tocsc() if self.is_sparse else self.matrix

    def without(self, fold: int | None) -> Subset:
        return Subset(np.arange(FOLDS + 1) != fold, self.folds != fold, self.train.candidates(fold))

    def points(self, columns: list[int]) -> NDArray[np.floating]:
        """A dense copy: (examples, columns)."""
        if self.is_sparse:
            origin = self.squash.take(columns)(np.zeros(len(columns))).astype(np.float32)
            return self.by_column[:, columns].toarray() + origin
        return self.matrix.take(columns, axis=1)


def fold_numbers(parts: Sequence[Examples], folds: int) -> NDArray[np.int64]:
    """Each example's fold. Groups stay whole; running text is cut into runs, so that neighbours stay together.

    The examples of a value that falls into a single fold get the number `folds`, and are never held out.
    """
    labels = np.concatenate([part.labels for part in parts])
    if dealt := [part.folds for part in parts if part.folds is not None]:
        fold_of = np.concatenate(dealt)
    elif groups := [part.groups for part in parts if part.groups is not None]:
        fold_of = grouped_folds(labels, np.concatenate(groups), folds)
    else:
        fold_of = np.empty(len(labels), np.int64)
        for value, count in enumerate(np.bincount(labels)):
            fold_of[labels == value] = np.arange(count) * folds // count
    spread = np.bincount(np.unique(labels * (folds + 1) + fold_of) // (folds + 1))
    return np.where(spread[labels] > 1, fold_of, folds)


def grouped_folds(labels: NDArray[np.int64], groups: NDArray[np.int64], folds: int) -> NDArray[np.int64]:
    """Each example's fold. Whole groups are dealt in turn: by their rarest value, then from large to small."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, group_of, rarity[labels])
    return (np.lexsort((-sizes, rarest)).argsort() % folds)[group_of]
