"""A probe on every dimension, whose estimates stand in for the noisy labels when a few are selected and fitted.

That is preconditioning (Paul, Bair, Hastie and Tibshirani, 2008). A ridge regression alone would blur the few
dimensions that plainly matter, so those are fitted first, as curves where they bend, and it takes what they leave.
Held-out examples choose the penalty, and what share of that first fit to keep.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import chdtri

from probing.probe.folds import Subset
from probing.probe.numbers.pool import NumberMatrix, SplineSelection
from probing.probe.numbers.regression import Additive
from probing.stats.bootstrap import Floats

PENALTIES = 2.0 ** np.arange(-6, 9)
"""In units of the mean variance of an example, summed over the columns."""
_MOST_PLAIN = 20
# How often noise alone yields a plain dimension, and how often a straight one is taken for a curve.
_BY_CHANCE, _CURVED_BY_CHANCE = 1e-3, 1e-5
_PLAIN_SHARES = (0.0, 0.5, 1.0)
_KRYLOV_STEPS = 8


@dataclass(frozen=True)
class Teacher:
    seen: Subset
    plain: list[int]
    curved: list[int]
    estimates: Floats  # (shares × penalties, examples, responses), also of the examples that it has not seen

    @classmethod
    def fit(cls, data: NumberMatrix, seen: Subset) -> Self:
        plain, responses = _plain_columns(data, seen), data.responses
        curved = _curved(data, seen, plain) if plain else []
        explained = np.zeros_like(responses)
        if plain:
            explained = _last(fit_additive(data, seen, plain, plain, curved, responses), data.points(plain))
        ridge, overlap = np.split(
            _ridge_path(data, seen, seen.centred(np.hstack([responses, explained]))), 2, -1
        )
        return cls(
            seen,
            plain,
            curved,
            np.concatenate([ridge + share * (explained - overlap) for share in _PLAIN_SHARES]),
        )


def fit_additive(
    data: NumberMatrix, seen: Subset, columns: list[int], plain: list[int], curved: list[int], targets: Floats
) -> Additive:
    """A column that seldom fires is held back, unless it plainly matters."""
    knots = [data.knots(column, column in curved) for column in columns]
    points, ridge = (
        data.points(columns)[seen.examples],
        data.straight.rarity[columns] * ~np.isin(columns, plain),
    )
    return Additive.fit(points, knots, targets[seen.examples], ridge)


def _last(additive: Additive, points: Floats) -> Floats:
    return additive(points)[-1]


def _plain_columns(data: NumberMatrix, seen: Subset) -> list[int]:
    """Those that greedy selection on the labels themselves takes, for as long as chance could not explain it."""
    greedy, freedom = SplineSelection(data, seen, data.responses, None), 2 * data.responses.shape[1]
    least = chdtri(freedom, _BY_CHANCE / max(seen.candidates.sum(), 1))
    while len(greedy.chosen) < min(_MOST_PLAIN, seen.count // 16):
        column, gain = greedy.best(seen.count / ((greedy.residuals**2).sum(0) + 1e-6 * seen.count))
        if gain < least:
            break
        greedy.add(column)
    return greedy.chosen


def _curved(data: NumberMatrix, seen: Subset, columns: list[int]) -> list[int]:
    """Those whose bends pass a Wald test, for any response, when all are fitted as curves."""
    fit = fit_additive(data, seen, columns, columns, columns, data.responses)
    residuals = seen.centred(data.responses - _last(fit, data.points(columns)))
    noise = (residuals**2).sum(0) / (seen.count - len(fit.owners)) + 1e-9
    slopes, covariance = fit.whitener.T @ fit.loadings, fit.whitener.T @ fit.whitener

    def bends(place: int) -> bool:
        own = np.flatnonzero(fit.owners == place)[1:]
        statistics = (slopes[own] * np.linalg.solve(covariance[np.ix_(own, own)], slopes[own])).sum(0) / noise
        return len(own) > 0 and statistics.max() > chdtri(len(own), _CURVED_BY_CHANCE)

    return [column for place, column in enumerate(columns) if bends(place)]


def _ridge_path(data: NumberMatrix, seen: Subset, targets: Floats) -> Floats:
    """The dual problem within a block Krylov space, which one pass extends and every penalty shares."""
    terms = data.straight
    scatter = terms.scatter(seen) * (1 + terms.rarity)
    usable = seen.candidates & (scatter > 0)
    scales = seen.count * usable / np.where(usable, scatter, 1) / max(usable.sum(), 1)
    basis, images, block = np.zeros((len(targets), 0)), np.zeros((len(targets), 0)), targets
    for _ in range(_KRYLOV_STEPS):
        directions, lengths, _ = np.linalg.svd(block - basis @ (basis.T @ block), full_matrices=False)
        directions = directions[:, lengths > 1e-4 * np.linalg.norm(block)]
        image = (terms.matrix @ (terms.products(directions) * scales).T.astype(np.float32)).astype(np.float64)
        image -= image[seen.examples].mean(0)
        basis, images = np.hstack([basis, directions]), np.hstack([images, image])
        block = image * seen.examples[:, None]
    spectrum, turns = np.linalg.eigh(basis.T @ images)
    duals = (turns.T @ (basis.T @ targets)) / (spectrum.clip(min=0)[:, None] + PENALTIES[:, None, None])
    return (images @ turns) @ duals
