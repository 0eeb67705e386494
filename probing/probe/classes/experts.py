"""The classifiers that are blended. Each gives evidence for every value on every prefix of its dimensions.

Evidence is a log-likelihood up to a constant per example: (prefixes, values, examples).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dtrtri
from scipy.optimize import minimize

from probing.stats.bootstrap import Floats

Points = NDArray[np.floating]  # (examples, dimensions)
Integers = NDArray[np.int64]

_PER_CLUSTER, _MAX_CLUSTERS, _CLUSTER_ROUNDS = 64, 24, 4
# Clusters overlap more than a fit to their own members suggests.
_SOFTNESS = 1.5
_TOLERANCE = 1e-3
_PENALTY, _UNCORRELATED, _MAX_ITERATIONS, _LOGISTIC_EXAMPLES = 10.0, 1000, 25, 4000


def prefix_sizes(k: int) -> Integers:
    """The prefix lengths at which anything iterative is fitted."""
    return np.unique(np.minimum(np.round(1.4 ** np.arange(2 + np.log(k) / np.log(1.4))), k)).astype(np.int64)


def softmax_loss(logits: Points, labels: Integers) -> Points:
    """Each example's loss. Overwrites `logits`, (…, values, examples), with that loss's gradient."""
    examples = np.arange(len(labels))
    logits -= logits.max(-2, keepdims=True)
    true = logits[..., labels, examples]
    # Held above the denormal numbers, which are slow.
    np.exp(np.maximum(logits, -60, out=logits), out=logits)
    mass = logits.sum(-2, keepdims=True)
    logits /= mass
    logits[..., labels, examples] -= 1
    return np.log(mass[..., 0, :]) - true


def _whitener(covariance: Floats, kept: float, ridge: Floats) -> Floats:
    """The inverse Cholesky factor, whose corners serve the prefixes, with correlations shrunk."""
    shrunk = kept * covariance + np.diag((1 - kept) * covariance.diagonal() + ridge)
    return dtrtri(np.linalg.cholesky(shrunk), lower=True)[0]


@dataclass(frozen=True)
class Mixture:
    """Gaussians, of which each value owns a run."""

    starts: Integers  # (values + 1,)
    log_shares: Floats  # (parts,) within the value
    means: Floats  # (parts, k)
    whiteners: Floats  # (parts, k, k)

    @classmethod
    def fit(cls, clusters: list[list[Points]], strength: float, kept: float, ridge: Floats) -> "Mixture":
        """`clusters` has each value's parts. A covariance shrinks to the shared one by `strength` examples."""
        parts = [part.astype(np.float64) for own in clusters for part in own]
        counts, means = np.array([len(part) for part in parts]), np.stack([part.mean(0) for part in parts])
        scatters = [(centred := part - mean).T @ centred for part, mean in zip(parts, means, strict=True)]
        prior = strength * sum(scatters) / counts.sum()
        whiteners = [
            _whitener((s + prior) / (n + strength), kept, ridge)
            for s, n in zip(scatters, counts, strict=True)
        ]
        starts = np.cumsum([0, *map(len, clusters)])
        totals = np.repeat(np.add.reduceat(counts, starts[:-1]), np.diff(starts))
        return cls(starts, np.log(counts / totals), means, np.stack(whiteners))

    @property
    def covariances(self) -> Any:
        return np.linalg.inv(self.whiteners.mT @ self.whiteners)

    @cached_property
    def _affine(self) -> tuple[Floats, Floats]:
        """A map of points, each followed by a 1, whose squares are costs; and each prefix's fixed cost."""
        maps = np.concatenate([self.whiteners, -self.whiteners @ self.means[..., None]], 2)
        maps /= np.sqrt(2 * _SOFTNESS)
        log_scales = np.log(self.whiteners.diagonal(axis1=1, axis2=2)).T.cumsum(0)
        return np.ascontiguousarray(maps.swapaxes(0, 1)), -log_scales / _SOFTNESS - self.log_shares

    def evidence(self, points: Points, prefixes: Integers | slice) -> Points:
        (parts, k), kind = self.means.shape, points.dtype
        maps, fixed = self._affine
        inputs = np.vstack([points.T, np.ones(len(points), kind)])
        costs = (maps.reshape(-1, k + 1).astype(kind, copy=False) @ inputs).reshape(k, parts, -1)
        costs *= costs
        # Several times faster than cumsum, which is not vectorised.
        for earlier, later in pairwise(costs):
            later += earlier
        costs = costs[prefixes]
        costs += fixed[prefixes, :, None].astype(kind)
        evidence = -costs[:, self.starts[:-1]]
        for value in np.flatnonzero(np.diff(self.starts) > 1):
            own = costs[:, self.starts[value] : self.starts[value + 1]]
            least = own.min(1)
            # NumPy vectorises the exponential in float32 only.
            terms = np.subtract(least[:, None], own, out=np.empty(own.shape, np.float32))
            evidence[:, value] = np.log(np.exp(terms.clip(-60, 0, out=terms), out=terms).sum(1)) - least
        return evidence * _SOFTNESS


