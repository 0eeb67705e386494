"""A label that is one of a few classes: how it is learnt, and how it is scored."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.probe.classes.blended import Blend
from probing.probe.classes.cautions import cautions, overconfidence, shifted_shares
from probing.probe.classes.fitting import BlendModel
from probing.probe.classes.scores import ClassScores, calibration
from probing.probe.examples import Examples, check_learnable
from probing.probe.target import Fitted
from probing.progress import Progress, no_progress
from probing.schema.probe_options import Engine, ProbeOptions
from probing.stats import metrics
from probing.stats.bootstrap import Floats

if TYPE_CHECKING:
    from probing.probe.gaussian.classifier import GaussianProbe
    from probing.probe.gaussian.model import GaussianModel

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
        splits, messages = fitted.splits, cautions(fitted.splits.parts, fitted.dimensions, options)
        # Folds all have the same shares, whatever the splits had.
        shifted = len(fitted.scores.labels) == len(splits.test) and shifted_shares(
            splits, fitted.probe.log_priors, lambda: _log_proba(fitted.probe, splits.test)[-1]
        )
        # A shift accounts for a negative NMI, except under the paper's estimator, whose own fault is greater.
        if options.estimator == "map" or not shifted:
            messages += overconfidence(fitted.curves, options)
        return messages + (shifted or [])

    def details(self, fitted: Fitted) -> dict[str, Any]:
        test, scores = fitted.splits.test, cast(ClassScores, fitted.scores)
        confusion = metrics.confusion_matrix(scores.predictions[-1], scores.labels, len(self.values))
        return {
            "entropy": float(metrics.entropy(confusion.sum(1))),
            "majority_accuracy": float(confusion.sum(1).max() / confusion.sum()),
            "full_accuracy": cast(ClassFit, fitted.model).full_accuracy(test),
            "per_value": metrics.value_scores(confusion, self.values),
            "confusion": confusion.tolist(),
        }


def _log_proba(probe: Classifier, examples: Examples) -> Floats:
    """(steps, examples, values). Examples that share a vector tie exactly."""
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
