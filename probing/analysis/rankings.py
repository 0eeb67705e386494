"""Rival orders of the dimensions, each scored by our probe and by a logistic regression."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.stats import ortho_group

from probing.analysis.aggregates import steps_up_to
from probing.analysis.linear import fit_linear
from probing.probe import metrics
from probing.probe.classifier import Probe
from probing.probe.examples import Examples, Splits
from probing.probe.model import Model
from probing.probe.reading import Tokens
from probing.probe.selection import learn
from probing.probed import Probed
from probing.progress import Progress
from probing.results import Ranking
from probing.settings import ProbeSettings

_LINEAR_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_ROTATION_BLOCK = 4096


def compare_rankings(probed: Probed, settings: ProbeSettings, progress: Progress) -> dict[str, Ranking]:
    rivals = len(set(settings.rankings)) + bool(settings.given_dimensions)
    model = probed.selection.model
    rankings: dict[str, Ranking] = {}
    progress("ranking", 0, rivals + 1)
    for name, splits, probe in _rivals(probed, settings):
        dimensions = probe.dimensions
        scores, predictions = probe.score(Tokens(splits.test, model.gaussians.means.device))
        steps = steps_up_to(len(dimensions), _LINEAR_STEPS)
        linear = [
            fit_linear(splits, dimensions[:step], refit_with_dev=model.cross_fitted).score(splits.test)
            for step in steps
        ]
        rankings[name] = Ranking(
            dimensions=dimensions,
            curves=metrics.curves(scores, predictions, splits.test.labels),
            intervals=probed.intervals(scores, predictions, splits, settings),
            linear_steps=steps,
            linear_nmi=[curves.nmi[0] for curves in linear],
            linear_accuracy=[curves.accuracy[0] for curves in linear],
        )
        progress("ranking", len(rankings), rivals + 1)
    return rankings


def by_mean_difference(model: Model) -> list[int]:
    """Antverg and Belinkov's "Probeless": the gaps between the values' means, summed over pairs."""
    means = model.gaussians.means
    return (means[:, None] - means).abs().sum((0, 1)).argsort(descending=True, stable=True).tolist()


def _rivals(probed: Probed, settings: ProbeSettings) -> Iterator[tuple[str, Splits, Probe]]:
    splits, model, k = probed.splits, probed.selection.model, len(probed.selection.dimensions)
    varying = model.candidates.nonzero()[:, 0].tolist()
    orders: dict[str, Callable[[], list[int]]] = {
        "random": lambda: np.random.default_rng(settings.seed).permutation(varying).tolist(),
        "probeless": lambda: by_mean_difference(model),
        "linear": lambda: fit_linear(splits, varying, refit_with_dev=model.cross_fitted).ranking(),
    }
    yield "greedy", splits, probed.selection.probe
    for name, order in orders.items():
        if name in settings.rankings:
            yield name, splits, model.marginal(order()[:k])
    if "rotation" in settings.rankings:
        # If greedy selection does as well in a random basis, the model's own axes are not special.
        rotation = ortho_group.rvs(splits.train.width, random_state=settings.seed)
        train, dev, test = (_rotated(part, rotation) for part in (splits.train, splits.dev, splits.test))
        _, probe = learn(train, dev, splits.values, settings.probe_options())
        yield "rotation", Splits(splits.values, train, dev, test), probe
    if settings.given_dimensions:
        yield "given", splits, model.marginal(settings.given_dimensions)


def _rotated(examples: Examples, rotation: metrics.Floats) -> Examples:
    """On disk, like the vectors that it comes from."""
    rows, inverse = np.unique(examples.rows, return_inverse=True)
    with tempfile.TemporaryFile() as file:
        vectors = np.memmap(file, np.float32, "w+", shape=(len(rows), examples.width))
    for start in range(0, len(rows), _ROTATION_BLOCK):
        block = slice(start, start + _ROTATION_BLOCK)
        vectors[block] = examples.vectors[rows[block]] @ rotation
    return replace(examples, vectors=vectors, rows=inverse)
