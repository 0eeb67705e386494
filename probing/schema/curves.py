"""Scores against the number of dimensions, by name. What shows or logs them loops over the names."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, Self

from pydantic import Field

from probing.schema.fields import Record


@dataclass(frozen=True)
class Score:
    name: str
    """Its field, its column in tidy rows, and its key in MLflow."""
    label: str
    meaning: str
    """Completes "LABEL is"."""
    best: "Score | None" = None
    """The curve of its running maximum."""
    reference: "Score | None" = None
    """What it should beat: a field of the result or the control, and a level line in figures."""
    bounds: tuple[float, float] = (-math.inf, 1.0)
    chance: float | None = None
    """What a probe that knows nothing scores, where that is the same for every dataset."""


HEADLINES = (
    Score(
        "nmi",
        "NMI",
        "the share of the label's information that the dimensions give",
        best=Score("lbnmi", "LBNMI", "the best NMI so far, and at least 0", bounds=(0, 1)),
        chance=0.0,
    ),
    Score(
        "auroc",
        "AUROC",
        "how often an example of a value is ranked above one of another; chance is 0.5",
        bounds=(0, 1),
        chance=0.5,
    ),
    Score(
        "accuracy",
        "Accuracy",
        "the share of test examples that the probe gets right",
        best=Score("lba", "LBA", "the best accuracy so far", bounds=(0, 1)),
        bounds=(0, 1),
        reference=Score(
            "majority_accuracy", "Majority", "the accuracy of always giving the commonest test value"
        ),
    ),
    Score("r2", "R²", "the share of the label's variance that the dimensions predict", chance=0.0),
    Score(
        "spearman",
        "Spearman",
        "the correlation between the ranks of the predicted and the true numbers",
        bounds=(-1, 1),
        chance=0.0,
    ),
)
"""The curves that tables and figures show, in order. The first that a result has leads it.

Any other curve, such as `mi`, is only in the rows and in MLflow.
"""
RUNNING_MAXIMA = {"lbmi": "mi", "lbnmi": "nmi", "lba": "accuracy"}

OptionalCurve = Annotated[list[float], Field(exclude_if=lambda curve: not curve)]
"""A curve that older results, or other kinds of label, lack. JSON then omits it."""


def optional_curve() -> Any:
    return field(default_factory=list, kw_only=True)


def within_bounds(name: str, scores: Iterable[float]) -> list[float]:
    ranges = {each.name: each.bounds for each in with_maxima(HEADLINES)}
    low, high = ranges.get(name, (-math.inf, math.inf))
    return [float(min(max(score, low), high)) for score in scores]


@dataclass(frozen=True)
class Curves:
    """Test scores after each step of selection: entry `t` is for the first `t + 1` dimensions."""

    mi: list[float]
    """`entropy + mean log₂ p(value | vector)`, in bits. May be negative. A number's value is its quantile bin."""
    nmi: OptionalCurve = field(default_factory=list)
    """`mi / entropy`."""
    lbmi: list[float] = field(default_factory=list)
    """The running maximum of `mi`, never below 0."""
    lbnmi: OptionalCurve = field(default_factory=list)
    """The running maximum of `nmi`, never below 0."""
    accuracy: OptionalCurve = field(default_factory=list)
    lba: OptionalCurve = field(default_factory=list)
    """The running maximum of `accuracy`."""
    auroc: OptionalCurve = optional_curve()  # noqa: RUF009 (a field)
    """The area under the ROC curve of each value against the rest, averaged over the values."""
    r2: OptionalCurve = optional_curve()  # noqa: RUF009 (a field)
    """Of a numeric label: 1 − the mean squared error over the test labels' variance."""
    spearman: OptionalCurve = optional_curve()  # noqa: RUF009 (a field)
    """Of a numeric label: Spearman's ρ between the predicted and the true numbers."""

    @classmethod
    def of(cls, curves: Mapping[str, list[float]]) -> Self:
        """Curves from the raw scores, with their running maxima added. Those that are not given are empty."""
        found = {name: within_bounds(name, curve) for name, curve in curves.items()}
        for maximum, name in RUNNING_MAXIMA.items():
            found[maximum] = list(accumulate(found.setdefault(name, []), max, initial=0.0))[1:]
        return cls(**found)

    def named(self) -> dict[str, list[float]]:
        """The curves that this kind of label has, by name."""
        return {name: curve for name, curve in vars(self).items() if curve}

    @property
    def headlines(self) -> list[Score]:
        return [score for score in HEADLINES if getattr(self, score.name, None)]

    @property
    def lead(self) -> Score:
        return self.headlines[0]

    @property
    def against_chance(self) -> list[Score]:
        """The headline scores that have a fixed chance level, and so can be compared across datasets."""
        return [score for score in self.headlines if score.chance is not None] or [self.lead]

    @property
    def last(self) -> float:
        """The leading score with all the dimensions."""
        return self.named()[self.lead.name][-1]

    @property
    def by_rank(self) -> Score:
        """AUROC or Spearman's ρ, which neither a shift in the labels' shares nor a few extreme labels can sway."""
        return self.against_chance[-1]


def with_maxima(scores: Iterable[Score]) -> list[Score]:
    """Each score once, followed by its running maximum where it has one."""
    return [each for score in dict.fromkeys(scores) for each in (score, score.best) if each]


class Intervals(Record):
    """Pointwise 95% bootstrap intervals over test sentences."""

    low: Curves
    high: Curves
    resamples: int


@dataclass(frozen=True)
class Difference:
    """The first result's score minus the second's."""

    estimate: float
    low: float
    high: float
    """With `low`, a 95% bootstrap interval over sentences."""
    p_value: float
    """Two-sided: the level at which that interval would just reach 0."""

    @property
    def sign(self) -> int:
        """1 or −1 where both the interval and the test show which is better, and otherwise 0."""
        if self.p_value >= 0.05 or self.low <= 0 <= self.high:
            return 0
        return 1 if self.low > 0 else -1
