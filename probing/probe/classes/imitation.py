"""Where labels are noisy, select and fit against a dense probe's outputs in their place.

That is preconditioning (Paul, Bair, Hastie and Tibshirani, 2008).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from probing.probe.classes.experts import Logistic
from probing.probe.classes.pool import ClassMatrix
from probing.probe.folds import FOLDS, held_out_folds
from probing.probe.least_squares import ForwardSelection, Terms
from probing.probe.ridge import fit_ridge
from probing.stats.bootstrap import Floats


def imitations(
    data: ClassMatrix, usable: NDArray[np.bool_], k: int
) -> Iterator[tuple[int, list[int], Logistic]]:
    """For each inner fit, and last for the fit to all examples: its held-out fold, its columns and its classifier.

    `usable` has a mask of columns for the fit without each fold, and last one for the fit to all.
    """
    shares = np.bincount(data.labels) / len(data.labels)
    responses, held_out = np.eye(len(shares))[data.labels], held_out_folds(data.folds)
    teacher = fit_ridge(data.standardised(), responses, data.folds, usable, held_out)
    terms = Terms.of(data.matrix, data.folds)
    for fold, outputs in teacher.outputs.items():
        seen = replace(data.without(fold if fold < FOLDS else None), candidates=usable[fold])
        # A small change of a value's probability, divided by its share, is a change of its logit.
        logits = seen.centred(outputs) / shares
        logits /= logits[seen.examples].std() or 1
        search = ForwardSelection(data, terms, seen, logits, copy_share=1e-3, damped=False)
        columns = search.select(k, np.ones(len(shares)))
        points = data.points(columns).astype(np.float64)
        slopes = _prefix_slopes(seen.centred(points), logits)
        yield fold, columns, Logistic(slopes, -slopes @ points[seen.examples].mean(0))


def _prefix_slopes(points: Floats, targets: Floats) -> Floats:
    """The least-squares slopes on the first 1, 2, … columns, from one QR factorisation: (k, targets, k)."""
    basis, triangle = np.linalg.qr(points)
    inverse = solve_triangular(triangle, np.eye(len(triangle)))
    return np.cumsum((basis.T @ targets)[:, :, None] * inverse.T[:, None], axis=0)
