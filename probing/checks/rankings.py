"""Rival orders of the dimensions, each scored by our probe and by a linear one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import log_softmax
from scipy.stats import ortho_group
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probing.checks.rounds import Probed
from probing.encoders.reader import scratch_matrix
from probing.errors import DimprobeError
from probing.probe.classes.target import Classifier, ClassScores
from probing.probe.examples import Examples, Splits
from probing.probe.linear import LinearProbe
from probing.probe.prefilter import by_mean_difference, one_against_the_rest
from probing.progress import Progress
from probing.schema.curves import Curves
from probing.schema.probe_request import ProbeOptions
from probing.schema.results import Ranking
from probing.stats.aggregates import steps_up_to
from probing.stats.intervals import Floats

MAX_EXAMPLES = 50_000
_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
_LINEAR_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_ROTATION_BLOCK = 4096
_MAX_DENSE_CELLS = 2**28


@dataclass(frozen=True)
class LogisticProbe:
    dimensions: list[int]
    scaler: StandardScaler
    regression: LogisticRegression

    def log_probabilities(self, examples: Examples) -> Floats:
        """(examples, values)"""
        logits = self.regression.decision_function(self.scaler.transform(examples.columns(self.dimensions)))
        if logits.ndim == 1:  # With two values, scikit-learn gives only the second's logit.
            logits = np.stack([np.zeros_like(logits), logits], 1)
        return log_softmax(logits, axis=1)

    def score(self, examples: Examples) -> Curves:
        """Curves of one point."""
        return ClassScores.of(self.log_probabilities(examples)[None], examples.labels).curves()

    def ranking(self) -> list[int]:
        """The dimensions by the size of their standardised weights."""
        order = np.argsort(-np.abs(self.regression.coef_).sum(0), kind="stable")
        return [self.dimensions[index] for index in order]


def fit_linear(splits: Splits, dimensions: list[int], *, refit_with_dev: bool) -> LogisticProbe:
    """Fit on standardised train vectors, weakening the L2 penalty while the dev likelihood improves."""
    train, dev = _at_most(splits.train), _at_most(splits.dev)
    scaler = StandardScaler()
    features = scaler.fit_transform(train.columns(dimensions))
    probe = LogisticProbe(dimensions, scaler, LogisticRegression(warm_start=True, max_iter=300))
    best_score, best = -np.inf, _INVERSE_PENALTIES[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for inverse_penalty in _INVERSE_PENALTIES:
            probe.regression.set_params(C=inverse_penalty).fit(features, train.labels)
            score = probe.log_probabilities(dev)[np.arange(len(dev)), dev.labels].mean()
            if score < best_score:
                break
            best_score, best = score, inverse_penalty
        labels = train.labels
        if refit_with_dev:
            features = np.vstack([features, scaler.transform(dev.columns(dimensions))])
            labels = np.concatenate([labels, dev.labels])
        probe.regression.set_params(C=best).fit(features, labels)
    return probe


def _linear(splits: Splits, dimensions: list[int], options: ProbeOptions) -> tuple[Curves, list[int]]:
    """A linear probe's test scores on these dimensions, and those by the size of their standardised weights."""
    if splits.train.numbers is None:
        logistic = fit_linear(splits, dimensions, refit_with_dev=options.learns_from_dev)
        return logistic.score(splits.test), logistic.ranking()
    train, dev, test = (
        replace(part, vectors=part.columns(dimensions), rows=np.arange(len(part)), shortlist=None)
        for part in (_at_most(splits.train), _at_most(splits.dev), splits.test)
    )
    ridge = LinearProbe.fit(Splits(splits.target, train, dev, test))
    places, weights = ridge.direction.dimensions, ridge.direction.weights[:, 0]
    order = places[np.argsort(-abs(weights) * train.vectors.std(0)[places], kind="stable")]
    return ridge.score(test).curves(), [dimensions[place] for place in order]


