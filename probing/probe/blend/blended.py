"""The fitted probe: three classifiers on the mapped dimensions, and how far to trust each."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from probing.probe.blend.experts import Integers, Logistic, Mixture, Points, clustered
from probing.probe.blend.squash import Squash
from probing.probe.examples import Examples, Floats
from probing.probe.threads import blas, in_threads, spans

# In examples: how far a covariance shrinks towards the shared one, and correlations towards none.
PRIOR_STRENGTH, _UNCORRELATED = 1000.0, 1500
_CLUSTER_STRENGTH, _CLUSTER_UNCORRELATED = 100.0, 300


@dataclass(frozen=True)
class Panel:
    gaussians: Mixture
    """One for each value: best where examples are few."""
    mixture: Mixture
    """Several for each value, as where a case has several endings."""
    logistic: Logistic
    """Best on skewed and sparse dimensions."""

    @classmethod
    def fit(cls, points: Points, labels: Integers, ridge: Floats, strength: float, diagonal: bool) -> "Panel":
        scale = np.sqrt(points.var(0) + ridge).astype(points.dtype)
        own = [points[labels == value] for value in range(labels.max() + 1)]
        clusters = [[part * scale for part in clustered(each / scale)] for each in own]
        count = 0 if diagonal else len(labels)
        return cls(
            Mixture.fit([[each] for each in own], strength, count / (count + _UNCORRELATED), ridge),
            Mixture.fit(clusters, _CLUSTER_STRENGTH, count / (count + _CLUSTER_UNCORRELATED), ridge),
            Logistic.fit(points, labels, ridge),
        )

    def spans(self, examples: int) -> list[slice]:
        return spans(examples, self.mixture.means.size, max(2**18, 128 * self.mixture.means.size))

    def evidence(self, points: Points, sizes: Integers) -> Points:
        """(prefixes, experts, values, examples)"""
        return np.stack(
            [each.evidence(points, sizes) for each in (self.gaussians, self.mixture, self.logistic)], 1
        )


@dataclass(frozen=True)
class Blend:
    format_version: ClassVar[int] = 2

    dimensions: list[int]
    squash: Squash
    panel: Panel
    trust: Floats  # (k, experts) what multiplies each one's evidence on each prefix
    log_priors: Floats  # (values,)
    doubt: float
    """The share of probability that always stays with the prior, so that no one mistake is ruinous."""
    reach: float
    """An example with a number larger than this is like none that was seen, and gets the prior."""

    @property
    def temperature(self) -> float:
        """What, in effect, divides the evidence on all the dimensions."""
        return float(1 / max(self.trust[-1].sum(), 1e-3))

    def prefix_log_proba(self, points: Floats) -> Floats:
        """(prefixes, examples, values)"""
        with blas().limit(limits=1):
            return np.concatenate(
                [self._log_proba(points[span]) for span in self.panel.spans(len(points))], 2
            ).mT

    def _log_proba(self, points: Floats) -> Floats:
        evidence = self.panel.evidence(self.squash(points), np.arange(1, len(self.dimensions) + 1))
        logits = np.einsum("ke,kevn->kvn", self.trust, evidence)
        logits *= np.maximum.accumulate(abs(points.T))[:, None] <= self.reach
        logits += self.log_priors[:, None]
        odds = np.exp(logits - logits.max(1, keepdims=True))
        odds *= (1 - self.doubt) / odds.sum(1, keepdims=True)
        return np.log(odds + self.doubt * np.exp(self.log_priors)[:, None])

    def score(self, examples: Examples, device: torch.device | None = None) -> tuple[Floats, Integers]:
        """The true value's log-probability, and the predicted value: (prefixes, examples) each."""
        _, distinct, copies = np.unique(
            examples.rows * len(self.log_priors) + examples.labels, return_index=True, return_inverse=True
        )
        points, labels = examples.take(distinct).columns(self.dimensions), examples.labels[distinct]

        def scored(span: slice) -> tuple[Floats, Integers]:
            scores = self._log_proba(points[span])
            return scores[:, labels[span], np.arange(scores.shape[2])], scores.argmax(1)

        with blas().limit(limits=1):
            true, predicted = zip(*in_threads(scored, self.panel.spans(len(points))), strict=True)
        return np.concatenate(true, 1)[:, copies], np.concatenate(predicted, 1)[:, copies]

    def arrays(self) -> dict[str, NDArray[Any]]:
        parts = {"squash": self.squash, **vars(self.panel)}
        nested = {f"{name}.{key}": array for name, part in parts.items() for key, array in vars(part).items()}
        return nested | {
            "trust": self.trust,
            "log_priors": self.log_priors,
            "limits": np.array([self.doubt, self.reach]),
        }

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, NDArray[Any]]) -> "Blend":
        def part(kind: Any, name: str) -> Any:
            return kind(*(arrays[f"{name}.{field.name}"] for field in fields(kind)))

        panel = Panel(part(Mixture, "gaussians"), part(Mixture, "mixture"), part(Logistic, "logistic"))
        return cls(
            dimensions,
            part(Squash, "squash"),
            panel,
            arrays["trust"],
            arrays["log_priors"],
            *arrays["limits"],
        )
