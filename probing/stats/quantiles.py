"""Dividing numbers into ranges of about equal size."""

import numpy as np
from numpy.typing import NDArray

RANGES = 5
"""Splits, folds and the prefilter are stratified by this many ranges of a numeric label."""


def quantile_edges(numbers: NDArray[np.float64], ranges: int) -> NDArray[np.float64]:
    """The lowest number of each range but the first. Ties stay together, so there may be fewer, but none is empty."""
    distinct, counts = np.unique(numbers, return_counts=True)
    places = ((counts.cumsum() - counts / 2) * ranges / len(numbers)).astype(np.int64)
    return distinct[1:][np.diff(places) > 0]


def ranges_of(numbers: NDArray[np.float64], among: NDArray[np.float64]) -> NDArray[np.int64]:
    """Into which of the `RANGES` of `among` each number falls."""
    return np.searchsorted(quantile_edges(among, RANGES), numbers, side="right")


def range_names(ranges: list[NDArray[np.float64]]) -> list[str]:
    """As in "1200 to 1500", from the numbers in each, with as few digits as tell the ranges apart."""

    def names(digits: int) -> list[str]:
        ends = ([_rounded(end, digits) for end in (each.min(), each.max())] for each in ranges)
        return [" to ".join(dict.fromkeys(two)) for two in ends]

    return next(found for digits in (4, 6, 10, 17) if len(set(found := names(digits))) == len(ranges))


def _rounded(number: float, digits: int) -> str:
    """A whole number keeps all its digits."""
    return f"{number:.0f}" if 10**digits <= abs(number) < 1e15 else f"{number:z.{digits}g}"
