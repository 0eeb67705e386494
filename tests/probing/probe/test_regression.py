"""Selection for a numeric label, on generated vectors whose telling columns are known."""

import pickle
import pickletools

import numpy as np
import pytest
import safetensors.numpy
from scipy import sparse, stats
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.numeric import coverage_of
from probing import DimensionProbe, DimensionRegressor, DimprobeError
from probing.probe.examples import Examples, Shortlist
from probing.probe.folds import FOLDS
from probing.probe.numbers.fitting import Numbers
from probing.schema.probe_request import ProbeOptions
from probing.stats.quantiles import quantile_edges, range_names, ranges_of

pytestmark = pytest.mark.filterwarnings("ignore:Selection stopped", "ignore:Outliers")
TRAIN = 1000


def noise(rows=2000, width=300, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width))


def planted(rows=2000, width=300):
    """Columns 7, 20 and 3 hold 90% of the label's variance, in that order."""
    vectors = noise(rows, width)
    signal = vectors[:, [7, 20, 3]] @ [3, -2, 1.5]
    return vectors, signal + noise(rows, 1, seed=1)[:, 0] * signal.std() / 3


def learnt(vectors, numbers, k, train=TRAIN, **fields):
    examples = Examples(
        vectors, np.arange(len(numbers)), ranges_of(numbers, numbers), numbers=numbers, **fields
    )
    _, probe = Numbers().learn(examples.take(slice(train)), examples.take(slice(0)), ProbeOptions(k))
    return probe, Numbers().score(probe, examples.take(slice(train, None)))


def test_it_keeps_scikit_learns_contract():
    check_estimator(DimensionRegressor(k=3))


def test_planted_columns_come_first_and_score_what_they_hold():
    vectors, numbers = planted()
    probe, scores = learnt(vectors, numbers, k=10)
    curves = scores.curves()
    assert probe.dimensions[:3] == [7, 20, 3]
    assert [curves.r2[2], curves.r2[-1]] == pytest.approx([0.9, 0.9], abs=0.02)
    assert curves.r2[-1] == pytest.approx(r2_score(numbers[TRAIN:], scores.predictions[-1]))
    assert curves.spearman[-1] == pytest.approx(stats.spearmanr(numbers[TRAIN:], scores.predictions[-1])[0])
    true_bits = -np.log2(1 - 0.9) / 2
    assert 0.8 * true_bits < curves.mi[-1] < true_bits
    assert not curves.nmi
    assert not curves.accuracy


@pytest.mark.parametrize("centre", [0, 0.8])
def test_a_neuron_that_responds_to_a_band_is_found_and_holds_bits(centre):
    """A band in the middle has no correlation with the label, and alone predicts only its mean."""
    vectors, numbers = noise(), noise(width=1, seed=1)[:, 0]
    vectors[:, 42] += 3 * (abs(numbers - centre) < 0.4)
    probe, scores = learnt(vectors, numbers, k=1)
    assert probe.dimensions == [42]
    assert scores.curves().mi[0] > 0.2
    vectors[:, 5] += numbers
    assert set(learnt(vectors, numbers, k=2)[0].dimensions) == {5, 42}


@pytest.mark.parametrize("shape", [lambda x: abs(x) < 0.6, lambda x: x > 0.7, np.square])
def test_a_label_may_follow_a_band_a_threshold_or_a_curve_of_a_column(shape):
    vectors = noise()
    signal = stats.zscore(shape(vectors[:, 42]).astype(float)) + vectors[:, 5]
    probe, scores = learnt(vectors, signal + noise(width=1, seed=1)[:, 0] / 3, k=2)
    assert set(probe.dimensions) == {5, 42}
    assert scores.curves().r2[-1] > 0.82  # A straight line gets half on a band.


def test_a_heavy_tail_or_a_wild_label_does_not_wreck_the_fit():
    vectors, numbers = planted()
    probe, scores = learnt(vectors, np.exp(2.5 * stats.zscore(numbers)), k=5)
    assert set(probe.dimensions[:3]) == {7, 20, 3}
    assert scores.curves().spearman[-1] > 0.92
    assert scores.curves().r2[-1] > 0.1
    numbers[0] = 1e12
    assert learnt(vectors, numbers, k=5)[1].curves().r2[-1] > 0.87


def test_a_label_that_is_nearly_always_zero_is_predicted_near_zero():
    vectors = noise(width=50)
    probe, scores = learnt(vectors, np.where(vectors[:, 3] > 2.2, vectors[:, 3], 0), k=2)
    assert probe.dimensions[0] == 3
    assert np.median(scores.predictions[-1]) < 0.05 < scores.predictions[-1].max()
    assert scores.curves().r2[-1] > 0


def test_shuffled_labels_give_about_zero():
    """One of these shuffles shows a pattern in every fold by chance, and is believed in part."""
    vectors, numbers = planted()
    shuffles = (np.random.default_rng(seed).permutation(numbers) for seed in range(4))
    curves = [learnt(vectors, each, k=20, train=500)[1].curves() for each in shuffles]
    worst = [min(each.r2) for each in curves]
    assert np.median(worst) > -0.005
    assert -0.04 < min(worst) <= max(max(each.r2) for each in curves) < 0.005
    assert np.abs([each.mi for each in curves]).max() < 0.04


