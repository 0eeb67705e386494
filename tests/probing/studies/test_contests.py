"""A study's paired verdict, on vectors that are known to hold more of the label, or as much."""

import numpy as np
import pandas
import pytest

import probing


@pytest.mark.parametrize(
    ("gap", "verdict"), [(3, "better than"), (1, "not clearly different from"), (0, "worse than")]
)
def test_a_study_of_two_models_says_which_is_better(tmp_path, gap, verdict):
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=600)
    for name, own in (("first", 1), ("second", gap)):
        np.save(
            tmp_path / f"{name}.npy",
            generator.standard_normal((600, 4)) + own * np.outer(labels, [1, 0, 0, 0]),
        )
    table = pandas.DataFrame({"text": [f"text number {each}" for each in range(600)], "label": labels})
    models = [str(tmp_path / f"{name}.npy") for name in ("first", "second")]
    outcome = probing.study(datasets={"texts": table}, models=models, k=1, folds=5, quiet=True)

    (contest,), (first, second) = outcome.summary.contests, outcome.results
    assert outcome.verdict.startswith(f"For label, {second.series} is {verdict} {first.series}: NMI")
    assert contest.difference.estimate == pytest.approx(second.curves.nmi[0] - first.curves.nmi[0], abs=1e-4)
