"""Fitting the blend probe.

Dimensions are selected and the classifiers fitted on all the data, and then again without each inner fold. The
held-out predictions give the stacking weights.

Where labels are few and noisy, the probe may instead imitate a dense ridge regression: it selects and fits against
that teacher's outputs. This is preconditioning (Paul, Bair, Hastie and Tibshirani, 2008).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from scipy.optimize import minimize, minimize_scalar

from probing.devices import blas, chunks, in_threads, resolve_device
from probing.probe.classes.experts import (
    PRIOR_STRENGTH,
    Blend,
    Experts,
    Integers,
    Logistic,
    Points,
    gaussian_per_value,
    prefix_sizes,
    softmax_loss,
)
from probing.probe.classes.search import ClassMatrix, search
from probing.probe.examples import Examples, Outline, outlier_size
from probing.probe.folds import FOLDS, held_out_folds
from probing.probe.least_squares import ForwardSelection, Terms
from probing.probe.linear import fit_ridge
from probing.progress import Progress, no_progress
from probing.schema.probe_request import ProbeOptions
from probing.stats.intervals import Floats
from probing.stats.scores import entropy


def imitations(
    data: ClassMatrix, usable: NDArray[np.bool_], k: int
) -> Iterator[tuple[int, list[int], Logistic]]:
    """Sparse linear imitations of a dense ridge regression, as (held-out fold, columns, classifier).

    There is one for each inner fold, and last one fitted to all the examples. `usable` has a mask of columns for
    each.
    """
    shares = np.bincount(data.labels) / len(data.labels)
    responses, held_out = np.eye(len(shares))[data.labels], held_out_folds(data.folds)
    teacher = fit_ridge(data.standardised(), responses, data.folds, usable, held_out)
    terms = Terms.of(data.matrix, data.folds)
    for fold, outputs in teacher.outputs.items():
        seen = replace(data.without(fold if fold < FOLDS else None), candidates=usable[fold])
        # To first order, a change in a value's probability divided by its prior is the change in its logit.
        logits = seen.centred(outputs) / shares
        logits /= logits[seen.examples].std() or 1
        search = ForwardSelection(data, terms, seen, logits, copy_share=1e-3, damped=False)
        columns = search.select(k, np.ones(len(shares)))
        points = data.points(columns).astype(np.float64)
        slopes = _prefix_slopes(seen.centred(points), logits)
        yield fold, columns, Logistic(slopes, -slopes @ points[seen.examples].mean(0))


def _prefix_slopes(points: Floats, targets: Floats) -> Floats:
    """The least-squares slopes on the first 1, 2, … columns, from one QR factorisation: (k, targets, k)."""
    basis, triangle = np.linalg.qr(points)
    inverse = solve_triangular(triangle, np.eye(len(triangle)))
    return np.cumsum((basis.T @ targets)[:, :, None] * inverse.T[:, None], axis=0)


_LARGEST_WEIGHT = 4.0
# Activations up to this many times the largest in training count as in distribution, unless they are outliers.
_REACH = 3
# New stacking weights must gain this many nats over all the held-out examples, which is about what chance gains.
_LEAST_GAIN = 3.0
# The weight that a useless classifier keeps: too small to move a probability, but enough to rank examples for AUROC.
_TRACE = 1e-3
# Imitation is tried if the blend leaves _NOISY of the entropy unexplained and there are at most _FEW_EXAMPLES. The
# blend is kept if it beats the imitation by _CLEARLY_BETTER nats over all the held-out examples.
_NOISY, _FEW_EXAMPLES, _CLEARLY_BETTER = 0.4, 5000, 15.0
_FULL_WIDTH_STEPS, _FULL_WIDTH_UNCORRELATED = 8, 1500
# Below this many cells, NumPy finishes the selection sooner than torch can be imported.
_WORTH_A_GPU = 2**24


class BlendModel:
    """Train and dev, prepared so that a blend probe can be selected from them, or fitted on any given dimensions."""

    def __init__(self, train: Examples, dev: Examples, values: int, options: ProbeOptions) -> None:
        parts = [part for part in (train, dev) if len(part)]
        multiplier = _multiplier(parts, options)
        self._data = ClassMatrix(parts, values, multiplier)
        self._options = options
        self.device = multiplier or "cpu"
        largest = max(part.extent.sizes.max() for part in parts)
        self._reach = float(np.clip(outlier_size(train), largest, _REACH * largest))
        self._train = train
        self.settings = {
            "prior_strength": options.prior_strength or PRIOR_STRENGTH,
            "examples": len(self._data.labels),
        }

    def select(self, progress: Progress) -> Blend:
        def choose(left_out: list[int | None]) -> list[list[int]]:
            fits = [(self._data.moments(without), self._train.candidates(without)) for without in left_out]
            return search(self._data, fits, self._options)

        options, data = self._options, self._data
        blend, loss = self._blend(choose, options.k, progress)
        is_noisy = loss > _NOISY * np.log(2) * entropy(data.counts) and len(data.labels) <= _FEW_EXAMPLES
        if not (options.imitate and is_noisy) or options.diagonal:
            return blend
        usable = data.varies & np.stack([self._train.candidates(fold) for fold in (*range(FOLDS), None)])
        return self._imitation(usable, blend, loss) if usable.any(1).all() else blend

    def _imitation(self, usable: NDArray[np.bool_], blend: Blend, blend_loss: float) -> Blend:
        """A dense probe's imitation, unless `blend` does clearly better on the same held-out examples."""
        data, log_priors = self._data, blend.log_priors
        with blas().limit(limits=1):
            *inner_fits, (_, columns, linear) = imitations(data, usable, self._options.k)
            sizes, unseen = prefix_sizes(len(columns)), [data.folds == fold for fold, *_ in inner_fits]
            blocks = (
                fit.evidence(data.points(chosen)[rows], sizes.clip(max=len(chosen)) - 1)
                for (_, chosen, fit), rows in zip(inner_fits, unseen, strict=True)
            )
            labels = np.concatenate([data.labels[rows] for rows in unseen])
            factors, losses = zip(
                *(_best_factor(each, log_priors, labels) for each in np.concatenate(list(blocks), -1)),
                strict=True,
            )
            if (losses[-1] - blend_loss) * len(labels) > _CLEARLY_BETTER:
                return blend
            strength = self.settings["prior_strength"]
            experts = Experts.fit(data.points(columns), data.labels, data.ridge[columns], strength, False)
        self.settings["imitated"] = 1
        return replace(
            blend,
            dimensions=self._train.dimensions[columns].tolist(),
            squash=data.squash.take(columns),
            experts=replace(experts, logistic=linear),
            prefix_sizes=sizes,
            stacking_weights=np.outer(factors, [0, 0, 0, 1]),
        )

    def marginal(self, dimensions: list[int]) -> Blend:
        columns = self._train.places(list(dimensions))
        return self._blend(lambda left_out: [columns] * len(left_out), len(dimensions), no_progress)[0]

    def outline(self, dimensions: list[int]) -> Outline:
        """Each value's Gaussian on these dimensions, for the scatter plot."""
        data, strength, columns = self._data, self.settings["prior_strength"], self._train.places(dimensions)
        fit = gaussian_per_value(
            data.points(columns), data.labels, data.ridge[columns], strength, self._options.diagonal
        )
        return Outline(fit.means, fit.covariances, unmap=data.squash.take(columns).inverse)

    def _blend(
        self, choose: Callable[[list[int | None]], list[list[int]]], k: int, progress: Progress
    ) -> tuple[Blend, float]:
        """A fitted blend and its mean held-out loss in nats. `choose` selects columns for each fold to leave out."""
        data, sizes = self._data, prefix_sizes(min(k, self._data.width))
        folds = held_out_folds(data.folds)

        def fit(selection: tuple[int | None, list[int]]) -> tuple[list[int], Experts, list[Points]]:
            without, columns = selection
            points, seen = data.points(columns), data.folds != without
            strength, diagonal = self.settings["prior_strength"], self._options.diagonal
            experts = Experts.fit(points[seen], data.labels[seen], data.ridge[columns], strength, diagonal)
            unseen, prefixes = points[~seen], sizes.clip(max=len(columns)) - 1
            evidence = [experts.evidence(unseen[chunk], prefixes) for chunk in experts.chunks(len(unseen))]
            return columns, experts, evidence

        log_priors, fits = np.log(data.counts / data.counts.sum()), []
        with blas().limit(limits=1):
            left_out = [None, *folds]
            for fitted in in_threads(fit, list(zip(left_out, choose(left_out), strict=True))):
                fits.append(fitted)
                progress("selecting", k * len(fits), k * (1 + len(folds)))
            held_out = np.concatenate([np.flatnonzero(data.folds == fold) for fold in folds])
            evidence = np.concatenate([block for *_, blocks in fits for block in blocks], axis=-1)
            stacking, loss = _stacking_weights(
                evidence, log_priors, data.labels[held_out], data.weights[held_out], self._options.diagonal
            )
        columns, experts, _ = fits[0]
        steps, smoothing = prefix_sizes(len(columns)), 1 / (1 + len(data.labels))
        squash = data.squash.take(columns)
        dimensions = self._train.dimensions[columns].tolist()
        return Blend(
            dimensions, squash, experts, steps, stacking[: len(steps)], log_priors, smoothing, self._reach
        ), loss

    def full_accuracy(self, test: Examples) -> float | None:
        """The accuracy of a linear discriminant on all the dimensions. None if only a shortlist was kept."""
        if test.shortlist:
            return None
        with blas().limit(limits=1):
            slopes, intercepts = _discriminant(self._data, self._options.diagonal)
            blocks = (test.take(chunk) for chunk in chunks(len(test), test.cells_per_row, 2**23))
            best = [(self._data.squash.matrix(block) @ slopes + intercepts).argmax(1) for block in blocks]
        return float((np.concatenate(best) == test.labels).mean())


