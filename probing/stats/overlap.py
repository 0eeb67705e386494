"""Do datasets share dimensions? Exact tests for each pair, and the correction for their number."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

from probing.schema.fields import Record
from probing.schema.results import Result

SIGNIFICANCE = 0.05
_NEXT_TO_NOTHING = 0.05


class Overlap(Record):
    """The dimensions that two datasets both selected, for one model, layer and attribute.

    With several seeds, `shared` and `dimensions` are those of the median seed.
    """

    first: str
    second: str
    shared: int
    dimensions: list[int]
    expected: float
    """How many two random choices of the same sizes would share."""
    p_value: float
    """The chance that they would share at least as many."""
    p_holm: float
    """Adjusted over every test of the study. The first release adjusted within one layer and attribute."""
    shared_by_seed: list[int] = []
    chance_range: tuple[int, int] | None = None
    """Two random choices share this many, or something between, at least 95% of the time."""
    same_values: bool | None = None
    """False where the datasets were probed on different values."""
    expected_favoured: float | None = None
    """How many dimensions one dataset shares with the other's selection for a different attribute."""
    p_favoured: float | None = None
    """The p-value against that rate, in place of a random choice. None unless another attribute was probed."""
    p_favoured_holm: float | None = None
    encoded: bool = True
    """False where either probe found next to nothing. What the two share is then not the label, and is not claimed."""

    @property
    def significant(self) -> bool:
        return self.encoded and self.p_holm < SIGNIFICANCE

    @property
    def specific(self) -> bool:
        return self.encoded and self.p_favoured_holm is not None and self.p_favoured_holm < SIGNIFICANCE


def overlap(first: str, second: str, one: Result, other: Result, across: Sequence[int] = ()) -> Overlap:
    """The overlap of two results. `across` counts what each shares with the other dataset's other attributes."""
    shared = sorted(set(one.dimensions) & set(other.dimensions))
    sizes = len(one.dimensions), len(other.dimensions)
    # A constant dimension can never be chosen. Counting it would make chance look rarer than it is.
    candidates = one.width - max(one.constant_dimensions, other.constant_dimensions)
    candidates = max(candidates, sum(sizes) - len(shared))
    p_value = hypergeometric_tail(len(shared), *sizes, candidates)
    # Fisher's exact test of the two rates, since the rate across attributes is itself an estimate.
    k = max(sizes)
    p_favoured = hypergeometric_tail(len(shared), k, len(shared) + sum(across), k * (1 + len(across)))
    return Overlap(
        first=first,
        second=second,
        shared=len(shared),
        dimensions=shared,
        expected=sizes[0] * sizes[1] / candidates,
        p_value=p_value,
        p_holm=p_value,
        shared_by_seed=[len(shared)],
        chance_range=chance_range(*sizes, candidates),
        same_values=one.values == other.values,
        expected_favoured=fmean(across) if across else None,
        p_favoured=max(p_value, p_favoured) if across else None,
        encoded=_encodes(one) and _encodes(other),
    )


def _encodes(result: Result) -> bool:
    """Whether the leading score is not negligible, and some score is clearly above chance."""
    low = (result.intervals.low if result.intervals else result.curves).named()
    clear = any(low[score.name][-1] > (score.chance or 0) for score in result.curves.against_chance)
    return clear and result.curves.last >= _NEXT_TO_NOTHING


def over_seeds(replicates: Sequence[Overlap]) -> Overlap:
    median = sorted(replicates, key=lambda each: each.p_value)[len(replicates) // 2]
    expected = [each.expected_favoured for each in replicates if each.expected_favoured is not None]
    favoured = [each.p_favoured for each in replicates if each.p_favoured is not None]
    return median.model_copy(
        update={
            "p_value": combined([each.p_value for each in replicates]),
            "shared_by_seed": [each.shared for each in replicates],
            "same_values": all(each.same_values for each in replicates),
            "encoded": 2 * sum(each.encoded for each in replicates) > len(replicates),
            "expected_favoured": fmean(expected) if expected else None,
            "p_favoured": combined(favoured) if favoured else None,
        }
    )


def combined(p_values: Sequence[float]) -> float:
    """One p-value from several, by Rüger's rule at the median, which holds however the tests depend on each other."""
    rank = len(p_values) // 2 + 1
    return min(1.0, sorted(p_values)[rank - 1] * len(p_values) / rank)


def corrected(overlaps: Sequence[Overlap]) -> list[Overlap]:
    """With each kind of p-value adjusted over all of these."""
    plain = holm([each.p_value for each in overlaps])
    favoured = iter(holm([each.p_favoured for each in overlaps if each.p_favoured is not None]))
    return [
        each.model_copy(
            update={"p_holm": p_holm, "p_favoured_holm": None if each.p_favoured is None else next(favoured)}
        )
        for each, p_holm in zip(overlaps, plain, strict=True)
    ]


@lru_cache(maxsize=1024)
def chance_range(first: int, second: int, candidates: int) -> tuple[int, int]:
    """The overlaps that are not significant. The test is one-sided, so they start at the smallest possible."""
    return max(0, first + second - candidates), int(_by_chance(first, second, candidates).isf(SIGNIFICANCE))


@lru_cache(maxsize=1024)
def hypergeometric_tail(shared: int, first: int, second: int, candidates: int) -> float:
    """P(two random subsets of these sizes share at least `shared`)."""
    return float(_by_chance(first, second, candidates).sf(shared - 1))


@lru_cache(maxsize=1024)
def _by_chance(first: int, second: int, candidates: int) -> Any:
    from scipy.stats import hypergeom  # noqa: PLC0415 (those who only read a study's results need no SciPy)

    return hypergeom(candidates, first, second)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment: the i-th smallest of n is multiplied by n − i + 1, and order is kept."""
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
