"""Figures that sum up one curve, many results or several seeds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from math import hypot, sqrt
from statistics import fmean, stdev
from typing import TypeVar

from probing.schema.curves import Curves, Intervals
from probing.schema.fields import Record
from probing.schema.results import Result

PERCENTAGES = (50, 90, 95)

MILESTONES = (2, 10, 50)
"""The numbers of dimensions at which the paper compares results."""

Item = TypeVar("Item")

Key = TypeVar("Key", bound=Hashable)


def dimensions_to_reach(curves: Curves) -> dict[str, int | None]:
    """How many dimensions reach 50, 90 and 95% of the leading score's best. None where that is not above 0."""
    best = list(accumulate(getattr(curves, curves.lead.name), max))
    return {str(percent): steps_to_reach(best, percent) for percent in PERCENTAGES}


def steps_to_reach(curve: Sequence[float], percent: int) -> int | None:
    if not curve or curve[-1] <= 0:
        return None
    return next(step for step, score in enumerate(curve, 1) if score >= curve[-1] * (percent / 100))


def score_at(result: Result, metric: str, step: int) -> float:
    """A score with at most `step` dimensions: a selection that ran out of candidates keeps its last."""
    curve: list[float] = getattr(result.curves, metric)
    return curve[min(step, len(curve)) - 1]


def leading(layers: Sequence[Result]) -> Result:
    """The best on dev, or without dev scores the deepest. The best on test would be flattered by its luck."""
    if all(each.on_dev is not None for each in layers):
        return max(layers, key=lambda each: each.on_dev or 0)
    return max(layers, key=lambda each: each.layer)


def mean_at(results: Iterable[Result], metric: str, step: int) -> float:
    """Every result counts the same, whatever its number of tokens."""
    return fmean(score_at(result, metric, step) for result in results)


def mean_curve(results: Sequence[Result], metric: str) -> list[float]:
    return [mean_at(results, metric, step) for step in range(1, most_steps(results) + 1)]


def most_steps(results: Iterable[Result]) -> int:
    return max((len(result.dimensions) for result in results), default=0)


def milestones(results: Iterable[Result]) -> list[int]:
    """Those of the paper's milestones that these results reach, and their last step."""
    last = most_steps(results)
    return steps_up_to(last, MILESTONES) if last else []


def steps_up_to(last: int, steps: Iterable[int]) -> list[int]:
    """Those of `steps` that come before `last`, and then `last`."""
    return [*(step for step in steps if step < last), last]


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Estimate(Record):
    """A score with its 95% interval, where there is one."""

    mean: float
    low: float | None = None
    high: float | None = None


def estimate(
    curves: Curves, intervals: Intervals | None, metric: str | None = None, step: int | None = None
) -> Estimate:
    """A score on the first `step` dimensions. By default, the leading score on them all."""
    ends = (curves, intervals.low, intervals.high) if intervals else (curves,)
    scores = (getattr(end, metric or curves.lead.name)[:step][-1] for end in ends)
    return Estimate(**dict(zip(("mean", "low", "high"), scores, strict=False)))


def averaged(estimates: Iterable[Estimate]) -> Estimate:
    """The mean of scores on the same test examples. Their errors do not cancel, so their intervals are averaged too."""
    each = [one.model_dump(exclude_none=True) for one in estimates]
    return Estimate(
        **{end: fmean(one[end] for one in each) for end in each[0] if all(end in one for one in each)}
    )


def mean_of(replicates: Iterable[Estimate]) -> Estimate:
    """The mean over seeds. Its interval combines Student's t over the seeds with the test set's own, in quadrature.

    Seeds that share a test set say nothing of its sampling error, so their spread alone would be too narrow.
    """
    from scipy.special import stdtrit  # noqa: PLC0415 (SciPy)

    replicates = list(replicates)
    if len(replicates) == 1:
        return replicates[0]
    scores = [each.mean for each in replicates]
    mean = fmean(scores)
    seeds = stdtrit(len(scores) - 1, 0.975) * stdev(scores) / sqrt(len(scores))
    below = [each.mean - each.low for each in replicates if each.low is not None]
    above = [each.high - each.mean for each in replicates if each.high is not None]
    # No score exceeds 1, and none is taken below 0 unless a seed's own interval goes there.
    floor = min(0, *scores, *(each.low for each in replicates if each.low is not None))
    low, high = mean - hypot(seeds, fmean(below or [0])), mean + hypot(seeds, fmean(above or [0]))
    return Estimate(mean=mean, low=max(low, floor), high=min(high, 1))