def _multiplier(parts: list[Examples], options: ProbeOptions) -> str | None:
    """The device on which torch multiplies by dense vectors, or None for NumPy."""
    no_gain = parts[0].is_sparse or sum(map(len, parts)) * parts[0].width < _WORTH_A_GPU
    if options.engine != "torch" and (options.device == "cpu" or (options.device == "auto" and no_gain)):
        return None
    device = resolve_device(options.device).type
    return device if not parts[0].is_sparse and (device != "cpu" or options.engine == "torch") else None


def _discriminant(data: ClassMatrix, diagonal: bool) -> tuple[Points, Floats]:
    """Linear discriminant analysis: slopes (width, values) and intercepts.

    It is solved by conjugate gradients, so the covariance is never formed.
    """
    moments, count = data.moments(), 0 if diagonal else len(data.labels)
    kept = count / (count + _FULL_WIDTH_UNCORRELATED)
    within, centre = moments.shares @ moments.variances, moments.shares @ moments.means
    variances, gaps = within + data.ridge, (moments.means - centre) * data.varies
    slopes, direction = np.zeros((2, *gaps.shape))
    residual, size, dot = gaps.copy(), np.ones((len(gaps), 1)), partial(np.vecdot, keepdims=True)
    for _ in range(_FULL_WIDTH_STEPS):
        size, previous = dot(residual, residual / variances) + 1e-300, size
        direction = residual / variances + size / previous * direction
        image = kept * data.covariance_times(direction, moments) + (variances - kept * within) * direction
        length = size / np.maximum(dot(direction, image), 1e-6 * size)
        slopes += length * direction
        residual -= length * image
    intercepts = np.log(data.counts) - np.vecdot(slopes, centre + gaps / 2)
    return np.ascontiguousarray(slopes.T, np.float32), intercepts


