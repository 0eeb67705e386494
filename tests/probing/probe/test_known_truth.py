"""The default probe where the answer is known."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

from probing.probe.selection import select, splits_from_arrays
from probing.schema.probe_request import ProbeOptions

PLANTED = [7, 40, 41, 99, 150]
GAP = 0.9


def true_mi():
    """Two equally likely unit Gaussians, δ apart, have log-odds distributed as N(δ²/2, δ²)."""
    delta = GAP * np.sqrt(len(PLANTED))
    loss = quad(lambda odds: norm.pdf(odds, delta**2 / 2, delta) * np.logaddexp(0, -odds), -30, 30)[0]
    return 1 - loss / np.log(2)


def probe(seed, *, shuffled=False, train=1500):
    generator = np.random.default_rng(seed)
    problem = []
    for size in (train, 400, 3000):
        labels = generator.integers(2, size=size)
        vectors = generator.standard_normal((size, 200))
        vectors[:, PLANTED] += GAP * labels[:, None]
        problem.append((vectors, generator.permutation(labels) if shuffled else labels))
    selection = select(splits_from_arrays(*problem), ProbeOptions(k=20))
    return selection, selection.scores.intervals(np.arange(3000) // 10, 500, seed)


@pytest.mark.parametrize("seed", range(4))
def test_planted_dimensions_are_recovered_and_the_estimate_is_a_lower_bound(seed):
    selection, intervals = probe(seed)
    assert sorted(selection.dimensions[:5]) == PLANTED
    assert max(intervals.low.mi) < true_mi()
    assert intervals.high.mi[4] > true_mi() - 0.02


@pytest.mark.parametrize("seed", range(4))
def test_shuffled_labels_give_about_zero(seed):
    selection, intervals = probe(seed, shuffled=True, train=800)
    assert max(map(abs, selection.curves.nmi)) < 0.02
    assert max(intervals.low.nmi) <= 0
