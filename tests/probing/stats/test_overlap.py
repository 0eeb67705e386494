from itertools import combinations

import pytest
from scipy.stats import hypergeom

from probing.stats.overlap import holm, hypergeometric_tail
from tests.support.planted import result_of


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
    pairs = pairwise_overlaps({name: result_of(dimensions=each) for name, each in chosen.items()})
    assert [(pair.first, pair.second, pair.dimensions, pair.significant) for pair in pairs] == [
        ("a", "b", [2, 3], True),
        ("a", "c", [], False),
        ("b", "c", [], False),
    ]
    assert pairs[0].expected == pytest.approx(9 / 768)
    assert pairs[0].p_holm == pytest.approx(3 * hypergeom.sf(1, 768, 3, 3))


def test_constant_dimensions_are_not_counted_as_choices():
    result = result_of(dimensions=[1, 2, 3], constant_dimensions=765)
    (pair,) = pairwise_overlaps({"a": result, "b": result})
    assert (pair.shared, pair.p_value) == (3, 1)
