"""What selection must not depend on: the order of the columns, and their units."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probing import select_dimensions
from probing.probe.examples import Examples
from probing.probe.folds import FOLDS
from probing.probe.prefilter import Prefilter, RunningSums

WIDTH = 12
SEEDS = st.integers(0, 10**6)
SCALES = st.lists(st.floats(0.5, 2), min_size=WIDTH, max_size=WIDTH).map(np.array)


def problem(seed):
    """Three telling columns, of such different strength that no step is a near-tie."""
    generator, splits = np.random.default_rng(seed), []
    for size in (600, 300, 200):
        labels = np.arange(size) % 2
        vectors = generator.normal(size=(size, WIDTH))
        vectors[:, [4, 9, 1]] += labels[:, None] * [2.0, 1.4, 0.9]
        splits.append((vectors, labels))
    return splits


@pytest.mark.parametrize("estimator", ["blend", "map"])
@settings(max_examples=8)
@given(SEEDS, st.permutations(range(WIDTH)), SCALES, st.floats(1e-4, 1e4))
def test_selection_follows_permuted_and_rescaled_columns(estimator, seed, order, scales, unit):
    splits = problem(seed)
    changed = [((vectors * scales * unit)[:, order], labels) for vectors, labels in splits]

    before, after = (
        select_dimensions(*each, k=3, estimator=estimator, device="cpu") for each in (splits, changed)
    )

    assert [order[dimension] for dimension in after.dimensions] == before.dimensions
    assert after.curves.nmi == pytest.approx(before.curves.nmi, abs=2e-3)


@settings(max_examples=20)
@given(SEEDS, SCALES, st.floats(-1000, 1000), st.integers(1, 7))
def test_a_screen_gives_each_folds_share_of_variance_in_any_units_and_batches(seed, scales, shift, batches):
    vectors, labels = problem(seed)[0]
    vectors[:, 0] = 3
    screen, running = Prefilter.of(Examples(None, np.arange(600), labels), np.zeros(600)), RunningSums()
    weights = screen.weights(600).toarray().T
    for rows in np.array_split(np.arange(600), batches):
        running.add(weights[:, rows], (vectors[rows] * scales + shift).astype(np.float32))

    shares = screen.shares(running, 0)

    assert (shares[:, 0] == -1).all()
    for without, found in zip([*range(FOLDS), None], shares, strict=True):
        seen = screen.folds != without
        correlations = np.corrcoef(labels[seen], vectors[seen, 1:].T)[0, 1:]
        assert found[1:] == pytest.approx(correlations**2, abs=1e-4)
