import numpy as np
import pytest
from scipy.stats import permutation_test

from probing.errors import DimprobeError
from probing.schema.results import TokenScores
from probing.stats.bootstrap import curve_intervals
from probing.stats.paired import paired_test


def test_intervals_match_a_loop_over_resampled_sentences():
    generator = np.random.default_rng(0)
    sentences = np.sort(generator.integers(40, size=300)) * 3
    labels, predictions = generator.integers(3, size=300), generator.integers(3, size=(2, 300))
    scores = -generator.exponential(0.8, size=(2, 300))
    intervals = curve_intervals(scores, predictions, labels, sentences, 4000, seed=0)

    members = [np.flatnonzero(sentences == sentence) for sentence in np.unique(sentences)]
    nmi, accuracy = [], []
    for _ in range(4000):
        drawn = np.concatenate([members[i] for i in generator.integers(len(members), size=len(members))])
        shares = np.bincount(labels[drawn]) / len(drawn)
        nmi.append(1 + scores[:, drawn].mean(1) / -(shares * np.log(shares)).sum())
        accuracy.append((predictions[:, drawn] == labels[drawn]).mean(1))
    for name, samples in (("nmi", nmi), ("accuracy", accuracy), ("lba", np.maximum.accumulate(accuracy, 1))):
        found = [getattr(intervals.low, name), getattr(intervals.high, name)]
        np.testing.assert_allclose(found, np.quantile(samples, [0.025, 0.975], axis=0), atol=0.008)


def test_words_that_move_together_widen_the_interval():
    labels = np.arange(1000) % 2
    scores = -np.repeat(np.random.default_rng(1).exponential(size=50), 20)[None]

    def width(sentences):
        intervals = curve_intervals(scores, labels[None], labels, sentences, 1000, seed=0)
        return intervals.high.mi[0] - intervals.low.mi[0]

    assert width(np.arange(1000) // 20) / width(np.arange(1000)) == pytest.approx(np.sqrt(20), rel=0.15)


def test_too_few_sentences_give_no_interval():
    labels = np.arange(90) % 2
    assert curve_intervals(-np.ones((1, 90)), labels[None], labels, np.arange(90) // 10, 100, seed=0) is None


def scored(log_probabilities, word="w"):
    tokens = [(str(i // 5), i % 5 + 1, word, "AB"[i % 2]) for i in range(len(log_probabilities))]
    return TokenScores(
        tokens=tokens,
        sentences=np.arange(len(tokens)) // 5,
        log_probabilities=log_probabilities[None],
        correct=log_probabilities[None] > np.log(0.5),
    )


def test_the_paired_test_agrees_with_an_exact_permutation_test():
    generator = np.random.default_rng(2)
    first, second = -generator.exponential(0.5, 60), -generator.exponential(0.65, 60)
    test = paired_test(scored(first), scored(second))
    gaps = (first - second).reshape(12, 5).sum(1)
    exact = permutation_test((gaps,), np.sum, permutation_type="samples", vectorized=True)
    assert test.nmi.estimate == pytest.approx((first - second).mean() / np.log(2))
    assert test.nmi.p_value == pytest.approx(exact.pvalue, abs=0.015)
    assert test.nmi.low < test.nmi.estimate < test.nmi.high
    assert (test.k, test.sentences, test.tokens) == (1, 12, 60)


def test_pairing_finds_a_small_steady_gain_and_none_in_a_copy():
    scores = -np.random.default_rng(3).exponential(size=200) - 0.01
    assert paired_test(scored(scores + 0.01), scored(scores)).nmi.p_value < 0.001
    same = paired_test(scored(scores), scored(scores))
    assert (same.nmi.p_value, same.accuracy.p_value, same.nmi.estimate) == (1, 1, 0)


def test_results_on_other_words_cannot_be_paired():
    with pytest.raises(DimprobeError, match="different test words"):
        paired_test(scored(-np.ones(60)), scored(-np.ones(60), word="other"))
    with pytest.raises(DimprobeError, match="k must be from 1 to 1"):
        paired_test(scored(-np.ones(60)), scored(-np.ones(60)), k=2)
