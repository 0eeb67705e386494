"""Cross-fitting against separate fits to each fold's remainder."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import multivariate_t

from probing import select_dimensions
from probing.probe.gaussian import crossfit
from probing.probe.gaussian.model import calibrate
from tests.support import reference_probe as reference
from tests.support.fitted import fitted_selection
from tests.support.reference_probe import random_problem

ENGINES = [
    ("crossfit", "numba", "cpu"),
    ("crossfit", "torch", "cpu"),
    ("student", "numba", "cpu"),
    ("student", "torch", "cpu"),
    pytest.param("crossfit", "triton", "cuda", marks=pytest.mark.cuda),
    pytest.param("student", "triton", "cuda", marks=pytest.mark.cuda),
]


def shrunk_fit(vectors, labels):
    share = crossfit.UNCORRELATED_TOKENS / (crossfit.UNCORRELATED_TOKENS + len(labels))
    return [
        (prior, mean, (1 - share) * covariance + share * np.diag(np.diag(covariance)))
        for prior, mean, covariance in reference.fit(vectors, labels, "pooled", prior_strength=50)
    ]


@pytest.mark.parametrize(("estimator", "engine", "device"), ENGINES)
def test_selection_and_scores_match_the_definition(estimator, engine, device, monkeypatch):
    monkeypatch.setattr(crossfit, "UNCORRELATED_TOKENS", 40)
    train, dev, test = random_problem(0, width=9)
    options = {"estimator": estimator, "prior_strength": 50, "engine": engine, "device": device}
    selection = fitted_selection(train, dev, test, k=5, **options)

    vectors, labels = np.concatenate([train[0], dev[0]]), np.concatenate([train[1], dev[1]])
    rank = np.array([(labels[:i] == label).sum() for i, label in enumerate(labels)])
    fold_of = rank * 5 // np.bincount(labels)[labels]
    folds = [
        (shrunk_fit(vectors[~held], labels[~held]), vectors[held], labels[held])
        for held in fold_of == np.arange(5)[:, None]
    ]
    dof = selection.model.settings.get("dof")
    assert (dof is None) == (estimator == "crossfit")
    assert selection.dimensions == reference.greedy(
        folds, range(9), 5, dof=dof, softness=crossfit.SELECTION_TEMPERATURE
    )
    for step, temperature in enumerate(selection.probe.temperatures):
        chosen = selection.dimensions[: step + 1]
        scores = reference.log_posteriors(
            shrunk_fit(vectors, labels), test[0], chosen, dof=dof, temperature=temperature
        )
        np.testing.assert_allclose(
            selection.test_log_probabilities[step], scores[np.arange(60), test[1]], atol=1e-9
        )


def test_a_large_pool_is_sampled_for_the_folds_and_fitted_whole(monkeypatch):
    monkeypatch.setattr(crossfit, "MAX_HELD_OUT", 100)
    model = fitted_selection(*random_problem(1), k=3, estimator="crossfit").model
    assert [fold.gaussians.moments.counts.sum() + len(fold.held_out) for fold in model.folds] == [220] * 5
    assert sum(len(fold.held_out) for fold in model.folds) == 100


def test_a_value_with_two_examples():
    train, dev, test = random_problem(2)
    train[1][:2] = 3
    selection = select_dimensions(train, dev, test, k=4, estimator="crossfit")
    assert selection.values == [0, 1, 2, 3]
    assert selection.curves.nmi[-1] > 0


def test_temperatures_minimise_the_held_out_loss():
    generator = np.random.default_rng(3)
    log_priors = np.log([0.6, 0.3, 0.1])[:, None, None]
    labels = generator.choice(3, 500, p=[0.6, 0.3, 0.1])
    signal = np.array([0.8, 2, 9])[:, None] * (labels == np.arange(3)[:, None, None])
    evidence = (signal + generator.standard_normal((3, 3, 500))) * np.array([1, 6, 1])[:, None]
    evidence[:, 2, :20] = np.roll(evidence[:, 2, :20], 1, axis=0)
    weights = generator.integers(1, 4, 500).astype(float)

    def loss(temperature, prefix):
        return (
            -log_softmax(evidence[:, prefix] / temperature + log_priors[:, 0], 0)[labels, np.arange(500)]
            @ weights
        )

    logits = evidence + log_priors
    odds = logits - logits[labels, :, np.arange(500)].T
    found = calibrate(*map(torch.tensor, (odds, log_priors - log_priors[labels, 0, 0], weights)))
    expected = [minimize_scalar(loss, bounds=(0.5, 20), args=(prefix,)).x for prefix in range(3)]
    np.testing.assert_allclose(1 / found.inverse_temperatures, expected, rtol=5e-3)


def test_student_finds_heavy_tails_and_gains_from_them():
    generator = np.random.default_rng(4)
    problem = []
    for size in (12_000, 3000, 3000):
        labels = generator.integers(2, size=size)
        noise = multivariate_t(np.zeros(8), df=6, seed=generator).rvs(size)
        problem.append((noise + labels[:, None], labels))
    student, gaussian = (fitted_selection(*problem, k=8, estimator=name) for name in ("student", "crossfit"))
    assert 5 < student.model.settings["dof"] < 8
    assert student.curves.nmi[-1] > gaussian.curves.nmi[-1]
