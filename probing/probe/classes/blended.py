"""The fitted probe: three classifiers on the mapped dimensions, stacked."""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from probing.probe.classes.experts import Integers, Logistic, Mixture, Points, clustered
from probing.probe.squash import Squash
from probing.probe.threads import blas, chunks, in_threads
from probing.stats.bootstrap import Floats

# In examples: how far a covariance shrinks towards the shared one, and correlations towards none.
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
    """One for each value: best where examples are few."""
    mixture: Mixture
    """Several for each value, as where a case has several endings."""
    logistic: Logistic
    """Best on skewed and sparse dimensions."""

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
    format_version: ClassVar[int] = 2

    dimensions: list[int]
    squash: Squash
    experts: Experts
    prefix_sizes: Integers
    """The prefixes longer than one size, up to the next, share a row of stacking weights."""
    stacking_weights: Floats  # (prefix sizes, 1 + experts)
    """What multiplies the blended evidence at the size below, and each expert's on the prefix itself."""
    log_priors: Floats  # (values,)
    smoothing: float
    """The share of probability that always stays with the prior, so that no one mistake is ruinous."""
    reach: float
    """An example with a number larger than this is like none that was seen, and gets the prior."""

    @property
    def temperature(self) -> float:
        """What, in effect, divides the evidence on all the dimensions."""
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
