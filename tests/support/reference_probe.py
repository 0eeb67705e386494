"""The probe from its definition, in SciPy: a new density for every candidate. It shares no code with ours."""

import numpy as np
from scipy.special import log_softmax
from scipy.stats import multivariate_normal


def random_problem(seed, *, values=3, width=12, sizes=(150, 70, 60), separation=0.5):
    """Correlated Gaussians with unequal priors, and a different covariance for each value."""
    generator = np.random.default_rng(seed)
    means = separation * generator.standard_normal((values, width))
    mixing = np.eye(width) + generator.standard_normal((values, width, width)) / np.sqrt(2 * width)
    priors = generator.dirichlet(np.full(values, 8))
    splits = []
    for size in sizes:
        labels = generator.permutation(
            [*range(values)] * 3 + [*generator.choice(values, size - 3 * values, p=priors)]
        )
        noise = np.einsum("nij,nj->ni", mixing[labels], generator.standard_normal((size, width)))
        splits.append(((means[labels] + noise).astype(np.float32), labels))
    return splits


def fit(vectors, labels, estimator, *, diagonal=False, prior_strength=4000, prior_dof=None):
    """(prior, mean, covariance) for each value."""
    vectors = vectors.astype(np.float64)
    total, width = vectors.shape
    groups = [vectors[labels == value] for value in np.unique(labels)]
    scatters = [np.cov(group.T, ddof=0) * len(group) for group in groups]
    within = sum(scatters)
    shared = (within + np.diag(np.diag(within / total))) / total
    fitted = []
    for group, scatter in zip(groups, scatters, strict=True):
        n = len(group)
        covariance = {
            "mle": scatter / n,
            "map": (np.diag(np.diag(scatter / n)) + scatter) / ((prior_dof or width + 2) + n + width + 2),
            "pooled": (prior_strength * shared + scatter) / (prior_strength + n),
        }[estimator]
        fitted.append((n / total, group.mean(0), np.diag(np.diag(covariance)) if diagonal else covariance))
    return fitted


def log_posteriors(fitted, vectors, dimensions, *, temperature=1.0):
    columns = []
    for prior, mean, covariance in fitted:
        corner = covariance[np.ix_(dimensions, dimensions)]
        density = multivariate_normal(mean[dimensions], corner)
        columns.append(
            np.log(prior) + density.logpdf(vectors[:, dimensions].astype(np.float64)) / temperature
        )
    return log_softmax(np.stack(columns, 1), axis=1)


def greedy(folds, candidates, k, criterion="likelihood"):
    """`folds` are (fitted, vectors, labels)."""

    def score(dimensions):
        total = 0
        for fitted, vectors, labels in folds:
            scores = log_posteriors(fitted, vectors, dimensions)
            hits = scores.argmax(1) == labels
            total += hits.sum() if criterion == "accuracy" else scores[np.arange(len(labels)), labels].sum()
        return round(total, 8)

    chosen = []
    for _ in range(k):
        chosen.append(max((j for j in candidates if j not in chosen), key=lambda j: score([*chosen, j])))
    return chosen


def probe(train, dev, test, k, estimator, criterion="likelihood", **options):
    """The dimensions, and the test NMI and accuracy after each."""
    fitted = fit(*train, estimator, **options)
    varying = np.flatnonzero(np.ptp(train[0], axis=0)).tolist()
    chosen = greedy([(fitted, *dev)], varying, k, criterion)
    vectors, labels = test
    shares = np.bincount(labels) / len(labels)
    entropy = -(shares * np.log(shares)).sum()
    nmi, accuracy = [], []
    for size in range(1, k + 1):
        scores = log_posteriors(fitted, vectors, chosen[:size])
        nmi.append(1 + scores[np.arange(len(labels)), labels].mean() / entropy)
        accuracy.append((scores.argmax(1) == labels).mean())
    return chosen, nmi, accuracy
