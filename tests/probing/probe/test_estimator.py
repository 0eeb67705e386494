import json
from typing import get_args

import numpy as np
import pytest
import safetensors.numpy
from scipy import sparse
from scipy.special import softmax
from scipy.stats import multivariate_t
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from probing.errors import DimprobeError
from probing.probe.estimator import DimensionProbe, estimator_around
from probing.probe.folds import grouped_folds
from probing.probe.selection import select, splits_from_arrays
from probing.schema.probe_request import Estimator, ProbeOptions

pytestmark = pytest.mark.filterwarnings("ignore:Only .* dimensions")
ESTIMATORS = get_args(Estimator)


def planted(seed=0, count=300):
    """Sorted by label. Dimension 7 tells the first value from the rest, and 2, less well, the last."""
    labels = np.arange(count) * 3 // count
    vectors = np.random.default_rng(seed).standard_t(8, (count, 12))
    vectors[:, 7] += 6 * (labels == 0)
    vectors[:, 2] += 3 * (labels == 2)
    return vectors, labels


def test_it_keeps_scikit_learns_contract():
    check_estimator(DimensionProbe(k=3))


def test_it_selects_in_a_pipeline_and_classifies_in_cross_validation():
    vectors, labels = planted()
    pipeline = make_pipeline(StandardScaler(), DimensionProbe(k=2), LogisticRegression()).fit(vectors, labels)
    assert pipeline[:-1].get_feature_names_out().tolist() == ["x7", "x2"]
    assert pipeline.score(*planted(1)) > 0.85
    assert cross_val_score(DimensionProbe(k=2), vectors, labels, cv=3).min() > 0.85


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_dense_mapped_and_sparse_vectors_give_one_probe(estimator, tmp_path):
    vectors, labels = planted()
    np.save(tmp_path / "x.npy", vectors)
    dense = DimensionProbe(k=2, estimator=estimator).fit(vectors, labels)
    assert np.array_equal(dense.transform(vectors), vectors[:, [7, 2]])
    for given in (np.load(tmp_path / "x.npy", mmap_mode="r"), sparse.coo_array(vectors)):
        probe = DimensionProbe(k=2, estimator=estimator).fit(given, labels)
        assert probe.predict_proba(given) == pytest.approx(dense.predict_proba(vectors), abs=1e-4)


def test_folds_keep_groups_whole_and_values_even_in_any_row_order():
    groups = np.repeat(np.arange(100), 3)
    labels = np.searchsorted([10, 40], groups, side="right")
    folds = grouped_folds(labels, groups, 5)
    assert len(set(zip(groups, folds, strict=True))) == 100
    assert all(np.bincount(labels[folds == fold]).tolist() == [6, 18, 36] for fold in range(5))
    order = np.random.default_rng(0).permutation(300)
    assert np.array_equal(grouped_folds(labels[order], groups[order], 5), folds[order])


def test_groups_keep_copies_from_vouching_for_each_other():
    generator = np.random.default_rng(0)
    groups = np.tile(np.arange(40), 10)
    vectors, fresh = generator.normal(size=(40, 30))[groups], generator.normal(size=(200, 30))
    doubt = [
        DimensionProbe(k=20).fit(vectors, groups % 2, given).predict_proba(fresh).min(1).mean()
        for given in (groups, None)
    ]
    assert doubt[0] > doubt[1] + 0.1
    with pytest.raises(DimprobeError, match="Value 0 occurs in one group only"):
        DimensionProbe().fit(vectors, groups % 2, groups % 2)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_loaded_probe_gives_the_test_scores(estimator, tmp_path):
    options, (vectors, labels) = ProbeOptions(k=4, estimator=estimator), planted(2)
    selection = select(splits_from_arrays(planted(0), planted(1), (vectors, labels)), options)
    probe = estimator_around(
        selection.probe, options.parameters, selection.splits.target.values, vectors.shape[1]
    )
    probe.save(tmp_path / "p", {"attribute": "Case"})
    loaded = DimensionProbe.load(tmp_path / "p")
    assert loaded.options == probe.options
    scores = loaded.prefix_log_proba(vectors)[:, np.arange(len(labels)), labels]
    assert scores == pytest.approx(selection.scores.log_probabilities)


@pytest.mark.parametrize("classes", [["a", "é"], [-3, 8], [False, True], [1.0, 2.0]])
def test_labels_keep_their_type(classes, tmp_path):
    vectors, labels = planted()
    DimensionProbe(k=np.int64(1)).fit(vectors, np.array(classes)[labels % 2]).save(tmp_path / "p")
    assert repr(DimensionProbe.load(tmp_path / "p").classes_.tolist()) == repr(classes)


def test_a_stored_student_t_loads_and_bad_files_are_refused(tmp_path):
    vectors, labels = planted()
    probe, path = DimensionProbe(k=2, estimator="map").fit(vectors, labels), tmp_path / "p"
    names = "log_priors", "means", "covariances"
    arrays = {name: np.ascontiguousarray(probe.probe_.arrays()[name]) for name in names}
    arrays |= {"temperatures": np.array([1.0, 2.0]), "dof": np.array([6.0])}
    header = {"format_version": "1", "values": "[0, 1, 2]", "dimensions": "[7, 2]", "estimator": "student"}
    safetensors.numpy.save_file(arrays, path, header)
    fits = zip(arrays["means"], arrays["covariances"] * 4 / 6, strict=True)
    densities = np.stack([multivariate_t(*fit, df=6).logpdf(vectors[:, [7, 2]]) for fit in fits], 1)
    expected = softmax(densities / 2 + arrays["log_priors"], axis=1)
    DimensionProbe.load(path).save(tmp_path / "again")
    assert DimensionProbe.load(tmp_path / "again").predict_proba(vectors) == pytest.approx(expected)
    with pytest.raises(DimprobeError, match=r"student was removed\. Use blend"):
        DimensionProbe.load(path).fit(vectors, labels)
    with pytest.raises(DimprobeError, match="reads dimension 7"):
        DimensionProbe.load(path).predict(vectors[:, :5])

    for change, message in (
        ({"format_version": "99"}, "later release"),
        ({"values": json.dumps([0])}, "match"),
    ):
        safetensors.numpy.save_file(arrays, path, header | change)
        with pytest.raises(DimprobeError, match=message):
            DimensionProbe.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DimprobeError, match="not a whole saved probe"):
        DimensionProbe.load(path)
