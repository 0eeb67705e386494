"""From the probabilities that a classifier gives its examples to their scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import softmax

from probing.probe.classes.experts import Integers, softmax_loss
from probing.probe.threads import in_threads
from probing.stats.auroc import auroc_contributions, greatest_influence
from probing.stats.bootstrap import Floats, ScoreTerms
from probing.stats.scores import Scores

# In calibration: the least slope, which keeps the examples in order, and how hard each parameter is pulled to zero.
_LEAST_SLOPE, _PULL = 1e-3, 1.0
_LONGEST_ODDS = 30


@dataclass(frozen=True)
class ClassScores(Scores):
    log_probabilities: Floats  # (steps, examples) of the true value
    least_log_probabilities: Floats  # (steps, examples) of the least likely value
    predictions: Integers  # (steps, examples)
    auroc: (
        Floats  # (steps, examples) contributions. Examples are ranked only against those of the same probe.
    )

    @classmethod
    def of(cls, log_proba: Floats, labels: Integers) -> Self:
        """From (steps, examples, values)."""
        auroc = in_threads(lambda step: auroc_contributions(step, labels), list(log_proba))
        true = log_proba[:, np.arange(len(labels)), labels]
        return cls(labels, true, log_proba.min(2), log_proba.argmax(2), np.stack(list(auroc)))

    def terms(self) -> dict[str, ScoreTerms]:
        counts, examples = np.bincount(self.labels), len(self.labels)
        surprisals = -np.log2(counts[self.labels] / examples)
        gains, entropy = self.log_probabilities / np.log(2) + surprisals, surprisals.mean()
        # A missed mistake costs what the probe would lose on a wrong label, up to the odds at which it would be too
        # rare to matter. An overconfident probe shows itself in the mistakes that were seen.
        floor = -np.log(_LONGEST_ODDS * np.count_nonzero(counts))
        costliest = self.least_log_probabilities.min(1).clip(min=floor) / np.log(2) + entropy
        worst, best = np.minimum(costliest, gains.min(1)), gains.max(1)
        # The entropy of a sample is too low by about this (Miller and Madow).
        shortfall = (np.count_nonzero(counts) - 1) / (2 * examples * np.log(2))
        lost = 1 - gains.mean(1) / entropy
        area, reach = self.auroc.mean(1), greatest_influence(self.labels)
        return {
            "mi": ScoreTerms(gains, 1.0, worst, best, bias=shortfall),
            "nmi": ScoreTerms(gains, surprisals, worst, best, bias=lost * shortfall / (entropy + shortfall)),
            "accuracy": ScoreTerms((self.predictions == self.labels).astype(np.float64), 1.0, 0.0, 1.0),
            "auroc": ScoreTerms(self.auroc, 1.0, area - area * reach, area + (1 - area) * reach),
        }

    def stored(self) -> dict[str, NDArray[Any]]:
        return {
            "log_p": self.log_probabilities,
            "correct": self.predictions == self.labels,
            "auroc": self.auroc,
        }


def calibration(outputs: Floats, labels: Integers) -> Callable[[Floats], Floats]:
    """The map from a regression's outputs to log-probabilities, (examples, values) both, that suits held-out ones.

    It has one slope for all the values, and for each a small change of slope and of intercept.
    """
    values, centre = outputs.shape[1], outputs.mean(0)
    scale = np.sqrt(outputs.var(0).mean()) or 1.0
    priors = (np.bincount(labels, minlength=values) + 0.5) / (len(labels) + values / 2)
    standard = ((outputs - centre) / scale).T

    def logits(flat: Floats, standard: Floats) -> Floats:
        tilts, shifts = flat[1:].reshape(2, values, 1)
        return flat[0] * (np.exp(tilts) * standard + shifts) + np.log(priors)[:, None]

    def loss(flat: Floats) -> tuple[float, Floats]:
        errors, (tilts, shifts) = logits(flat, standard), flat[1:].reshape(2, values)
        total = softmax_loss(errors, labels).sum() + _PULL / 2 * flat @ flat
        by_tilt, by_shift = np.exp(tilts) * np.vecdot(errors, standard), errors.sum(1)
        gradient = np.hstack([by_tilt.sum() + shifts @ by_shift, flat[0] * by_tilt, flat[0] * by_shift])
        return total, gradient + _PULL * flat

    limits = [(_LEAST_SLOPE, None), *[(-5, 5)] * (2 * values)]
    best = minimize(loss, np.eye(1 + 2 * values)[0], jac=True, method="L-BFGS-B", bounds=limits).x
    smoothing = 1 / (1 + len(labels))

    def log_proba(outputs: Floats) -> Floats:
        proba = softmax(logits(best, ((outputs - centre) / scale).T).T, axis=1)
        return np.log((1 - smoothing) * proba + smoothing * priors)

    return log_proba