def _stacking_weights(
    evidence: Points, log_priors: Floats, labels: Integers, weights: Floats, diagonal: bool
) -> tuple[Floats, float]:
    """The stacking weights that maximise the held-out likelihood at each prefix size, and the last size's loss.

    Where more dimensions gain no more than chance would, the blend of the size before is kept. On worthless vectors
    the probe therefore predicts the label frequencies.
    """
    _, experts, values, examples = evidence.shape
    evidence -= evidence.max(2, keepdims=True)
    shares, priors = (weights / weights.sum()).astype(np.float32), log_priors[:, None].astype(np.float32)
    # With `diagonal`, the logistic regression gets no weight, since it cannot ignore correlations.
    bounds = [(0, _LARGEST_WEIGHT)] * experts + [(0, 0 if diagonal else _LARGEST_WEIGHT)]

    def loss(stacking: Floats, flat: Points) -> tuple[float, Floats]:
        logits = (stacking.astype(np.float32) @ flat).reshape(values, examples) + priors
        total = softmax_loss(logits, labels) @ shares.astype(np.float64)
        return total, (flat @ (logits * shares).ravel()).astype(np.float64)

    unchanged, guess = np.eye(1 + experts)[0], np.full(1 + experts, 1 / (1 + experts))
    below, stacking = np.zeros(values * examples, np.float32), []
    for at_size in evidence.reshape(len(evidence), experts, -1):
        flat = np.vstack([below, at_size])
        best = minimize(loss, guess, (flat,), "L-BFGS-B", jac=True, bounds=bounds, tol=1e-5)
        stacking.append(
            best.x if (loss(unchanged, flat)[0] - best.fun) * examples > _LEAST_GAIN else unchanged
        )
        below, guess = stacking[-1].astype(np.float32) @ flat, best.x
    # Prefixes that beat the prior by no more than chance get `_TRACE`, so that their AUROC is still informative.
    untrusted = np.logical_and.accumulate([row is unchanged for row in stacking])
    trace = _TRACE * np.eye(1 + experts)[1 if diagonal else -1]
    return np.where(untrusted[:, None], trace, stacking), loss(stacking[-1], flat)[0]


def _best_factor(evidence: Points, log_priors: Floats, labels: Integers) -> tuple[float, float]:
    """The factor on one expert's evidence, (values, examples), with the least mean loss; and that loss."""
    best = minimize_scalar(
        lambda factor: softmax_loss(factor * evidence + log_priors[:, None], labels).mean(),
        bounds=(_TRACE, _LARGEST_WEIGHT),
    )
    return best.x, best.fun
