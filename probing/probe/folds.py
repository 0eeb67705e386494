"""Dealing examples into folds, and the statistics of what a fold leaves behind."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probing.probe.examples import Examples
from probing.probe.moments import Moments
from probing.probe.reading import Tokens


def deal(parts: Sequence[Examples], folds: int, at_most: int) -> list[Examples]:
    """Cut each value's examples into runs, in order, so that a fold's neighbours in the text go with it.

    Beyond `at_most` examples, only an even sample is dealt.
    """
    labels = np.concatenate([part.labels for part in parts])
    fold_of = np.empty(len(labels), np.int64)
    for value, count in enumerate(np.bincount(labels)):
        fold_of[labels == value] = np.arange(count) * folds // count
    dealt = np.linspace(0, len(labels) - 1, min(at_most, len(labels))).round().astype(np.int64)
    pool, fold_of = _joined(parts, dealt), fold_of[dealt]
    return [pool.take(fold_of == fold) for fold in np.unique(fold_of)]


def _joined(parts: Sequence[Examples], chosen: np.ndarray) -> Examples:
    starts = np.cumsum([0, *map(len, parts)])
    parts = [
        part.take(chosen[(a <= chosen) & (chosen < b)] - a)
        for part, a, b in zip(parts, starts, starts[1:], strict=False)
    ]
    labels = np.concatenate([part.labels for part in parts])
    if all(part.vectors is parts[0].vectors for part in parts):
        return replace(parts[0], rows=np.concatenate([part.rows for part in parts]), labels=labels)
    return Examples(
        np.concatenate([part.vectors[part.rows] for part in parts]), np.arange(len(labels)), labels
    )


class Share:
    """What one fold's tokens add to the whole's moments, measured from the whole's means.

    The tokens are kept in place of a scatter, which at a width of thousands would take gigabytes per fold.
    """

    def __init__(self, tokens: Tokens, whole: Moments) -> None:
        self.tokens = tokens
        self.counts, self.sums = torch.zeros_like(whole.counts), torch.zeros_like(whole.means)
        self.squares, self.fourth_powers = torch.zeros_like(whole.means), torch.zeros_like(whole.means)
        # Standardised, so that float32 serves whatever the vectors' scale.
        self._scale = (whole.diagonals.sum(0) / whole.counts.sum()).sqrt().clamp(min=1e-150)
        self._deviations = []
        for value, mean in enumerate(whole.means):
            own = (tokens.labels == value).nonzero()[:, 0]
            deviations, weights = tokens.block(own.cpu()).sub_(mean), tokens.weights[own]
            squares = deviations**2
            self.counts[value], self.sums[value] = weights.sum(), weights @ deviations
            self.squares[value], self.fourth_powers[value] = weights @ squares, weights @ squares.square_()
            self._deviations.append(deviations.div_(self._scale).mul_(weights.sqrt()[:, None]).float())

    @property
    def size_in_bytes(self) -> int:
        return sum(deviations.nbytes for deviations in self._deviations)

    def rows(self, dimensions: Tensor) -> Tensor:
        products = torch.stack([deviations[:, dimensions].T @ deviations for deviations in self._deviations])
        return products * self._scale[dimensions, None] * self._scale


class Remainder:
    """The `Statistics` of the whole without some folds."""

    def __init__(self, whole: Moments, without: Sequence[Share]) -> None:
        self._whole, self._without = whole, without
        self.counts = whole.counts - sum(share.counts for share in without)
        self._shift = -sum(share.sums for share in without) / self.counts[:, None]
        self.means = whole.means + self._shift
        squares = sum(share.squares for share in without) + self.counts[:, None] * self._shift**2
        self.diagonals = (whole.diagonals - squares).clamp(min=0)

    def rows(self, dimensions: Tensor) -> Tensor:
        rows = self._whole.rows(dimensions)
        for share in self._without:
            rows -= share.rows(dimensions)
        return rows.addcmul_(
            (self.counts[:, None] * self._shift[:, dimensions])[..., None], self._shift[:, None], value=-1
        )
