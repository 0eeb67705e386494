"""A label that is one of a few classes: how it is learnt, how it is scored, and what to warn of."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.special import chdtri, log_softmax, rel_entr, softmax

from probing.devices import in_threads, resolve_device
from probing.errors import DimprobeError
from probing.probe.classes.experts import Blend, Integers, softmax_loss
from probing.probe.classes.fitting import BlendModel
from probing.probe.examples import OUTLIER, Examples, Fitted, check_learnable, outlier_size
from probing.progress import Progress, no_progress
from probing.schema.curves import Curves
from probing.schema.probe_request import Engine, ProbeOptions
from probing.stats.intervals import Floats, ScoreTerms
from probing.stats.scores import (
    Scores,
    auroc_contributions,
    confusion_matrix,
    entropy,
    greatest_influence,
    value_scores,
)

if TYPE_CHECKING:
    from probing.probe.gaussian.model import GaussianModel, GaussianProbe


# In `calibration`: the least slope, which keeps the examples in order for AUROC, and the L2 penalty.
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
        """From log-probabilities of shape (steps, examples, values)."""
        auroc = in_threads(lambda step: auroc_contributions(step, labels), list(log_proba))
        true = log_proba[:, np.arange(len(labels)), labels]
        return cls(labels, true, log_proba.min(2), log_proba.argmax(2), np.stack(list(auroc)))

    def terms(self) -> dict[str, ScoreTerms]:
        counts, examples = np.bincount(self.labels), len(self.labels)
        surprisals = -np.log2(counts[self.labels] / examples)
        gains, entropy = self.log_probabilities / np.log(2) + surprisals, surprisals.mean()
        # The lower bound allows for one mistake that the test set happened to lack. It costs what the probe's least
        # likely label would, but at odds no longer than _LONGEST_ODDS. Greater overconfidence shows in the mistakes
        # that were seen.
        floor = -np.log(_LONGEST_ODDS * np.count_nonzero(counts))
        costliest = self.least_log_probabilities.min(1).clip(min=floor) / np.log(2) + entropy
        worst, best = np.minimum(costliest, gains.min(1)), gains.max(1)
        # The Miller–Madow correction: a sample's entropy is too low by about this much.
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
    """Fit a map from a regression's outputs to log-probabilities, both (examples, values).

    It is a logistic regression on the outputs, which is pulled toward one slope for all, as in Platt scaling. Each
    value may draw on the others' outputs, since least squares masks a class that lies between two others.
    """
    values, centre = outputs.shape[1], outputs.mean(0)
    scale = np.sqrt(outputs.var(0).mean()) or 1.0
    priors = (np.bincount(labels, minlength=values) + 0.5) / (len(labels) + values / 2)

    def standard(outputs: Floats) -> Floats:
        return np.vstack([((outputs - centre) / scale).T, np.ones(len(outputs))])

    def mixed(flat: Floats, inputs: Floats) -> Floats:
        return inputs[:-1] + flat[1:].reshape(values, values + 1) @ inputs

    # The weights on other values' outputs are many, so their penalty grows fast with the number of values.
    inputs, pulls = standard(outputs), np.full((values, values + 1), _PULL * values**3 / 8)
    pulls[:, -1] = pulls[range(values), range(values)] = _PULL
    pulls = np.append(_PULL, pulls)

    def loss(flat: Floats) -> tuple[float, Floats]:
        unscaled = mixed(flat, inputs)
        errors = flat[0] * unscaled + np.log(priors)[:, None]
        total = softmax_loss(errors, labels).sum() + (pulls * flat) @ flat / 2
        return total, np.append((errors * unscaled).sum(), flat[0] * errors @ inputs.T) + pulls * flat

    limits = Bounds(np.append(_LEAST_SLOPE, np.full(len(pulls) - 1, -np.inf)))
    best = minimize(loss, np.eye(1, len(pulls))[0], jac=True, method="L-BFGS-B", bounds=limits).x
    smoothing = 1 / (1 + len(labels))

    def log_proba(outputs: Floats) -> Floats:
        proba = softmax(best[0] * mixed(best, standard(outputs)).T + np.log(priors), axis=1)
        return np.log((1 - smoothing) * proba + smoothing * priors)

    return log_proba


_SAMPLED = 2000
_CLEARLY_NEGATIVE = -0.05
# Label shift is reported if it costs this much NMI and is significant at this level.
_COSTLY_SHIFT, _SHIFT_BY_CHANCE = 0.03, 0.001


def cautions(parts: Sequence[Examples], dimensions: list[int], options: ProbeOptions) -> list[str]:
    """Warnings about outliers, sparse or duplicate dimensions, and a selection that stopped early.

    Train comes first.
    """
    messages, train, robust = [], parts[0], options.estimator == "blend"
    remedy = f"That can wreck the {options.estimator} estimator: use estimator 'blend'."
    if len(dimensions) < options.k:
        others = "the others are constant, or copies of these" if robust else "no others vary"
        messages.append(f"Selection stopped at {len(dimensions)} of {options.k} dimensions: {others}.")
    for part in filter(len, parts):
        sizes = part.extent.sizes
        if count := (sizes > outlier_size(train)).sum():
            messages.append(
                f"Outliers: {count:,} of the {len(part):,} {part.name} vectors hold a number over {OUTLIER} times "
                f"the usual largest (up to {sizes.max():.3g}, in row {part.rows[sizes.argmax()]}). "
                + ("They were kept, with their influence limited." if robust else remedy)
            )
    if not robust:
        columns = train.take(slice(None, None, math.ceil(len(train) / _SAMPLED))).columns(dimensions)
        if count := ((columns == 0).mean(0) > 0.9).sum():
            messages.append(f"{count} of the selected dimensions are sparse: over 90% zeros. {remedy}")
        filled = columns.T[columns.any(0)]
        if count := len(filled) - len(np.unique(filled, axis=0)):
            messages.append(
                f"{count} of the selected dimensions are duplicates of others. Estimator 'blend' skips those."
            )
    return messages


def _test_shares(fitted: Fitted) -> Floats | None:
    """The values' shares in test, if they differ from those that the probe learnt by enough to lower NMI."""
    labels, priors = fitted.splits.test.labels, np.exp(fitted.probe.log_priors)
    if len(fitted.scores.labels) != len(labels):  # Folds are stratified.
        return None
    shares = np.bincount(labels, minlength=len(priors)) / len(labels)
    by_chance = chdtri(len(priors) - 1, _SHIFT_BY_CHANCE) / (2 * len(labels))
    is_costly = rel_entr(shares, priors).sum() >= max(_COSTLY_SHIFT * entropy(shares) * np.log(2), by_chance)
    return shares if is_costly else None


