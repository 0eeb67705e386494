"""The default estimator: its parts against their definitions, and the whole against hostile vectors."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression

from probing import DimprobeError, select_dimensions
from probing.probe.classes import experts, fitting, search
from probing.probe.classes.search import ClassMatrix
from probing.probe.selection import splits_from_arrays
from probing.schema.probe_request import ProbeOptions
from tests.support import reference_probe as reference
from tests.support.fitted import fitted_selection
from tests.support.reference_probe import random_problem


def planted(seed=0, sizes=(800, 200, 400), width=60):
    """Dimensions 3 and 7 tell two values apart, and the rest are noise."""
    generator, problem = np.random.default_rng(seed), []
    for size in sizes:
        labels, vectors = generator.integers(2, size=size), generator.standard_normal((size, width))
        vectors[:, [3, 7]] += 2 * labels[:, None]
        problem.append((vectors, labels))
    return problem


def nmi(problem, k=10, **options):
    return np.array(fitted_selection(*problem, k=k, **options).curves.nmi)


def pool_of(problem):
    splits = splits_from_arrays(*problem)
    return ClassMatrix([splits.train, splits.dev], len(splits.target.values), None)


@pytest.mark.parametrize(("form", "narrow"), [(np.asarray, 12), (np.asarray, 0), (sparse.csr_array, 12)])
def test_covariance_rows_leave_out_the_fold(form, narrow, monkeypatch):
    monkeypatch.setattr(search, "_NARROW", narrow)
    held = pool_of([(form(vectors.clip(0)), labels) for vectors, labels in random_problem(0)])
    moments, seen = held.moments(without=2), held.folds != 2
    points, labels = held.points(list(range(12)))[seen], held.labels[seen]
    within = sum(np.cov(points[labels == v].T, ddof=0) * (labels == v).mean() for v in range(3))
    rows = list(map(moments.covariance_row, [4, 1], held.products.by_fold([4, 1])))
    np.testing.assert_allclose(rows, within[[4, 1]], atol=1e-6)
    np.testing.assert_allclose(moments.shares @ moments.variances, within.diagonal(), atol=1e-6)


@pytest.mark.parametrize("narrow", [70, 0])
def test_searches_that_share_their_passes_choose_what_each_would_alone(narrow, monkeypatch):
    monkeypatch.setattr(search, "_NARROW", narrow)
    monkeypatch.setattr(search, "_BLOCK_COLUMNS", 20)
    held, options = pool_of(random_problem(1, width=70, sizes=(600, 100, 10))), ProbeOptions(k=30)
    fits = [(held.moments(without), np.arange(70) != 9) for without in (None, 0, 1, 2)]
    together = search.search(held, fits, options)
    assert together == [search.search(held, [fit], options)[0] for fit in fits]
    assert len(set(map(tuple, together))) == 4


@pytest.mark.parametrize(("form", "narrow"), [(np.asarray, 12), (np.asarray, 0), (sparse.csr_array, 12)])
def test_a_product_with_the_covariance_needs_no_covariance(form, narrow, monkeypatch):
    monkeypatch.setattr(search, "_NARROW", narrow)
    held = pool_of([(form(vectors.clip(0)), labels) for vectors, labels in random_problem(0)])
    points = held.points(list(range(12)))
    labels = held.labels
    directions = np.arange(24.0).reshape(2, 12) / 24
    within = sum(np.cov(points[labels == v].T, ddof=0) * (labels == v).mean() for v in range(3))
    np.testing.assert_allclose(
        held.covariance_times(directions, held.moments()), directions @ within, atol=1e-5
    )


def test_with_two_values_the_search_maximises_their_distance(monkeypatch):
    monkeypatch.setattr(search, "_SHARED_VARIANCE", 1e9)
    monkeypatch.setattr(search, "_SPREAD_WEIGHT", 0)
    held = pool_of(random_problem(1, values=2, width=70, sizes=(600, 100, 10)))
    points, labels, kept = held.points(list(range(70))), held.labels, 700 / (700 + search._UNCORRELATED)
    within = sum(np.cov(points[labels == v].T, ddof=0) * (labels == v).mean() for v in range(2))
    shrunk = kept * within + np.diag((1 - kept) * within.diagonal() + held.ridge)
    gap, expected = points[labels == 0].mean(0) - points[labels == 1].mean(0), []

    def distance(dimension):
        chosen = [*expected, dimension]
        return gap[chosen] @ np.linalg.solve(shrunk[np.ix_(chosen, chosen)], gap[chosen])

    for _ in range(20):
        expected.append(max(set(range(70)) - set(expected), key=distance))
    assert search.search(held, [(held.moments(), np.ones(70, bool))], ProbeOptions(k=20)) == [expected]


def test_rescoring_chooses_the_likeliest_finalist():
    held = pool_of(random_problem(2, sizes=(900, 100, 10), separation=0.2))
    held.ridge[:] = 0
    rescoring, points = search.Rescoring(held, held.moments(), kept=1), held.points(list(range(12)))
    fitted = reference.fit(points, held.labels, "pooled", prior_strength=search._RESCORING_STRENGTH)
    chosen = []

    def likelihood(dimension):
        scores = reference.log_posteriors(
            fitted, points, [*chosen, dimension], temperature=search._RESCORING_SOFTNESS
        )
        return scores[np.arange(len(points)), held.labels].sum()

    for _ in range(6):
        finalists = [dimension for dimension in range(12) if dimension not in chosen]
        chosen.append(max(finalists, key=likelihood))
        assert rescoring.choose(finalists) == chosen[-1]


def test_a_mixtures_prefixes_are_its_marginals():
    (points, labels), *_ = random_problem(3, values=2, width=5, sizes=(500,), separation=1)
    clusters = [experts.clustered(points[labels == value]) for value in range(2)]
    mixture = experts.Mixture.fit(clusters, strength=20, kept=0.9, ridge=np.zeros(5))
    assert len(mixture.means) > 4
    for k, evidence in enumerate(mixture.evidence(points.astype(float), slice(None)), 1):
        parts = zip(mixture.means, mixture.covariances, mixture.log_shares, strict=True)
        logits = [
            multivariate_normal(m[:k], c[:k, :k]).logpdf(points[:, :k]) / experts._SOFTNESS + s
            for m, c, s in parts
        ]
        first, second = (logsumexp(own, 0) for own in np.split(logits, mixture.starts[1:-1]))
        np.testing.assert_allclose(evidence[1] - evidence[0], experts._SOFTNESS * (second - first), atol=1e-4)


def test_the_logistic_expert_is_a_logistic_regression():
    (points, labels), *_ = random_problem(4, width=4, sizes=(3000,))
    evidence = experts.Logistic.fit(points, labels, np.zeros(4)).evidence(points, slice(None))
    for k in (1, 4):
        expected = LogisticRegression(C=0.1).fit(points[:, :k], labels).predict_proba(points[:, :k])
        found = np.exp(log_softmax(evidence[k - 1].T + np.log(np.bincount(labels)), 1))
        assert abs(found - expected).mean() < 0.01


def test_the_bound_is_close_to_the_true_information():
    problem = planted(sizes=(4000, 1000, 4000))
    vectors, labels = problem[2]
    odds = 2 * vectors[:, [3, 7]].sum(1) - 4
    best = 1 - np.logaddexp(0, odds * (1 - 2 * labels)).mean() / np.log(2)
    selection = fitted_selection(*problem, k=10)
    assert set(selection.dimensions[:2]) == {3, 7}
    assert selection.curves.nmi[1:] == pytest.approx([best] * 9, abs=0.01)
    assert selection.full_accuracy == pytest.approx(((odds > 0) == labels).mean(), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_give_about_zero(seed):
    problem = [(vectors, np.roll(labels, 1)) for vectors, labels in planted(seed, (400, 100, 1000), 1500)]
    assert abs(nmi(problem, k=30)).max() < 0.02


def test_it_finds_what_no_single_mean_shows():
    """Dimension 1 only cancels noise in dimension 0, and dimension 2 only differs in spread."""
    problem = planted(1, (2000, 500, 500), 200)
    for vectors, labels in problem:
        vectors[:, [3, 7]] -= 2 * labels[:, None]
        vectors[:, 0] = 0.5 * vectors[:, 0] + vectors[:, 1] + labels
        vectors[:, 2] *= 1 + labels
    assert set(fitted_selection(*problem, k=3).dimensions) == {0, 1, 2}


def test_a_value_in_several_clumps_is_read_better_than_by_one_gaussian():
    generator, problem = np.random.default_rng(5), []
    for size in (1600, 400, 500):
        clumps = generator.integers(6, size=size)
        problem.append(((clumps + generator.normal(0, 0.15, size))[:, None], clumps % 2))
    assert nmi(problem, k=1)[0] > nmi(problem, k=1, estimator="map")[0] + 0.5


@pytest.mark.parametrize("factor", [1e3, 1e30])
@pytest.mark.parametrize("split", range(3))
def test_an_outlier_costs_little_and_is_reported(split, factor):
    problem = planted()
    problem[split][0][5] = factor * (1 - 2 * problem[split][1][5])
    with pytest.warns(
        UserWarning, match=f"1 of the .* {['train', 'dev', 'test'][split]} vectors .* in row 5"
    ):
        found = select_dimensions(*problem, k=10).curves.nmi
    assert found[1:] == pytest.approx(nmi(planted())[1:], abs=0.02)


def test_sparse_noise_does_not_pull_the_curve_down():
    problem = planted(2, width=1000)
    for seed, (vectors, _) in enumerate(problem):
        vectors[:, 8:] *= np.random.default_rng(seed).random((len(vectors), 992)) < 0.002
    curve = nmi(problem, k=50)
    assert curve[1:].min() > curve.max() - 0.03 > 0.55
    with pytest.warns(UserWarning, match="selected dimensions are sparse"):
        select_dimensions(*[(vectors[:, :100], labels) for vectors, labels in problem], k=20, estimator="map")


def test_copies_of_a_dimension_are_skipped():
    problem = planted(width=10)
    for vectors, _ in problem:
        vectors[:, 8], vectors[:, 9] = vectors[:, 3], 1 - 5 * vectors[:, 7]
    with pytest.warns(UserWarning, match=r"stopped at 8 of 10 dimensions.*copies"):
        chosen = set(select_dimensions(*problem, k=10).dimensions)
    assert len(chosen & {3, 8}) == len(chosen & {7, 9}) == 1
    with pytest.warns(UserWarning, match=r"1 of the selected dimensions are duplicates"):
        select_dimensions(*problem, k=10, estimator="map")


@pytest.mark.parametrize(
    "change", [lambda x: x * 1e-200, lambda x: x * 1e90, lambda x: x + 1e6, lambda x: x.astype(np.float16)]
)
def test_units_and_number_types_do_not_matter(change):
    assert nmi([(change(x), y) for x, y in planted()], k=3) == pytest.approx(nmi(planted(), k=3), abs=2e-3)


def test_the_gaussian_estimators_warn_or_refuse_by_name():
    problem = planted(width=10)
    with pytest.raises(DimprobeError, match="squares vanish"):
        select_dimensions(*[(x * 1e-200, y) for x, y in problem], k=2, estimator="map")
    problem[0][0][5] *= 1000
    with pytest.warns(UserWarning, match="can wreck the map estimator"):
        select_dimensions(*problem, k=2, estimator="map")


def test_wide_sparse_vectors_stay_sparse():
    problem = []
    for seed, size in enumerate((1500, 300, 300)):
        labels, noise = np.arange(size) % 3, sparse.random_array((size, 2**18), density=1e-4, rng=seed)
        marks = sparse.csr_array((np.ones(size), (np.arange(size), 1000 * labels)), noise.shape)
        problem.append((noise + marks, labels))
    tracemalloc.start()
    selection = fitted_selection(*problem, k=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(selection.dimensions) < {0, 1000, 2000}
    assert min(selection.curves.nmi[-1], selection.full_accuracy) > 0.97
    assert peak < 1500 * 2**18  # A quarter of train's dense form in float32.
    with pytest.raises(DimprobeError, match=r"needs [\d,]+ GB .* 262,144 dimensions.*'blend'"):
        fitted_selection(*problem, estimator="map")


def test_a_thinned_pool_keeps_rare_values_and_the_true_prior(monkeypatch):
    problem = planted(3, (6000, 1000, 3000), 10)
    problem = [(x[kept := (y == 0) | (np.arange(len(y)) % 12 == 0)], y[kept]) for x, y in problem]
    whole = nmi(problem, k=2)
    monkeypatch.setattr("probing.probe.folds.MAX_EXAMPLES", 1000)
    thinned = pool_of(problem)
    assert (len(thinned.labels), (thinned.labels == 1).sum()) == (1000, thinned.counts[1])
    assert nmi(problem, k=2)[-1] == pytest.approx(whole[-1], abs=0.02)


def test_every_option_of_the_earlier_default_has_its_effect():
    problem = random_problem(6, sizes=(500, 100, 100), separation=0.3)
    plain = fitted_selection(*problem, k=6)
    diagonal = fitted_selection(*problem, k=6, diagonal=True).probe
    assert not np.tril(diagonal.experts.mixture.whiteners, -1).any()
    assert not diagonal.stacking_weights[:, -1].any()
    shared = fitted_selection(*problem, k=6, prior_strength=1e9).probe.experts.gaussians.covariances
    assert (
        np.ptp(shared, axis=0).max() < 1e-6 < np.ptp(plain.probe.experts.gaussians.covariances, axis=0).max()
    )
    assert fitted_selection(*problem, k=6, criterion="mi").curves == plain.curves


def test_the_accuracy_criterion_favours_the_common_values():
    generator = np.random.default_rng(7)
    labels = generator.choice(3, 2500, p=[0.45, 0.45, 0.1])
    vectors = generator.standard_normal((2500, 2)) + np.array([[0, 0], [1.6, 0], [0.8, 6]])[labels]
    problem = [(vectors[start::3], labels[start::3]) for start in range(3)]
    chosen = [
        fitted_selection(*problem, k=1, criterion=name).dimensions for name in ("accuracy", "likelihood")
    ]
    assert chosen == [[0], [1]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_products_in_pytorch_give_the_same_probe(device):
    problem = random_problem(8, width=40, sizes=(600, 100, 100))
    ours, theirs = (
        fitted_selection(*problem, k=8, **options)
        for options in ({"device": "cpu"}, {"engine": "torch", "device": device})
    )
    assert (theirs.dimensions, theirs.curves, theirs.full_accuracy) == (
        ours.dimensions,
        ours.curves,
        ours.full_accuracy,
    )


@pytest.mark.parametrize(
    ("options", "width", "form", "expected"),
    [
        ({}, 768, np.asarray, None),
        ({}, 4096, np.asarray, "cuda"),
        ({}, 4096, sparse.csr_array, None),
        ({"device": "cpu"}, 4096, np.asarray, None),
        ({"device": "cuda"}, 768, np.asarray, "cuda"),
        ({"engine": "torch"}, 768, np.asarray, "cuda"),
    ],
)
def test_a_gpu_is_taken_for_large_dense_vectors_or_on_request(monkeypatch, options, width, form, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    part = form(np.zeros((2500, width), np.float32)), np.arange(2500) % 2
    splits = splits_from_arrays(part, part, part)
    assert fitting._multiplier([splits.train, splits.dev], ProbeOptions(**options)) == expected


def test_the_number_of_threads_changes_nothing(monkeypatch):
    problem, found = planted(4, (3000, 500, 500)), []
    for threads in (1, 3):
        monkeypatch.setattr("probing.devices.THREADS", threads)
        found.append(fitted_selection(*problem, k=8).test_log_probabilities)
    np.testing.assert_array_equal(*found)
