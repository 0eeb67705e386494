"""Turning a model's probabilities, which overstate, into the chance that a label is right."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from probing.tagger.card import Calibration
from probing.tagger.vocabulary import Bundle, TaggedWord, Vocabulary

# Beyond this, float32 probabilities are rounding.
_LEAST_DOUBT = 1e-6
# Standard deviations of the prior on a log-slope and on an offset.
_SPREAD = np.array([0.5, 1.0])


def fit_calibration(
    predicted: Sequence[TaggedWord], gold: Sequence[Bundle], vocabulary: Vocabulary
) -> Calibration:
    """Platt scaling for each label: confidence = σ(slope · logit(probability) + offset).

    A label's line is the sum of three, for all labels, its category and itself. Each is drawn towards no
    change, so a label that is rare on dev follows its category, and a tiny dev set changes little.
    """
    labels = [(name, value) for name, values in vocabulary.categories.items() for value in values]
    number = {label: index for index, label in enumerate(labels)}
    in_category = np.array([[name == category for category in vocabulary.categories] for name, _ in labels])
    parts_of_label = np.hstack([np.ones((len(labels), 1)), in_category, np.eye(len(labels))])

    given = [
        (number[name, value], word.confidence[name], truth.get(name) == value)
        for word, truth in zip(predicted, gold, strict=True)
        for name, value in word.bundle.items()
    ]
    label, probability, right = np.array(given, dtype=float).reshape(-1, 3).T
    label, odds, sign = label.astype(int), _log_odds(probability), 2 * right - 1

    def loss_and_gradient(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        parts = flat.reshape(-1, 2)
        log_slope, offset = (parts_of_label @ parts)[label].T
        scaled = np.exp(log_slope) * odds
        error = expit(scaled + offset) - right
        by_label = np.stack([np.bincount(label, each, len(labels)) for each in (error * scaled, error)], 1)
        loss = np.square(parts / _SPREAD).sum() / 2 - log_expit(sign * (scaled + offset)).sum()
        return loss, (parts_of_label.T @ by_label + parts / _SPREAD**2).ravel()

    fitted = minimize(loss_and_gradient, np.zeros(2 * parts_of_label.shape[1]), jac=True, method="L-BFGS-B")
    lines = parts_of_label @ fitted.x.reshape(-1, 2)
    return {
        f"{name}={value}": (float(np.exp(log_slope)), float(offset))
        for (name, value), (log_slope, offset) in zip(labels, lines, strict=True)
    }


def calibrated(word: TaggedWord, calibration: Calibration) -> TaggedWord:
    lines = np.array([calibration[f"{name}={value}"] for name, value in word.bundle.items()]).reshape(-1, 2)
    odds = _log_odds(np.array([word.confidence[name] for name in word.bundle]))
    chances = expit(lines[:, 0] * odds + lines[:, 1])
    return TaggedWord(word.bundle, dict(zip(word.bundle, chances.tolist(), strict=True)))


def _log_odds(probability: NDArray[np.float64]) -> NDArray[np.float64]:
    return logit(probability.clip(_LEAST_DOUBT, 1 - _LEAST_DOUBT))
