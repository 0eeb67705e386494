"""Do treebanks share dimensions? An exact test for each pair, corrected for the number of pairs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import Any

from probing.schema.fields import Record
from probing.schema.results import Result

SIGNIFICANCE = 0.05


class Overlap(Record):
    """The dimensions that two results for one model, layer and attribute both selected."""

    first: str
    second: str
    shared: int
    dimensions: list[int]
    expected: float
    """How many two random choices of the same sizes would share."""
    p_value: float
    """The chance that they would share at least as many."""
    p_holm: float
    """Adjusted over all pairs for this model, layer and attribute."""

    @property
    def significant(self) -> bool:
        return self.p_holm < SIGNIFICANCE


def pairwise_overlaps(results: Mapping[str, Result]) -> list[Overlap]:
    """Every pair of these named results, which must come from the same vector space."""
    pairs: list[dict[str, Any]] = []
    for (first, one), (second, other) in combinations(results.items(), 2):
        shared = sorted(set(one.dimensions) & set(other.dimensions))
        sizes = len(one.dimensions), len(other.dimensions)
        # A constant dimension can never be chosen. Counting it would make chance look rarer than it is.
        candidates = one.width - max(one.constant_dimensions, other.constant_dimensions)
        candidates = max(candidates, sum(sizes) - len(shared))
        pairs.append(
            {
                "first": first,
                "second": second,
                "shared": len(shared),
                "dimensions": shared,
                "expected": sizes[0] * sizes[1] / candidates,
                "p_value": hypergeometric_tail(len(shared), *sizes, candidates),
            }
        )
    adjusted = holm([pair["p_value"] for pair in pairs])
    return [Overlap(**pair, p_holm=p_holm) for pair, p_holm in zip(pairs, adjusted, strict=True)]


@lru_cache(maxsize=1024)
def hypergeometric_tail(shared: int, first: int, second: int, candidates: int) -> float:
    """P(two random subsets of these sizes share at least `shared`).

    In whole numbers, which is exact and spares every reader of a study's results the import of SciPy.
    """
    ways = sum(
        comb(first, count) * comb(candidates - first, second - count)
        for count in range(shared, min(first, second) + 1)
    )
    return ways / comb(candidates, second)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment: the i-th smallest of n is multiplied by n − i + 1, and order is kept."""
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
