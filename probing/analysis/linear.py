"""A logistic regression: the usual probe, as a rival and as a second judge."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probing.probe import metrics
from probing.probe.examples import Examples, Splits
from probing.probe.metrics import Floats
from probing.probe.scores import Curves

MAX_EXAMPLES = 50_000
_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)


@dataclass(frozen=True)
class LinearProbe:
    dimensions: list[int]
    scaler: StandardScaler
    regression: LogisticRegression

    def log_probabilities(self, examples: Examples) -> Floats:
        """(examples, values)"""
        logits = self.regression.decision_function(self.scaler.transform(examples.columns(self.dimensions)))
        return log_softmax(
            np.stack([np.zeros_like(logits), logits], 1) if logits.ndim == 1 else logits, axis=1
        )

    def score(self, examples: Examples) -> Curves:
        """Curves of one point."""
        scores = self.log_probabilities(examples)
        true = scores[np.arange(len(examples)), examples.labels]
        return metrics.curves(true[None], scores.argmax(1)[None], examples.labels)

    def ranking(self) -> list[int]:
        """The dimensions by the size of their standardised weights."""
        order = np.argsort(-np.abs(self.regression.coef_).sum(0), kind="stable")
        return [self.dimensions[index] for index in order]


def fit_linear(splits: Splits, dimensions: list[int], *, refit_with_dev: bool) -> LinearProbe:
    """Fit on standardised train vectors, weakening the L2 penalty while the dev likelihood improves."""
    train, dev = _at_most(splits.train), _at_most(splits.dev)
    scaler = StandardScaler()
    features = scaler.fit_transform(train.columns(dimensions))
    probe = LinearProbe(dimensions, scaler, LogisticRegression(warm_start=True, max_iter=300))
    best_score, best = -np.inf, _INVERSE_PENALTIES[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for inverse_penalty in _INVERSE_PENALTIES:
            probe.regression.set_params(C=inverse_penalty).fit(features, train.labels)
            score = probe.log_probabilities(dev)[np.arange(len(dev)), dev.labels].mean()
            if score < best_score:
                break
            best_score, best = score, inverse_penalty
        labels = train.labels
        if refit_with_dev:
            features = np.vstack([features, scaler.transform(dev.columns(dimensions))])
            labels = np.concatenate([labels, dev.labels])
        probe.regression.set_params(C=best).fit(features, labels)
    return probe


def _at_most(examples: Examples) -> Examples:
    """An even sample that still has every value."""
    if len(examples) <= MAX_EXAMPLES:
        return examples
    firsts = np.unique(examples.labels, return_index=True)[1]
    return examples.take(np.union1d(np.linspace(0, len(examples) - 1, MAX_EXAMPLES).astype(np.int64), firsts))
