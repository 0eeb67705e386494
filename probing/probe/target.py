"""What kind of thing a label is. Selection, the checks and the pipeline go by this, and name no score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from probing.probe.examples import Examples
from probing.progress import Progress, no_progress
from probing.schema.curves import Curves
from probing.schema.probe_options import ProbeOptions
from probing.stats.bootstrap import Floats
from probing.stats.scores import Scores


@dataclass(frozen=True)
class Outline:
    """Each value's distribution. It is for drawing, so nothing is spent on calibrating it."""

    means: Floats  # (values, dimensions)
    covariances: Floats  # (values, dimensions, dimensions)
    unmap: Callable[[Floats], Floats] | None = None
    """The way back to the model's own units, where the fit is to mapped dimensions."""


class Fit(Protocol):
    """An estimator's fit to all the dimensions."""

    @property
    def device(self) -> str: ...

    @property
    def settings(self) -> dict[str, float]:
        """As used: given, or chosen by cross-validation."""

    def marginal(self, dimensions: list[int]) -> Any:
        """The probe on these dimensions alone."""

    def outline(self, dimensions: list[int]) -> Outline | None: ...


class Target(Protocol):
    @property
    def values(self) -> list[Any]:
        """The classes, by whose places the examples are labelled. A numeric label has none."""

    def check_test(self, test: Examples) -> None:
        """Refuse examples on which no score would mean anything."""

    def learn(
        self, train: Examples, dev: Examples, options: ProbeOptions, progress: Progress = no_progress
    ) -> tuple[Fit, Any]:
        """The fit, and the probe on the `dimensions` selected with it. The test split has no way in."""

    def score(self, probe: Any, examples: Examples) -> Scores: ...

    def responses(self, examples: Examples) -> Floats:
        """What a baseline's ridge regression is fitted to: (examples, outputs)."""

    def calibrated(self, outputs: Floats, examples: Examples) -> Callable[[Floats, Examples], Scores]:
        """From that regression's outputs for held-out examples, the way to score its outputs for others."""

    def cautions(self, fitted: "Fitted", options: ProbeOptions) -> list[str]:
        """What the reader of this selection should know."""

    def details(self, fitted: "Fitted") -> dict[str, Any]:
        """The fields of a result that only this kind of label has."""


@dataclass(frozen=True)
class Splits:
    """Everything that a probe sees."""

    target: Target
    train: Examples
    dev: Examples
    test: Examples

    @property
    def parts(self) -> tuple[Examples, Examples, Examples]:
        return self.train, self.dev, self.test


@dataclass(frozen=True)
class Fitted:
    """A selection, with the fit behind it, which may hold gigabytes."""

    splits: Splits
    model: Fit
    probe: Any
    scores: Scores
    """On test or, with folds, on every example, each by the probe that was selected without it."""
    curves: Curves

    @property
    def dimensions(self) -> list[int]:
        return self.probe.dimensions
