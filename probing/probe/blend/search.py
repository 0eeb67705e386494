"""Greedy selection from moments alone.

Under one shared covariance, two values lie a distance `d` apart on the chosen dimensions, and their overlap
is about `exp(−d² / 8)`. Each step adds the dimension that leaves the least overlap, summed over the pairs.
Choosing it is one step of a pivoted Cholesky factorisation, which reads one row of the covariance.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from probing.probe.blend.pool import Pool, Summary
from probing.probe.examples import Floats
from probing.schema.probe_options import ProbeOptions

# Correlations shrink as if this many examples had shown none.
UNCORRELATED = 500
# A value's variance shrinks towards the shared one as if this many examples had shown that.
_SHARED_VARIANCE = 30
# Below 1, a pair that is already told apart counts for less.
_SOFTNESS = 0.7
# A difference in spread counts beyond this many standard errors, and at this rate.
_SPREAD_ERRORS, _SPREAD_WEIGHT = 3.0, 0.5
_SHORTLIST, _ROWS_AT_ONCE = 48, 16
_COPY = 1e-4


def search(pool: Pool, summary: Summary, candidates: NDArray[np.bool_], options: ProbeOptions) -> list[int]:
    """Up to `k` dimensions, best first, of which none is a copy of another."""
    counts, shares = summary.counts[:, None], summary.shares
    within = shares @ summary.variances
    centred = summary.means - shares @ summary.means
    total = within + shares @ centred**2
    scale = np.sqrt(within + pool.ridge)
    # From here on each dimension is in units of its spread within values.
    gaps, unexplained = (centred / scale).astype(np.float32), np.ones(len(scale), np.float32)
    relative = (summary.variances + pool.ridge) / scale**2
    inflation = ((counts * relative + _SHARED_VARIANCE) / (counts + _SHARED_VARIANCE)).astype(np.float32)
    noise = _SPREAD_ERRORS * np.sqrt((pool.kurtosis - 1) / counts)
    spreads = np.log(inflation)
    spreads = (spreads - spreads.clip(-noise, noise)).astype(np.float32)
    kept = 0 if options.diagonal else counts.sum() / (counts.sum() + UNCORRELATED)

    first, second = np.triu_indices(len(shares), 1)
    distances = np.zeros(len(first))  # d² / 8
    remaining = candidates.copy()
    loadings = np.zeros((min(options.k, remaining.sum()), len(scale)), np.float32)
    rows: dict[int, Floats] = {}
    chosen: list[int] = []
    while len(chosen) < len(loadings) and remaining.any():
        overlaps = np.sqrt(shares[first] * shares[second]) * np.exp((distances.min() - distances) / _SOFTNESS)
        # To first order the gain is a quadratic form, which costs no pass over the pairs.
        form = np.zeros((len(shares), len(shares)), np.float32)
        form[first, second] = form[second, first] = -np.maximum(overlaps, 1e-12)
        np.fill_diagonal(form, -form.sum(1))
        promise = np.einsum("vj,vj->j", form @ gaps, gaps) / unexplained
        promise += np.einsum("vj,vj->j", form @ spreads, spreads) * (_SPREAD_WEIGHT / 2 * unexplained)
        short = _best(np.where(remaining, promise, -np.inf), min(_SHORTLIST, remaining.sum()))

        gap, spread, inflated = (array[:, short].astype(np.float64) for array in (gaps, spreads, inflation))
        gains = (gap[first] - gap[second]) ** 2 / (
            4 * unexplained[short] * (inflated[first] + inflated[second])
        )
        gains += (
            _SPREAD_WEIGHT / 2 * unexplained[short] * np.log(np.cosh((spread[first] - spread[second]) / 2))
        )
        if options.criterion == "accuracy":
            losses = _mistakes(distances[:, None] + gains, shares[first, None], shares[second, None])
        else:
            losses = overlaps @ np.exp(-gains / _SOFTNESS)
        ranked = np.lexsort((short, -gains.sum(0), losses))
        dimension, step = int(short[ranked[0]]), len(chosen)
        if dimension not in rows:
            # One pass over dense vectors yields many rows for the price of few, so the runners-up come too.
            wanted = [j for j in short[ranked].tolist() if j not in rows][
                : 1 if pool.is_sparse else _ROWS_AT_ONCE
            ]
            rows.update(zip(wanted, pool.covariance_rows(np.array(wanted), summary), strict=True))
        row = rows.pop(dimension)
        chosen.append(dimension)
        distances += gains[:, ranked[0]]
        overall = row + (shares * centred[:, dimension]) @ centred
        remaining &= (
            overall**2 <= (1 - _COPY) * total[dimension] * total + 1e-8 * (scale[dimension] * scale) ** 2
        )
        remaining[dimension] = False

        pivot = np.sqrt(unexplained[dimension])
        correlations = kept * row / (scale[dimension] * scale)
        loadings[step] = (correlations - loadings[:step, dimension] @ loadings[:step]) / pivot
        gaps -= (gaps[:, dimension, None] / pivot) * loadings[step]
        unexplained = np.maximum(unexplained - loadings[step] ** 2, 1e-3)
    return chosen


def _best(scores: Floats, count: int) -> NDArray[np.int64]:
    """The highest, with ties going to the lowest index."""
    leaders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return leaders[np.argsort(-scores[leaders], kind="stable")[:count]]


def _mistakes(distances: Floats, first: Floats, second: Floats) -> Floats:
    """The share of examples that the best rule for each pair of values gets wrong, summed over the pairs."""
    d = np.sqrt(8 * distances) + 1e-12
    tilt = np.log(first / second) / d
    return (first * ndtr(-d / 2 - tilt) + second * ndtr(-d / 2 + tilt)).sum(0)