def clustered(points: Points) -> list[Points]:
    """A few rounds of k-means, from evenly spaced examples."""
    count = min(len(points) // _PER_CLUSTER, _MAX_CLUSTERS)
    if count < 2:
        return [points]
    centres = points[np.linspace(0, len(points) - 1, count).astype(int)]
    for _ in range(_CLUSTER_ROUNDS):
        nearest = (points @ centres.T - (centres**2).sum(1) / 2).argmax(1)
        members = (nearest == np.unique(nearest)[:, None]).astype(points.dtype)
        centres = members @ points / members.sum(1, keepdims=True)
    return [points[own > 0] for own in members]


@dataclass(frozen=True)
class Logistic:
    """A multinomial logistic regression for each prefix."""

    slopes: Floats  # (k, values, k)
    intercepts: Floats  # (k, values)

    @classmethod
    def fit(cls, points: Points, labels: Integers, ridge: Floats) -> "Logistic":
        # Its advantage lies in small samples, so a large one is thinned. Each value keeps its first example.
        values = labels.max() + 1
        thinned = np.arange(0, len(labels), math.ceil(len(labels) / max(_LOGISTIC_EXAMPLES, 100 * values)))
        thinned = np.union1d(thinned, np.unique(labels, return_index=True)[1])
        points, labels = points[thinned], labels[thinned]
        (count, k), mean = points.shape, points.mean(0, np.float64)
        centred = points - mean
        whitener = _whitener(centred.T @ centred / count, count / (count + _UNCORRELATED), ridge)
        inputs = np.vstack([np.ones(count), whitener @ centred.T]).astype(np.float32)
        sizes, shares = prefix_sizes(k), np.bincount(labels)[:, None] / count
        log_shares = np.log(shares).astype(np.float32)
        # All prefix sizes are one problem. Each value's weights are in units that even out the curvature.
        units = (np.arange(k + 1) <= sizes[:, None, None]) / np.sqrt(shares + _PENALTY / count)

        def loss(flat: Floats) -> tuple[float, Floats]:
            weights = flat.reshape(units.shape) * units
            logits = (weights.reshape(-1, k + 1).astype(np.float32) @ inputs).reshape(len(sizes), values, -1)
            logits += log_shares
            total = softmax_loss(logits, labels).sum(dtype=np.float64)
            total += _PENALTY / 2 * (weights[..., 1:] ** 2).sum()
            gradient = (logits.reshape(-1, count) @ inputs.T).reshape(units.shape).astype(np.float64)
            gradient[..., 1:] += _PENALTY * weights[..., 1:]
            return total / count, (gradient * units).ravel() / count

        settings = {"maxiter": _MAX_ITERATIONS, "ftol": _TOLERANCE}
        flat = minimize(loss, np.zeros(units.size), jac=True, method="L-BFGS-B", options=settings).x
        between = np.stack([np.interp(np.arange(1, k + 1), sizes, row) for row in np.eye(len(sizes))], axis=1)
        weights = np.tensordot(between, flat.reshape(units.shape) * units, 1)
        slopes = (weights[..., 1:] * np.tri(k)[:, None]) @ whitener
        return cls(slopes, weights[..., 0] - slopes @ mean)

    def evidence(self, points: Points, prefixes: Integers | slice) -> Points:
        slopes = self.slopes[prefixes].astype(points.dtype)
        products = (slopes.reshape(-1, points.shape[1]) @ points.T).reshape(*slopes.shape[:2], -1)
        return products + self.intercepts[prefixes, :, None].astype(points.dtype)
