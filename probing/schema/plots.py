"""What a result's figures show beyond the result itself."""

from typing import Literal

from probing.schema.fields import Record

MASSES = (0.5, 0.9)
"""The share of each value's fitted distribution that its contours enclose."""

Points = list[list[float]]


class Plane(Record):
    """A sample of the test examples on one or two dimensions, and the probe there."""

    dimensions: list[int]
    names: list[str]
    forms: list[str]
    labels: list[int]
    points: Points
    contours: list[list[Points]]
    """For each of the masses, a line for each value. Empty where none are drawn."""


class Trends(Record):
    """A numeric label: what was predicted of the scored examples, and where test's lie on the leading dimensions."""

    truths: list[float]
    predictions: list[float]
    numbers: list[float]
    activations: Points
    """For each leading dimension, its value on the examples that `numbers` label."""


class Plots(Record):
    planes: list[Plane] = []
    """The two best dimensions, then each pair that was asked for."""
    trends: Trends | None = None


class Undrawn(Record):
    """`undrawn.json`, in which release 0.2 left a probe's figures to be drawn by a background process."""

    format_version: Literal[1] = 1
    plots: dict[str, Plots]
    """By the result's folder."""