def shifted_shares(fitted: Fitted) -> list[str]:
    """A warning if the values' frequencies differ between train and test."""
    if (shares := _test_shares(fitted)) is None:
        return []
    test, log_priors = fitted.splits.test, fitted.probe.log_priors
    corrected = log_softmax(
        _log_proba(fitted.probe, test)[-1] + np.log(shares.clip(min=1e-300)) - log_priors, axis=1
    )
    nmi = 1 + corrected[np.arange(len(test)), test.labels].mean() / (entropy(shares) * np.log(2))
    priors = np.exp(log_priors)
    most = (shares - priors).argmax()
    return [
        f"The values' shares differ between train and test: {fitted.splits.target.values[most]!r} is "
        f"{priors[most]:.0%} of train and {shares[most]:.0%} of test. That lowers NMI, but not AUROC. With the priors "
        f"corrected to test's shares, NMI is {nmi:z.2f}."
    ]


def overconfidence(curves: Curves, options: ProbeOptions) -> list[str]:
    if options.estimator == "map" and min(curves.nmi) < 0:
        return [
            f"NMI is negative (down to {min(curves.nmi):.2f}): the paper's estimator is overconfident on small "
            "training sets, so this does not show that the information is absent. Use the default estimator, 'blend'."
        ]
    if curves.nmi[-1] < _CLEARLY_NEGATIVE:
        return [
            f"NMI is negative ({curves.nmi[-1]:.2f}): the probe trusts a pattern that the test examples lack. Read it "
            "as zero. Either there are too few examples, or test differs from train."
        ]
    return []


ClassFit: TypeAlias = "GaussianModel | BlendModel"
Classifier: TypeAlias = "GaussianProbe | Blend"


