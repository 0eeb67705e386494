import pytest
from scipy.stats import ttest_1samp

from probing.stats.aggregates import Estimate, mean_of


def test_seeds_alone_give_students_interval():
    scores = [0.42, 0.5, 0.47]
    found = mean_of(Estimate(mean=score) for score in scores)
    assert (found.low, found.high) == pytest.approx(ttest_1samp(scores, 0).confidence_interval())


def test_seeds_that_agree_keep_the_test_sets_interval():
    found = mean_of([Estimate(mean=0.5, low=0.4, high=0.55)] * 3)
    assert (found.mean, found.low, found.high) == pytest.approx((0.5, 0.4, 0.55))
