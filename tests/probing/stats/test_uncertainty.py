import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest, permutation_test
from sklearn.metrics import roc_auc_score

from benchmarks.coverage import CASES, coverage
from probing.errors import DimprobeError
from probing.probe.classes.target import ClassScores
from probing.schema.curves import Curves, Intervals
from probing.schema.results import TokenScores
from probing.stats.scores import paired_test


def noisy(labels, values, gap=1.5, seed=0):
    """Log-probabilities of one step, rounded so that some tie."""
    noise = np.random.default_rng(seed).standard_normal((len(labels), values))
    return log_softmax((gap * np.eye(values)[labels] + noise).round(), axis=1)[None]


@pytest.mark.parametrize("values", [2, 4])
def test_auroc_is_scikit_learns_mean_over_values(values):
    labels = np.random.default_rng(1).integers(values + 2, size=400).clip(max=values - 1)
    log_proba = noisy(labels, values)
    odds = log_proba[0] - log_proba[0, :, ::-1] * (values == 2)
    areas = [roc_auc_score(labels == value, odds[:, value]) for value in range(values)]
    assert ClassScores.of(log_proba, labels).curves().auroc == pytest.approx([np.mean(areas)])


def test_the_interval_of_accuracy_is_clopper_and_pearsons():
    labels = np.arange(40) % 2
    scores = ClassScores.of(noisy(labels, 2), labels)
    intervals = scores.intervals(np.arange(40), 20_000, seed=0)
    exact = binomtest(int((scores.predictions == labels).sum()), 40).proportion_ci()
    assert [*intervals.low.accuracy, *intervals.high.accuracy] == pytest.approx(exact, abs=0.006)


@pytest.mark.parametrize(
    ("name", "rows"), [("strong", 300), ("a 1% class", 3000), ("groups of 10, strong", 2000)]
)
def test_intervals_cover_where_the_plain_bootstrap_does_not(name, rows):
    found = coverage(next(case for case in CASES if (case.name, case.rows) == (name, rows)), 60)
    assert min(found[score] for score in ("nmi", "auroc", "accuracy", "difference")) >= 0.9 > found["plain"]


def test_with_many_values_an_interval_holds_its_estimate():
    labels = np.arange(150) % 50
    scores = ClassScores.of(noisy(labels, 50), labels)
    intervals, (nmi,) = scores.intervals(np.arange(150), 1000, seed=0), scores.curves().nmi
    assert intervals.low.nmi[0] + 0.02 < nmi < intervals.high.nmi[0] - 0.02


def test_words_that_move_together_widen_the_interval():
    labels = np.arange(400) % 2
    scores = ClassScores.of(np.repeat(noisy(labels, 2), 20, axis=1), np.repeat(labels, 20))

    def width(sentences):
        intervals = scores.intervals(sentences, 1000, seed=0)
        return intervals.high.mi[0] - intervals.low.mi[0]

    assert width(np.arange(8000) // 20) / width(np.arange(8000)) == pytest.approx(np.sqrt(20), rel=0.25)


def test_too_few_sentences_give_no_interval():
    labels = np.arange(90) % 2
    assert ClassScores.of(noisy(labels, 2), labels).intervals(np.arange(90) // 10, 100, seed=0) is None


def test_curves_without_auroc_open_and_are_written_as_they_were():
    curves = Curves(*[[0.5]] * 6)
    written = Intervals(low=curves, high=curves, resamples=1).model_dump_json()
    assert "auroc" not in written
    assert [score.name for score in Intervals.model_validate_json(written).low.headlines] == [
        "nmi",
        "accuracy",
    ]


def scored(log_probabilities, word="w"):
    tokens = [(str(i // 5), i % 5 + 1, word, "AB"[i % 2]) for i in range(len(log_probabilities))]
    return TokenScores(
        tokens=tokens,
        sentences=np.arange(len(tokens)) // 5,
        columns={"log_p": log_probabilities[None], "correct": log_probabilities[None] > np.log(0.5)},
    )


def test_the_paired_test_is_no_bolder_than_an_exact_permutation_test():
    generator = np.random.default_rng(2)
    first, second = -generator.exponential(0.5, 60), -generator.exponential(0.65, 60)
    test = paired_test(scored(first), scored(second))
    gaps = (first - second).reshape(12, 5).sum(1)
    exact = permutation_test((gaps,), np.sum, permutation_type="samples", vectorized=True)
    assert test.nmi.estimate == pytest.approx((first - second).mean() / np.log(2))
    assert exact.pvalue <= test.nmi.p_value < 0.25
    assert test.nmi.low < test.nmi.estimate < test.nmi.high
    assert (test.k, test.sentences, test.tokens) == (1, 12, 60)


def test_pairing_finds_a_steady_gain_and_none_in_a_copy():
    scores = -np.random.default_rng(3).exponential(size=200) - 0.2
    assert paired_test(scored(scores + 0.2), scored(scores)).nmi.p_value < 0.01
    same = paired_test(scored(scores), scored(scores))
    assert (same.nmi.p_value, same.accuracy.p_value, same.nmi.estimate) == (1, 1, 0)


def test_two_results_that_tie_on_one_score_are_not_certain_to():
    scores = -np.full(60, 0.1)
    accuracy = paired_test(scored(scores + 0.01), scored(scores)).accuracy
    assert accuracy.low < accuracy.estimate == 0 < accuracy.high


def test_results_on_other_words_cannot_be_paired():
    with pytest.raises(DimprobeError, match="different test examples"):
        paired_test(scored(-np.ones(60)), scored(-np.ones(60), word="other"))
    with pytest.raises(DimprobeError, match="k must be from 1 to 1"):
        paired_test(scored(-np.ones(60)), scored(-np.ones(60)), k=2)
