"""`select_dimensions` as a caller sees it: what it reports, and how it refuses."""

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from probing import DimprobeError, select_dimensions
from probing.probe.examples import Splits
from probing.probe.selection import select, splits_from_arrays
from probing.schema.probe_request import ProbeOptions
from tests.support import reference_probe as reference
from tests.support.fitted import fitted_selection
from tests.support.reference_probe import random_problem

ESTIMATORS = ["blend", "map", "mle"]
pytestmark = pytest.mark.filterwarnings("ignore:NMI is negative")


def test_every_metric_matches_its_definition():
    train, dev, (vectors, labels) = random_problem(0, values=4, separation=0.3)
    selection = select_dimensions(train, dev, (vectors, labels), k=8, estimator="map")
    fitted = reference.fit(*train, "map")
    scores = reference.log_posteriors(fitted, vectors, selection.dimensions)
    shares = np.bincount(labels) / len(labels)
    curves = selection.curves

    assert selection.entropy == pytest.approx(-(shares * np.log2(shares)).sum())
    assert selection.majority_accuracy == shares.max()
    np.testing.assert_allclose(curves.mi, np.array(curves.nmi) * selection.entropy)
    assert curves.lbmi == [max(0, *curves.mi[: step + 1]) for step in range(8)]
    assert curves.lbnmi == [max(0, *curves.nmi[: step + 1]) for step in range(8)] != curves.nmi
    assert curves.lba == [max(curves.accuracy[: step + 1]) for step in range(8)]
    assert selection.confusion == confusion_matrix(labels, scores.argmax(1)).tolist()
    per_value = [[s.precision, s.recall, s.f1, s.tokens] for s in selection.per_value.values()]
    np.testing.assert_allclose(
        np.transpose(per_value), precision_recall_fscore_support(labels, scores.argmax(1))
    )
    everything = reference.log_posteriors(fitted, vectors, list(range(12)))
    assert selection.full_accuracy == pytest.approx((everything.argmax(1) == labels).mean())
    np.testing.assert_allclose(
        selection.test_log_probabilities[-1], scores[np.arange(len(labels)), labels], atol=1e-9
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_test_split_changes_no_fit_setting_or_selection(estimator):
    train, dev, test = random_problem(1)
    others = [(test[0], np.roll(test[1], 1)), (5 * test[0][::-1] + 1, test[1]), (test[0][:30], test[1][:30])]
    first, *rest = (fitted_selection(train, dev, t, k=6, estimator=estimator) for t in [test, *others])
    for other in rest:
        assert other.curves != first.curves
        assert other.dimensions == first.dimensions
        assert other.model.settings == first.model.settings
        np.testing.assert_equal(other.probe.arrays(), first.probe.arrays())


@pytest.mark.parametrize("estimator", ["map", "mle"])
def test_shared_rows_count_like_copies(estimator):
    splits = splits_from_arrays(*random_problem(2))
    generator = np.random.default_rng(2)
    parts = [
        part.take(generator.integers(len(part), size=400)) for part in (splits.train, splits.dev, splits.test)
    ]
    shared = select(Splits(splits.target, *parts), ProbeOptions(k=6, estimator=estimator))
    copied = select_dimensions(
        *[(part.vectors[part.rows], part.labels) for part in parts], k=6, estimator=estimator
    )
    assert shared.dimensions == copied.dimensions
    assert shared.model.full_accuracy(parts[2]) == pytest.approx(copied.full_accuracy)
    np.testing.assert_allclose(shared.scores.log_probabilities, copied.test_log_probabilities, atol=1e-9)


def test_full_accuracy_is_exact_where_float32_cannot_tell():
    train, dev, (vectors, _) = random_problem(2, values=2, sizes=(300, 50, 400))
    fitted = reference.fit(*train, "map")

    def odds(points):
        return np.diff(reference.log_posteriors(fitted, points, list(range(12))))[:, 0]

    # Bisect between points of the two values, to end a hair's breadth from the boundary on either side.
    low, high = (vectors[side][:50].astype(float) for side in (odds(vectors) < 0, odds(vectors) > 0))
    for _ in range(32):
        middle = (low + high) / 2
        above = (odds(middle) > 0)[:, None]
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    test = np.concatenate([low, high]), np.repeat([0, 1], 50)
    assert select_dimensions(train, dev, test, k=1, estimator="map").full_accuracy == 1


def test_arrays_as_people_have_them(tmp_path):
    problem = random_problem(3)
    expected = select_dimensions(*problem, k=4).dimensions
    names = np.array(["Acc", "Gen", "Nom"])
    np.save(tmp_path / "train.npy", problem[0][0])
    selection = select_dimensions(
        train=(np.load(tmp_path / "train.npy", mmap_mode="r"), names[problem[0][1]].tolist()),
        dev=(torch.tensor(problem[1][0], requires_grad=True), names[problem[1][1]]),
        test=(problem[2][0].astype(">f8")[::-1], names[problem[2][1]][::-1]),
        k=np.int64(4),
    )
    assert (selection.values, selection.dimensions) == (["Acc", "Gen", "Nom"], expected)


def test_the_callers_arrays_are_left_alone():
    problem = [(vectors.astype(np.float64), labels) for vectors, labels in random_problem(3)]
    before = [vectors.copy() for vectors, _ in problem]
    select_dimensions(*problem, k=3)
    np.testing.assert_equal([vectors for vectors, _ in problem], before)


def test_selection_stops_when_no_candidate_is_left():
    problem = random_problem(4, width=6)
    problem[0][0][:, [1, 4]] = 0.3
    with pytest.warns(UserWarning, match="stopped at 4 of 50 dimensions"):
        selection = select_dimensions(*problem, estimator="map")
    assert (sorted(selection.dimensions), selection.constant_dimensions) == ([0, 2, 3, 5], 2)
    assert selection.full_accuracy == pytest.approx(selection.curves.accuracy[-1])


@pytest.mark.parametrize("estimator", ["map"])
def test_a_dimension_constant_within_each_value_is_found(estimator):
    problem = random_problem(5)
    for vectors, labels in problem:
        vectors[:, 7] = labels
    selection = select_dimensions(*problem, k=3, estimator=estimator)
    assert selection.dimensions[0] == 7
    assert selection.curves.nmi == pytest.approx([1, 1, 1], abs=1e-3)
    assert selection.full_accuracy == 1


def test_the_papers_estimator_warns_when_it_is_overconfident():
    problem = random_problem(6, width=200, sizes=(60, 60, 200), separation=0.1)
    with pytest.warns(UserWarning, match="NMI is negative.*'blend'"):
        assert select_dimensions(*problem, k=5, estimator="map").curves.nmi[-1] < 0


def test_a_test_split_that_contradicts_train_gets_a_warning_from_the_default_estimator():
    train, dev, (vectors, labels) = random_problem(6, values=2)
    assert select_dimensions(train, dev, (vectors, labels), k=5).warnings == []
    with pytest.warns(UserWarning, match="NMI is negative.*test differs from train"):
        select_dimensions(train, dev, (vectors, 1 - labels), k=5)


def test_mle_names_the_value_that_is_singular():
    problem = random_problem(7, values=2, sizes=(8, 30, 30))
    with pytest.raises(
        DimprobeError, match=r"value [01] \([34] training examples\) is singular at step [34].*blend"
    ):
        select_dimensions(*problem, k=8, estimator="mle")
    assert select_dimensions(*problem, k=2, estimator="mle").full_accuracy is None


def with_cell(vectors, value):
    vectors = vectors.copy()
    vectors[9, 4] = value
    return vectors


@pytest.mark.parametrize(
    ("split", "spoil", "message"),
    [
        (
            "train",
            lambda x, y: (with_cell(x, np.nan), y),
            "Row 9 of the train vectors holds nan in dimension 4",
        ),
        ("dev", lambda x, y: (with_cell(x, np.inf), y), "Row 9 of the dev vectors holds inf"),
        ("test", lambda x, y: (with_cell(x, -np.inf), y), "Row 9 of the test vectors holds -inf"),
        ("dev", lambda x, y: (x[:, :5], y), "dev vectors have 5 dimensions and the train vectors 12"),
        ("dev", lambda x, y: (x, y[1:]), r"shape \(70, 12\) and labels of shape \(69,\)"),
        ("dev", lambda x, y: (x[:0], y[:0]), "not empty"),
        ("dev", lambda x, y: x, "must be a pair"),
        ("dev", lambda x, y: (x.astype(str), y), "numeric vectors"),
        ("test", lambda x, y: (x, y + 1), r"hold \[3\], which train lacks"),
        ("test", lambda x, y: (x, 0 * y), "Every test example has the value 0"),
        ("train", lambda x, y: (x, [None, *y[1:]]), "labels are missing"),
        ("train", lambda x, y: (x, [np.nan, *y[1:]]), "labels are missing"),
        ("train", lambda x, y: (x, [9, *y[1:]]), "Value 9 has 1 training example"),
        ("train", lambda x, y: (0 * x, y), "Every dimension is constant"),
    ],
)
def test_bad_arrays(split, spoil, message):
    problem = dict(zip(["train", "dev", "test"], random_problem(8), strict=True))
    with pytest.raises(DimprobeError, match=message):
        select_dimensions(**{**problem, split: spoil(*problem[split])}, k=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "at least 1"),
        ({"k": 2.5}, "whole number"),
        ({"estimator": "bayes"}, "Choose from: blend, map, mle"),
        ({"criterion": "f1"}, "Choose from: likelihood, mi, accuracy"),
        ({"engine": "jax"}, "Choose from: auto, numba, torch, triton"),
        ({"device": "tpu"}, "Choose from: auto, cpu, cuda"),
        ({"estimator": "blend", "prior_dof": 5}, "setting of: map"),
        ({"prior_strength": -1}, "positive number"),
        ({"engine": "triton", "device": "cpu"}, "needs Triton and a GPU"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DimprobeError, match=message):
        select_dimensions(*random_problem(9), **options)