@dataclass(frozen=True)
class Classes:
    values: list[Any]

    def check_test(self, test: Examples) -> None:
        _check_mixed(test, self.values)

    def learn(
        self, train: Examples, dev: Examples, options: ProbeOptions, progress: Progress = no_progress
    ) -> tuple[ClassFit, Classifier]:
        _check_labels(train, dev, self.values, options)
        progress("selecting", 0, options.k)
        if options.engine != "auto":
            _check_engine(options.engine, options.device)
        check_learnable(train, dev)
        if options.estimator == "blend":
            blend = BlendModel(train, dev, len(self.values), options)
            return blend, blend.select(progress)
        from probing.probe.gaussian.model import GaussianModel  # noqa: PLC0415 (torch)

        gaussians = GaussianModel(train, dev, self.values, options)
        return gaussians, gaussians.select(progress)

    def score(self, probe: Classifier, examples: Examples) -> ClassScores:
        return ClassScores.of(_log_proba(probe, examples), examples.labels)

    def responses(self, examples: Examples) -> Floats:
        return np.eye(len(self.values))[examples.labels]

    def calibrated(self, outputs: Floats, examples: Examples) -> Callable[[Floats, Examples], ClassScores]:
        log_proba = calibration(outputs, examples.labels)
        return lambda outputs, others: ClassScores.of(log_proba(outputs)[None], others.labels)

    def cautions(self, fitted: Fitted, options: ProbeOptions) -> list[str]:
        messages, shifted = cautions(fitted.splits.parts, fitted.dimensions, options), shifted_shares(fitted)
        # Label shift explains a negative NMI, except under the paper's estimator, whose overconfidence matters more.
        if options.estimator == "map" or not shifted:
            messages += overconfidence(fitted.curves, options)
        return messages + shifted

    def details(self, fitted: Fitted) -> dict[str, Any]:
        test, scores = fitted.splits.test, cast(ClassScores, fitted.scores)
        confusion = confusion_matrix(scores.predictions[-1], scores.labels, len(self.values))
        return {
            "entropy": float(entropy(confusion.sum(1))),
            "majority_accuracy": float(confusion.sum(1).max() / confusion.sum()),
            "full_accuracy": cast(ClassFit, fitted.model).full_accuracy(test),
            "per_value": value_scores(confusion, self.values),
            "confusion": confusion.tolist(),
            "is_distorted": _test_shares(fitted) is not None,
        }


def _log_proba(probe: Classifier, examples: Examples) -> Floats:
    """The probe's log-probabilities, (steps, examples, values). Examples that share a vector get identical ones."""
    _, distinct, copies = np.unique(examples.rows, return_index=True, return_inverse=True)
    log_proba = probe.prefix_log_proba(examples.take(distinct).columns(probe.dimensions))
    return log_proba.mT.take(copies, axis=2).mT


def _check_engine(engine: Engine, device: str) -> None:
    on_cpu = resolve_device(device).type == "cpu"
    if engine == "triton" and (
        not find_spec("triton") or (on_cpu and not os.environ.get("TRITON_INTERPRET"))
    ):
        raise DimprobeError("The triton engine needs Triton and a GPU. Use engine 'auto'.", field="engine")
    if engine == "numba" and not on_cpu:
        raise DimprobeError("The numba engine needs device 'cpu'. Or use engine 'auto'.", field="engine")


def _check_labels(train: Examples, dev: Examples, values: list[Any], options: ProbeOptions) -> None:
    counts = np.bincount(train.labels, minlength=len(values))
    if counts.min() < 2:
        raise DimprobeError(
            f"Value {values[counts.argmin()]!r} has {counts.min()} training example(s), and a Gaussian "
            "needs at least 2. Leave that value out (in a request, raise min_types)."
        )
    _check_mixed(train, values)
    if not options.learns_from_dev and not len(dev):
        raise DimprobeError("There are too few examples or groups to set a dev split aside. Add some.")
    if options.learns_from_dev and train.groups is not None and dev.groups is not None:
        labels = np.concatenate([train.labels, dev.labels])
        groups = np.concatenate([train.groups, dev.groups])
        for index, value in enumerate(values):
            if not np.ptp(groups[labels == index]):
                raise DimprobeError(
                    f"Value {value!r} occurs in one group only, so no other group can show whether it "
                    "generalises. Leave that value out, or use smaller groups."
                )


def _check_mixed(examples: Examples, values: list[Any]) -> None:
    if not len(examples):
        raise DimprobeError(f"There are no {examples.name} examples.")
    if not np.ptp(examples.labels):
        raise DimprobeError(
            f"Every {examples.name} example has the value {values[examples.labels[0]]!r}, and with one class "
            "there is nothing to tell apart. Add examples of another value."
        )