def _at_most(examples: Examples) -> Examples:
    """An even sample that still has every value."""
    if len(examples) <= MAX_EXAMPLES:
        return examples
    firsts = np.unique(examples.labels, return_index=True)[1]
    return examples.take(np.union1d(np.linspace(0, len(examples) - 1, MAX_EXAMPLES).astype(np.int64), firsts))


def compare_rankings(
    probed: Probed, names: Sequence[str], given: Sequence[int], progress: Progress
) -> dict[str, Ranking]:
    rivals = len(set(names)) + bool(given)
    rankings: dict[str, Ranking] = {}
    progress("ranking", 0, rivals + 1)
    for name, splits, probe in _rivals(probed, names, given):
        dimensions = probe.dimensions
        scores = splits.target.score(probe, splits.test)
        steps = steps_up_to(len(dimensions), _LINEAR_STEPS)
        linear = [_linear(splits, dimensions[:step], probed.options)[0] for step in steps]
        names_kept = (name for name in linear[0].named() if f"linear_{name}" in Ranking.model_fields)
        by_step: dict[str, Any] = {
            f"linear_{name}": [getattr(each, name)[0] for each in linear] for name in names_kept
        }
        rankings[name] = Ranking(
            dimensions=dimensions,
            curves=scores.curves(),
            intervals=probed.intervals(scores, on_test=True),
            linear_steps=steps,
            **by_step,
        )
        progress("ranking", len(rankings), rivals + 1)
    return rankings


def _check_affordable(names: Sequence[str], train: Examples) -> None:
    if "rotation" in names and train.shortlist:
        raise DimprobeError(
            "The rotation ranking mixes every dimension, and a joint search this wide keeps only a shortlist. Leave "
            "that ranking out, or search each layer by itself.",
            field="rankings",
        )
    for name, rows in (("linear", min(len(train), MAX_EXAMPLES)), ("rotation", max(len(train), train.width))):
        if name in names and train.is_sparse and rows * train.width > _MAX_DENSE_CELLS:
            raise DimprobeError(
                f"The {name} ranking would turn these sparse vectors into a dense {rows:,} × {train.width:,} "
                "matrix. Use the random, probeless or one_vs_rest ranking.",
                field="rankings",
            )


def _rivals(
    probed: Probed, names: Sequence[str], given: Sequence[int]
) -> Iterator[tuple[str, Splits, Classifier]]:
    splits, model, k = probed.splits, probed.fitted.model, len(probed.fitted.dimensions)
    varying = splits.train.varying.tolist()
    seen = [splits.train, splits.dev] if probed.options.learns_from_dev else [splits.train]
    _check_affordable(names, splits.train)
    orders: dict[str, Callable[[], list[int]]] = {
        "random": lambda: splits.train.in_random_order(np.random.default_rng(probed.seed)),
        "probeless": lambda: by_mean_difference(seen),
        "one_vs_rest": lambda: list(filter(set(varying).__contains__, one_against_the_rest(seen))),
        "linear": lambda: _linear(splits, varying, probed.options)[1],
    }
    yield "greedy", splits, probed.fitted.probe
    for name, order in orders.items():
        if name in names:
            yield name, splits, model.marginal(order()[:k])
    if "rotation" in names:
        # If greedy selection does as well in a random basis, the model's own axes are not special.
        rotation = ortho_group.rvs(splits.train.width, random_state=probed.seed)
        train, dev, test = (_rotated(part, rotation) for part in splits.parts)
        _, probe = splits.target.learn(train, dev, probed.options)
        yield "rotation", Splits(splits.target, train, dev, test), probe
    if given:
        yield "given", splits, model.marginal(list(given))


def _rotated(examples: Examples, rotation: Floats) -> Examples:
    rows, firsts, inverse = np.unique(examples.rows, return_index=True, return_inverse=True)
    vectors = scratch_matrix((len(rows), examples.width), np.float32)
    for start in range(0, len(rows), _ROTATION_BLOCK):
        block = slice(start, start + _ROTATION_BLOCK)
        vectors[block] = examples.take(firsts[block]).matrix() @ rotation
    return replace(examples, vectors=vectors, rows=inverse)
