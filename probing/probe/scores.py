"""The records in which a probe's scores are reported. Light: no arrays and no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Curves:
    """Test scores after each step of selection: entry `t` is for the first `t + 1` dimensions."""

    mi: list[float]
    """`entropy + mean log₂ p(value | vector)`, in bits. May be negative."""
    nmi: list[float]
    """`mi / entropy`."""
    lbmi: list[float]
    """The running maximum of `mi`, never below 0."""
    lbnmi: list[float]
    """The running maximum of `nmi`, never below 0."""
    accuracy: list[float]
    lba: list[float]
    """The running maximum of `accuracy`."""


@dataclass(frozen=True)
class ValueScores:
    """How well one value is told from the others, on test, with all the selected dimensions."""

    precision: float
    recall: float
    f1: float
    tokens: int
