"""The fitted probe: an additive model of the responses, and from those a distribution over the label's cells."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from probing.probe.examples import Examples
from probing.probe.numbers.calibration import Calibration
from probing.probe.numbers.grid import Grid
from probing.probe.squash import Squash
from probing.probe.threads import blas, chunks, in_threads
from probing.stats.bootstrap import Floats

Integers = NDArray[np.int64]
STRAIGHT = -1.0
"""A knot below every mapped number."""
_LEAST_RIDGE = 1e-4


@dataclass(frozen=True)
class Additive:
    """Least squares on the terms `max(dimension, knot)`. One triangular factor serves every prefix."""

    owners: Integers  # (terms,) ascending places among the dimensions
    knots: Floats  # (terms,)
    centres: Floats  # (terms,)
    whitener: Floats  # (terms, terms) lower triangular
    loadings: Floats  # (terms, responses)

    @classmethod
    def fit(cls, points: Floats, knots: list[Floats], targets: Floats, ridge: Floats) -> Self:
        """`knots` and `ridge`, which is a share of its variance, are by dimension."""
        owners, flat = np.repeat(np.arange(len(knots)), list(map(len, knots))), np.concatenate(knots)
        terms = np.maximum(points[:, owners], flat)
        centres = terms.mean(0)
        terms -= centres
        gram = terms.T @ terms
        penalties = np.where(gram.diagonal() > 1e-20, gram.diagonal() * (ridge[owners] + _LEAST_RIDGE), 1)
        whitener = np.tril(np.linalg.inv(np.linalg.cholesky(gram + np.diag(penalties))))
        return cls(owners, flat, centres, whitener, whitener @ (terms.T @ targets))

    def __call__(self, points: NDArray[np.floating]) -> Floats:
        """(prefixes, examples, responses)"""
        whitened = self.whitener @ (np.maximum(points[:, self.owners], self.knots) - self.centres).T
        last_terms = np.flatnonzero(np.diff(self.owners, append=-1))
        return np.cumsum(whitened[..., None] * self.loadings[:, None], axis=0)[last_terms]


@dataclass(frozen=True)
class Regression:
    format_version: ClassVar[int] = 3

    dimensions: list[int]
    squash: Squash
    additive: Additive
    calibration: Calibration
    grid: Grid

    @property
    def temperature(self) -> float:
        """What divides the evidence on all the dimensions."""
        return float(self.calibration.temperatures[-1])

    def predict(self, points: Floats) -> Floats:
        """The expected label, on all the dimensions."""
        last = slice(-1, None)
        estimates = (self.additive(self.squash(points[chunk]))[last] for chunk in self._chunks(len(points)))
        return np.concatenate(
            [self.grid.expected(self.calibration(each, self.grid, last)[0]) for each in estimates]
        )

    def score(self, examples: Examples) -> tuple[Floats, Floats]:
        """The log-probability of the true label's bin, and the expected label: (prefixes, examples) each."""
        grid, points = self.grid, examples.columns(self.dimensions)
        bins = grid.bins_of(examples.quantities)

        def scored(chunk: slice) -> tuple[Floats, Floats]:
            chances = self.calibration(self.additive(self.squash(points[chunk])), grid)
            return grid.log_probabilities(chances, bins[chunk]), grid.expected(chances)

        with blas().limit(limits=1):
            true, expected = zip(*in_threads(scored, self._chunks(len(points))), strict=True)
        return np.hstack(true), np.hstack(expected)

    def _chunks(self, examples: int) -> list[slice]:
        return chunks(examples, self.calibration.offsets.size, 2**20)

    def arrays(self) -> dict[str, NDArray[Any]]:
        parts = {name: vars(getattr(self, name)) for name in _PARTS}
        return {f"{name}.{field}": array for name, part in parts.items() for field, array in part.items()}

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, Any]) -> Self:
        parts = {
            name: kind(*(arrays[f"{name}.{field.name}"] for field in fields(kind)))
            for name, kind in _PARTS.items()
        }
        return cls(dimensions, **parts)


_PARTS: dict[str, Any] = {"squash": Squash, "additive": Additive, "calibration": Calibration, "grid": Grid}