def test_calibration_uses_the_shortlist_that_did_not_see_its_fold():
    vectors, numbers = noise(900, 6000), noise(900, 1, seed=1)[:, 0]
    folds = np.arange(900) % FOLDS

    def screened(fold):
        seen = np.flatnonzero(folds[:400] != fold)
        sizes = abs(numbers[seen] @ vectors[seen])
        return sizes >= np.sort(sizes)[-40]

    def r2(passed):
        shortlist = Shortlist(np.arange(6000), np.array(passed), np.ones(6000, bool), 0)
        return learnt(vectors, numbers, 20, train=400, shortlist=shortlist, folds=folds)[1].curves().r2[-1]

    assert r2([screened(fold) for fold in range(FOLDS + 1)]) > -0.02
    assert r2([screened(FOLDS)] * (FOLDS + 1)) < -0.04


def test_intervals_cover_the_truth():
    covered = coverage_of(300, 0.3, "normal", probes=3, tests=25)
    assert min(covered[name] for name in ("r2", "spearman", "mi")) >= 0.9
    assert covered["width"] < 0.3


def test_sparse_vectors_give_what_dense_ones_do():
    vectors = np.maximum(noise(width=100) - 1.2, 0)
    numbers = vectors[:, [7, 20]] @ [3, -2] + noise(width=1, seed=1)[:, 0] / 5
    dense, thin = (
        DimensionRegressor(k=2).fit(each, numbers) for each in (vectors, sparse.coo_array(vectors))
    )
    assert dense.dimensions_.tolist() == thin.dimensions_.tolist() == [7, 20]
    assert thin.predict(sparse.csr_array(vectors)) == pytest.approx(dense.predict(vectors), abs=0.01)
    assert dense.score(vectors, numbers) > 0.9


def test_constant_columns_and_copies_are_never_selected():
    vectors, numbers = planted(400, 25)
    vectors = np.column_stack([vectors[:, [7, 20, 7]], np.ones(400)])
    with pytest.warns(UserWarning, match="stopped at 2 of 4"):
        assert DimensionRegressor(k=4).fit(vectors, numbers).dimensions_.tolist() == [0, 1]


def test_units_and_origin_of_the_label_change_nothing():
    vectors, numbers = planted(400, 25)
    plain, moved = (DimensionRegressor(k=3).fit(vectors, each) for each in (numbers, 1.7e9 + 1e3 * numbers))
    assert (moved.predict(vectors) - 1.7e9) / 1e3 == pytest.approx(plain.predict(vectors), abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "cause"), [([2.5] * 40, "has the number 2.5"), (["a", "b"] * 20, "use DimensionProbe")]
)
def test_labels_that_are_no_varying_numbers_are_refused(labels, cause):
    with pytest.raises(DimprobeError, match=cause):
        DimensionRegressor().fit(noise(40, 3), labels)


def test_a_saved_regressor_predicts_the_same_and_a_bad_file_is_named(tmp_path):
    vectors, numbers = planted(400, 25)
    regressor, path = DimensionRegressor(k=3).fit(vectors, numbers), tmp_path / "probe.safetensors"
    regressor.save(path)
    assert np.array_equal(DimensionRegressor.load(path).predict(vectors), regressor.predict(vectors))
    with pytest.raises(DimprobeError, match=r"Read it with DimensionRegressor\.load"):
        DimensionProbe.load(path)
    with safetensors.safe_open(path, "numpy") as file:
        header, arrays = file.metadata(), regressor.probe_.arrays()
    assert header["format_version"] == "3"
    safetensors.numpy.save_file(arrays, path, header | {"format_version": "99"})
    with pytest.raises(DimprobeError, match="later release"):
        DimensionRegressor.load(path)
    safetensors.numpy.save_file(arrays | {"grid.means": np.zeros(2)}, path, header)
    with pytest.raises(DimprobeError, match="not a whole saved probe"):
        DimensionRegressor.load(path)


@pytest.mark.parametrize(
    "estimator",
    [DimensionRegressor(2), DimensionProbe(2), DimensionProbe(2, estimator="map", engine="torch")],
)
def test_a_pickle_names_no_class_of_ours_but_the_estimator(estimator):
    vectors, numbers = planted(200, 25)
    pickled = pickle.dumps(estimator.fit(vectors, (numbers > 0).astype(int)))
    named = {
        text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and "probing" in text
    }
    assert named == {"probing.probe.estimator"}
    assert np.array_equal(pickle.loads(pickled).predict(vectors), estimator.predict(vectors))


def test_ranges_are_even_keep_ties_together_and_have_distinct_names():
    assert np.bincount(ranges_of(np.arange(100.0), np.arange(100.0))).tolist() == [20] * 5
    assert quantile_edges(np.array([0.0] * 97 + [1, 2, 3]), 5).tolist() == [1]
    assert range_names([np.array([-1.23456, 2]), np.array([1234567.0])]) == ["-1.235 to 2", "1234567"]
    assert range_names([np.array([1.00001]), np.array([1.00002])]) == ["1.00001", "1.00002"]
