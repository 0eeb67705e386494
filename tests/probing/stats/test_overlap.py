from itertools import combinations

import numpy as np
import pytest
from scipy.stats import hypergeom

from probing.stats.overlap import (
    chance_range,
    combined,
    corrected,
    holm,
    hypergeometric_tail,
    over_seeds,
    overlap,
)
from tests.support.planted import result_of


def overlap_of(one, other, first="a", second="b", across=()):
    return overlap(first, second, result_of(dimensions=list(one)), result_of(dimensions=list(other)), across)


@pytest.mark.parametrize("shared", range(5))
def test_the_tail_matches_counting_every_subset(shared):
    subsets = list(combinations(range(9), 4))
    count = sum(len({0, 1, 2}.intersection(subset)) >= shared for subset in subsets)
    assert hypergeometric_tail(shared, 3, 4, 9) == pytest.approx(count / len(subsets))


@pytest.mark.parametrize("shared", [0, 3, 12, 50])
def test_the_tail_matches_scipy_at_mberts_size(shared):
    expected = hypergeom.sf(shared - 1, 768, 50, 50)
    assert hypergeometric_tail(shared, 50, 50, 768) == pytest.approx(expected, rel=1e-9, abs=0)


def test_holm_steps_down_keeps_order_and_stops_at_one():
    assert holm([0.04, 0.005, 0.7, 0.03, 0.6]) == pytest.approx([0.12, 0.025, 1, 0.12, 1])


def test_only_the_pair_that_shares_more_than_chance_is_significant():
    chosen = {"a": [1, 2, 3], "b": [3, 2, 9], "c": [500, 501, 502]}
    pairs = corrected([overlap_of(chosen[a], chosen[b], a, b) for a, b in combinations(chosen, 2)])
    assert [(pair.first, pair.second, pair.dimensions, pair.significant) for pair in pairs] == [
        ("a", "b", [2, 3], True),
        ("a", "c", [], False),
        ("b", "c", [], False),
    ]
    assert pairs[0].expected == pytest.approx(9 / 768)
    assert pairs[0].p_holm == pytest.approx(3 * hypergeom.sf(1, 768, 3, 3))


def test_constant_dimensions_are_not_counted_as_choices():
    result = result_of(dimensions=[1, 2, 3], constant_dimensions=765)
    pair = overlap("a", "b", result, result)
    assert (pair.shared, pair.p_value) == (3, 1)


@pytest.mark.parametrize("sizes", [(50, 50, 768), (30, 10, 64), (3, 3, 768)])
def test_no_count_inside_the_chance_range_is_significant(sizes):
    low, high = chance_range(*sizes)
    assert (low, high) == (0, hypergeom.ppf(0.95, sizes[2], *sizes[:2]))
    assert hypergeometric_tail(high, *sizes) >= 0.05 > hypergeometric_tail(high + 1, *sizes)


def test_seeds_that_agree_are_not_counted_as_more_evidence():
    assert combined([0.01] * 3) >= 0.01
    assert combined([1e-9, 0.4, 0.5]) == pytest.approx(0.6)
    pair = over_seeds([overlap_of(range(9), range(start, start + 9)) for start in (0, 9, 6)])
    assert (pair.shared_by_seed, pair.dimensions) == ([9, 0, 3], [6, 7, 8])


def test_dimensions_that_every_attribute_favours_fool_only_the_first_null():
    generator = np.random.default_rng(0)

    def rates(own_weight):
        def choose(attribute):
            weights = np.ones(768)
            weights[:40] = 25
            weights[100 * attribute :][:30] *= own_weight
            return {*generator.choice(768, 30, replace=False, p=weights / weights.sum()).tolist()}

        pairs = []
        for _ in range(200):
            (one, one_other), (two, two_other) = ((choose(1), choose(2)) for _ in range(2))
            pairs.append(overlap_of(one, two, across=[len(one & two_other), len(two & one_other)]))
        return np.mean([(pair.p_value < 0.05, pair.p_favoured < 0.05) for pair in pairs], axis=0)

    plain, favoured = rates(own_weight=1)
    assert plain > 0.8
    assert favoured <= 0.05
    assert rates(own_weight=300)[1] > 0.8
