"""Patching's intervals, against truths that are known."""

import numpy as np
import pytest

from probing.stats.intervals import Resampling

RUNS = 200
# Each gives the share of a pair's gap that a patch recovers, and its mean.
SHARES = {
    "steady": (lambda random, count: random.normal(0.7, 0.1, count), 0.7),
    "skewed": (lambda random, count: random.exponential(0.3, count), 0.3),
    "rarely matters": (lambda random, count: random.random(count) < 0.04, 0.04),
    "rarely fails": (lambda random, count: random.random(count) < 0.96, 0.96),
    "overshoots": (lambda random, count: random.lognormal(0, 0.7, count), np.exp(0.245)),
}


@pytest.mark.parametrize("kind", SHARES)
@pytest.mark.parametrize(("groups", "copies"), [(12, 1), (30, 1), (20, 5), (300, 1)])
def test_recoverys_interval_covers(kind, groups, copies):
    random, (draw, truth) = np.random.default_rng(0), SHARES[kind]
    covered = 0
    for seed in range(RUNS):
        gaps = random.normal(4, 3, groups)  # The model gets one pair in eleven the wrong way round.
        parts, wholes = (np.repeat(each, copies) for each in (gaps * draw(random, groups), gaps))
        resampling = Resampling(np.repeat(np.arange(groups), copies), 300, seed)
        (share,), ((low, high),) = resampling.shares(parts[None], wholes)
        assert low <= share <= high
        covered += low <= truth <= high
    assert covered >= 0.9 * RUNS


@pytest.mark.parametrize("truth", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("pairs", [12, 100])
def test_a_rates_interval_covers_and_stays_within_its_scale(truth, pairs):
    events = np.random.default_rng(0).random((RUNS, pairs)) < truth
    low, high = np.transpose(Resampling(np.arange(pairs), 1000, 0).rates(events)[1])
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert (low.min() >= 0, high.max() <= 1) == (True, True)


def test_with_many_pairs_an_interval_is_about_as_wide_as_the_normal_one():
    parts = np.random.default_rng(0).normal(0.5, 0.3, (1, 500))
    ((low, high),) = Resampling(np.arange(500), 2000, 0).shares(parts, np.ones(500))[1]
    assert high - low == pytest.approx(2 * 1.96 * 0.3 / 500**0.5, rel=0.15)
