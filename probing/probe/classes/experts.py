"""The blend probe: three classifiers on every prefix of the selected dimensions, combined by stacking.

A prefix is the first t dimensions. A classifier's evidence is its log-likelihood up to a constant per example, with
shape (prefixes, values, examples).
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dtrtri
from scipy.optimize import minimize

from probing.devices import blas, chunks, in_threads
from probing.probe.squash import Squash
from probing.stats.intervals import Floats

Points = NDArray[np.floating]  # (examples, dimensions)
Integers = NDArray[np.int64]

_PER_CLUSTER, _MAX_CLUSTERS, _CLUSTER_ROUNDS = 64, 24, 4
# A mixture's variances are widened by this factor, since clusters overlap more than a fit to their members suggests.
_SOFTNESS = 1.5
_TOLERANCE = 1e-3
# For the logistic regression: its L2 penalty, the examples at which its whitening keeps half of each correlation, and
# the limits on its iterations and examples.
_PENALTY, _UNCORRELATED, _MAX_ITERATIONS, _LOGISTIC_EXAMPLES = 10.0, 1000, 25, 4000


def prefix_sizes(k: int) -> Integers:
    """The prefix lengths, growing by 1.4 times up to `k`, at which the iterative fits are made."""
    return np.unique(np.minimum(np.round(1.4 ** np.arange(2 + np.log(k) / np.log(1.4))), k)).astype(np.int64)


def softmax_loss(logits: Points, labels: Integers) -> Points:
    """Each example's loss. Overwrites `logits`, (…, values, examples), with that loss's gradient."""
    examples = np.arange(len(labels))
    logits -= logits.max(-2, keepdims=True)
    true = logits[..., labels, examples]
    # Clipped, because `exp` is slow where it returns denormal numbers.
    np.exp(np.maximum(logits, -60, out=logits), out=logits)
    mass = logits.sum(-2, keepdims=True)
    logits /= mass
    logits[..., labels, examples] -= 1
    return np.log(mass[..., 0, :]) - true


def _whitener(covariance: Floats, kept: float, ridge: Floats) -> Floats:
    """The inverse Cholesky factor of a covariance whose correlations are multiplied by `kept`.

    Its top left t × t block is the factor for the first t dimensions, so one serves every prefix.
    """
    shrunk = kept * covariance + np.diag((1 - kept) * covariance.diagonal() + ridge)
    return dtrtri(np.linalg.cholesky(shrunk), lower=True)[0]


@dataclass(frozen=True)
class Mixture:
    """A Gaussian mixture for each value. Value v has the components `starts[v]:starts[v + 1]`."""

    starts: Integers  # (values + 1,)
    log_shares: Floats  # (parts,) within the value
    means: Floats  # (parts, k)
    whiteners: Floats  # (parts, k, k)

    @classmethod
    def fit(cls, clusters: list[list[Points]], strength: float, kept: float, ridge: Floats) -> "Mixture":
        """`clusters` has the points of each component of each value.

        Each covariance is shrunk towards the pooled one, which counts as `strength` examples.
        """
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
        """The negative log-density as a sum of squares: the affine map whose outputs are squared, and the constants."""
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
    """The points in clusters, from a few rounds of k-means that start at evenly spaced examples."""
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
        # This classifier helps most on small samples, so a large one is subsampled. Each value keeps an example.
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
        # One call of L-BFGS fits all the prefix sizes. `units` masks each prefix and preconditions each value's
        # weights.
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


# Shrinkage, in examples. A STRENGTH is the weight of the pooled covariance. With n examples, correlations are
# multiplied by n / (n + UNCORRELATED).
PRIOR_STRENGTH, _MIXTURE_UNCORRELATED = 1000.0, 1500
_CLUSTER_STRENGTH, _CLUSTER_UNCORRELATED = 100.0, 300
# The names under which a saved probe has these fields.
_SAVED_AS = {
    "prefix_sizes": "rungs",
    "stacking_weights": "trust",
    "log_priors": "log_priors",
    "smoothing": "doubt",
    "reach": "reach",
}


def gaussian_per_value(
    points: Points, labels: Integers, ridge: Floats, strength: float, diagonal: bool
) -> Mixture:
    count = 0 if diagonal else len(labels)
    own = [[points[labels == value]] for value in range(labels.max() + 1)]
    return Mixture.fit(own, strength, count / (count + _MIXTURE_UNCORRELATED), ridge)


@dataclass(frozen=True)
class Experts:
    gaussians: Mixture
    """One Gaussian for each value, which does best where examples are few."""
    mixture: Mixture
    """Several Gaussians for each value, which helps where, say, a case has several endings."""
    logistic: Logistic
    """This does best on skewed and sparse dimensions."""

    @classmethod
    def fit(cls, points: Points, labels: Integers, ridge: Floats, strength: float, diagonal: bool) -> Self:
        scale = np.sqrt(points.var(0) + ridge).astype(points.dtype)
        own = [points[labels == value] for value in range(labels.max() + 1)]
        clusters = [[part * scale for part in clustered(each / scale)] for each in own]
        count = 0 if diagonal else len(labels)
        return cls(
            gaussian_per_value(points, labels, ridge, strength, diagonal),
            Mixture.fit(clusters, _CLUSTER_STRENGTH, count / (count + _CLUSTER_UNCORRELATED), ridge),
            Logistic.fit(points, labels, ridge),
        )

    def chunks(self, examples: int) -> list[slice]:
        return chunks(examples, min(self.mixture.means.size, 2**10))

    def evidence(self, points: Points, prefixes: Integers | slice) -> Points:
        """(prefixes, experts, values, examples)"""
        return np.stack(
            [each.evidence(points, prefixes) for each in (self.gaussians, self.mixture, self.logistic)], 1
        )


@dataclass(frozen=True)
class Blend:
    """The fitted probe, which classifies from any prefix of its dimensions."""

    format_version: ClassVar[int] = 2

    dimensions: list[int]
    squash: Squash
    experts: Experts
    prefix_sizes: Integers
    """Prefixes of more than `prefix_sizes[i - 1]` and at most `prefix_sizes[i]` dimensions use row i of the weights."""
    stacking_weights: Floats  # (prefix sizes, 1 + experts)
    """The weight of the blend at the previous prefix size, and then that of each expert."""
    log_priors: Floats  # (values,)
    smoothing: float
    """The prior is mixed into every prediction with this weight, which bounds the loss of a confident mistake."""
    reach: float
    """An example with an activation larger than this is out of distribution, and is given the prior."""

    @property
    def temperature(self) -> float:
        """The softmax temperature that the stacking weights amount to, on all the dimensions."""
        return float(1 / max(self._blended(np.ones((len(self.dimensions), 3, 1, 1)))[-1, 0, 0], 1e-3))

    def prefix_log_proba(self, points: Floats) -> Floats:
        """(prefixes, examples, values)"""
        with blas().limit(limits=1):
            blocks = list(
                in_threads(lambda chunk: self._log_proba(points[chunk]), self.experts.chunks(len(points)))
            )
        return np.concatenate(blocks, 2).mT

    def _blended(self, evidence: Points) -> Floats:
        blended = np.zeros((1 + len(evidence), *evidence.shape[2:]))
        for (below, size), weights in zip(
            pairwise([0, *self.prefix_sizes]), self.stacking_weights, strict=True
        ):
            own = np.einsum("e,kevn->kvn", weights[1:], evidence[below:size])
            blended[below + 1 : size + 1] = weights[0] * blended[below] + own
        return blended[1:]

    def _log_proba(self, points: Floats) -> Floats:
        logits = self._blended(self.experts.evidence(self.squash(points), slice(None)))
        logits *= np.maximum.accumulate(abs(points.T))[:, None] <= self.reach
        logits += self.log_priors[:, None]
        odds = np.exp(logits - logits.max(1, keepdims=True))
        odds *= (1 - self.smoothing) / odds.sum(1, keepdims=True)
        return np.log(odds + self.smoothing * np.exp(self.log_priors)[:, None])

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {saved: np.atleast_1d(getattr(self, name)) for name, saved in _SAVED_AS.items()}
        for name, part in {"squash": self.squash, **vars(self.experts)}.items():
            arrays |= {f"{name}.{field.name}": getattr(part, field.name) for field in fields(part)}
        return arrays

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, Any]) -> "Blend":
        def part(kind: Any, name: str) -> Any:
            return kind(*(arrays[f"{name}.{field.name}"] for field in fields(kind)))

        experts = Experts(part(Mixture, "gaussians"), part(Mixture, "mixture"), part(Logistic, "logistic"))
        return cls(
            dimensions, part(Squash, "squash"), experts, *(arrays[saved] for saved in _SAVED_AS.values())
        )
