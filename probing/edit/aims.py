"""Where steering moves some dimensions, given each value's mean on them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from probing.edit.edits import Edit
from probing.errors import DimprobeError
from probing.schema.results import Result
from probing.stats.bootstrap import Floats
from probing.wording import listing

_MOST_LISTED = 20


@dataclass(frozen=True)
class Aim:
    """A weighted sum of the values' means: the shift to add, or to erase, the point to set the dimensions to."""

    weights: Floats  # (values,)
    erases: bool = False

    @classmethod
    def of(cls, toward: str | None, result: Result, counts: list[int]) -> Self:
        """With no value, it erases."""
        shares = np.array(counts) / sum(counts)
        if toward is None:
            return cls(shares, erases=True)
        if not result.values and toward.casefold() not in ("low", "high"):
            return cls(_along_the_line(toward, result, shares))
        value = _place_of(toward, result)
        weights = -shares / (1 - shares[value])
        weights[value] = 1
        return cls(weights)

    def edit(self, dimensions: list[int] | None, means: Floats) -> Edit:
        """At strength 1. `means` is (values, dimensions)."""
        return Edit("set" if self.erases else "add", dimensions, torch.tensor(self.weights @ means).float())


def _place_of(toward: str, result: Result) -> int:
    if not result.values:
        return 0 if toward.casefold() == "low" else -1
    alike = [value for value in result.values if value.casefold() == toward.casefold()]
    if toward not in result.values and len(alike) != 1:
        raise DimprobeError(
            f"{result.attribute} has no value {toward!r}. Its values are {listing(result.values, _MOST_LISTED)}.",
            field="toward",
        )
    return result.values.index(toward if toward in result.values else alike[0])


def _along_the_line(toward: str, result: Result, shares: Floats) -> Floats:
    """From the mean label to this one, on the least-squares line through the ranges' means."""
    try:
        number = float(toward)
    except ValueError:
        number = math.nan
    low, high = result.ranges[0].low, result.ranges[-1].high
    if not low <= number <= high:
        raise DimprobeError(
            f"{result.attribute} is a number from {low:g} to {high:g}. Give one of those, high or low; to go "
            "further, raise the strength.",
            field="toward",
        )
    labels = np.array([each.mean for each in result.ranges])
    centred = labels - shares @ labels
    return (number - shares @ labels) * shares * centred / (shares @ centred**2)
