"""A label that is a number: selecting and fitting with inner cross-validation, and scoring.

Dimensions are selected against the outputs of a teacher that sees them all, which are less noisy than the labels.
This is preconditioning (Paul, Bair, Hastie and Tibshirani, 2008). A ridge regression alone would blur the few
dimensions that are significant by themselves, so the teacher fits those first, as splines where they bend, and the
ridge regression takes the residual. Held-out examples choose the penalty and the weight of that first fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import chdtri

from probing.devices import blas, chunks, in_threads
from probing.errors import DimprobeError
from probing.probe.classes.target import cautions
from probing.probe.examples import Examples, Fitted, check_learnable, joined
from probing.probe.folds import FOLDS, FoldedMatrix, Subset, capacity, fold_numbers, held_out_folds
from probing.probe.least_squares import ForwardSelection, Terms
from probing.probe.numbers.regression import (
    STRAIGHT,
    Additive,
    Calibration,
    Grid,
    Integers,
    Regression,
    without_far_tails,
)
from probing.progress import Progress, no_progress
from probing.schema.probe_request import ProbeOptions
from probing.schema.results import Range
from probing.stats.intervals import Floats, ScoreTerms
from probing.stats.scores import Scores

_KNOTS = np.array([0.02, 0.08, 0.2, 0.32, 0.44, 0.56, 0.68, 0.8, 0.92, 0.98])


class NumberMatrix(FoldedMatrix):
    def __init__(self, parts: Sequence[Examples]) -> None:
        total = sum(map(len, parts))
        kept = np.linspace(0, total - 1, min(total, capacity(parts[0], copies=2))).astype(np.int64)
        examples = joined(parts, kept)
        super().__init__(parts, examples, fold_numbers([examples], FOLDS))
        self.grid, self.responses = Grid.fit(examples.quantities)
        self.bins = self.grid.bins_of(examples.quantities)
        self.straight = Terms.of(self.matrix, self.folds)
        self.bent = Terms.of(self._bumps(), self.folds)

    def points(self, columns: list[int]) -> Floats:
        return super().points(columns).astype(np.float64)

    def knots(self, column: int, curved: bool) -> Floats:
        """A spline's knots are quantiles of the column's distinct values, since a sparse column is mostly 0."""
        inner = np.unique(self.points([column]))[1:-1] if curved else np.zeros(0)
        return np.union1d([STRAIGHT], np.quantile(inner, _KNOTS, method="nearest") if len(inner) else [])

    def _bumps(self) -> Any:
        """A Gaussian bump of each column, with its linear part removed.

        It reveals U-shaped effects, which have no slope.
        """
        matrix, count = self.straight.matrix, len(self.folds)
        means = self.straight.sums.sum(0) / count
        variances = np.maximum(self.straight.squares.sum(0) / count - means**2, 1e-20)
        centres, rates = means.astype(np.float32), (-1 / variances).astype(np.float32)

        def bell(cells: Any, columns: Any = slice(None)) -> Any:
            return np.exp(np.maximum((cells - centres[columns]) ** 2 * rates[columns], -30))

        blocks = chunks(count, matrix.size / count)
        if sparse.issparse(matrix):
            bumps = matrix.copy()
            bumps.data = bell(matrix.data, matrix.indices) - bell(np.float32(0))[matrix.indices]
        else:
            bumps = np.empty_like(matrix)
            for block in blocks:
                bumps[block] = bell(matrix[block])
        moments = sum((bumps[block] * matrix[block]).sum(0) for block in blocks)
        slopes = ((moments - bumps.sum(0) * means) / (count * variances)).astype(np.float32)
        if sparse.issparse(matrix):
            bumps.data -= matrix.data * slopes[matrix.indices]
        else:
            for block in blocks:
                bumps[block] -= matrix[block] * slopes
        return bumps


class SplineSelection(ForwardSelection):
    """The columns in `curved` enter as linear splines, and the others as straight lines. With None, all are curved."""

    def __init__(self, data: NumberMatrix, seen: Subset, targets: Floats, curved: list[int] | None) -> None:
        super().__init__(data, data.straight, seen, targets, copy_share=1e-4, damped=True)
        self._knots, self._curved = data.knots, curved
        if curved is None:
            self.also_score(slice(None), data.bent)
        else:
            self.also_score(curved, data.bent.take(curved))

    def _terms_of(self, column: int) -> Floats:
        knots = self._knots(column, self._curved is None or column in self._curved)
        return np.maximum(super()._terms_of(column), knots)


PENALTIES = 2.0 ** np.arange(-6, 9)
"""The ridge penalties that are tried, as multiples of the total variance of the columns."""
_MOST_SIGNIFICANT = 20
# The false-positive rates of the tests for a significant column, and for a bend in one.
_BY_CHANCE, _CURVED_BY_CHANCE = 1e-3, 1e-5
_ADDITIVE_WEIGHTS = (0.0, 0.5, 1.0)
_KRYLOV_STEPS = 8


@dataclass(frozen=True)
class Teacher:
    """A regression on every column: an additive fit to the significant ones, plus a ridge regression."""

    seen: Subset
    significant: list[int]
    curved: list[int]
    estimates: Floats  # (shares × penalties, examples, responses), also of the examples that it has not seen

    @classmethod
    def fit(cls, data: NumberMatrix, seen: Subset) -> Self:
        significant, responses = _significant_columns(data, seen), data.responses
        curved = _curved(data, seen, significant) if significant else []
        explained = np.zeros_like(responses)
        if significant:
            explained = _last(
                fit_additive(data, seen, significant, significant, curved, responses),
                data.points(significant),
            )
        ridge, overlap = np.split(
            _ridge_path(data, seen, seen.centred(np.hstack([responses, explained]))), 2, -1
        )
        return cls(
            seen,
            significant,
            curved,
            np.concatenate([ridge + share * (explained - overlap) for share in _ADDITIVE_WEIGHTS]),
        )


def fit_additive(
    data: NumberMatrix,
    seen: Subset,
    columns: list[int],
    significant: list[int],
    curved: list[int],
    targets: Floats,
) -> Additive:
    """Fit `targets` on these columns. One that is seldom non-zero is penalised more, unless it is significant."""
    knots = [data.knots(column, column in curved) for column in columns]
    points = data.points(columns)[seen.examples]
    ridge = data.straight.rarity[columns] * ~np.isin(columns, significant)
    return Additive.fit(points, knots, targets[seen.examples], ridge)


def _last(additive: Additive, points: Floats) -> Floats:
    return additive(points)[-1]


def _significant_columns(data: NumberMatrix, seen: Subset) -> list[int]:
    """The columns that forward selection on the labels takes while each passes a Bonferroni-corrected χ² test."""
    greedy, freedom = SplineSelection(data, seen, data.responses, None), 2 * data.responses.shape[1]
    least = chdtri(freedom, _BY_CHANCE / max(seen.candidates.sum(), 1))
    while len(greedy.chosen) < min(_MOST_SIGNIFICANT, seen.count // 16):
        column, gain = greedy.best(seen.count / ((greedy.residuals**2).sum(0) + 1e-6 * seen.count))
        if gain < least:
            break
        greedy.add(column)
    return greedy.chosen


def _curved(data: NumberMatrix, seen: Subset, columns: list[int]) -> list[int]:
    """Those whose bends pass a Wald test, for any response, when all are fitted as curves."""
    fit = fit_additive(data, seen, columns, columns, columns, data.responses)
    residuals = seen.centred(data.responses - _last(fit, data.points(columns)))
    noise = (residuals**2).sum(0) / (seen.count - len(fit.owners)) + 1e-9
    slopes, covariance = fit.whitener.T @ fit.loadings, fit.whitener.T @ fit.whitener

    def bends(place: int) -> bool:
        own = np.flatnonzero(fit.owners == place)[1:]
        statistics = (slopes[own] * np.linalg.solve(covariance[np.ix_(own, own)], slopes[own])).sum(0) / noise
        return len(own) > 0 and statistics.max() > chdtri(len(own), _CURVED_BY_CHANCE)

    return [column for place, column in enumerate(columns) if bends(place)]


def _ridge_path(data: NumberMatrix, seen: Subset, targets: Floats) -> Floats:
    """Ridge predictions for every penalty, from the dual problem solved in one block Krylov space."""
    terms = data.straight
    scatter = terms.scatter(seen) * (1 + terms.rarity)
    usable = seen.candidates & (scatter > 0)
    scales = seen.count * usable / np.where(usable, scatter, 1) / max(usable.sum(), 1)
    basis, images, block = np.zeros((len(targets), 0)), np.zeros((len(targets), 0)), targets
    for _ in range(_KRYLOV_STEPS):
        directions, lengths, _ = np.linalg.svd(block - basis @ (basis.T @ block), full_matrices=False)
        directions = directions[:, lengths > 1e-4 * np.linalg.norm(block)]
        image = (terms.matrix @ (terms.products(directions) * scales).T.astype(np.float32)).astype(np.float64)
        image -= image[seen.examples].mean(0)
        basis, images = np.hstack([basis, directions]), np.hstack([images, image])
        block = image * seen.examples[:, None]
    spectrum, turns = np.linalg.eigh(basis.T @ images)
    duals = (turns.T @ (basis.T @ targets)) / (spectrum.clip(min=0)[:, None] + PENALTIES[:, None, None])
    return (images @ turns) @ duals


# In selection, the weight of each of the label's cosine responses (see `Grid.fit`). The label's own is 1.
_WAVE_WEIGHT = 0.25


class RegressionModel:
    """Train and dev, prepared so that a regression can be selected from them, or fitted on any given dimensions."""

    device = "cpu"

    def __init__(self, train: Examples, dev: Examples) -> None:
        self._train = train
        with blas().limit(limits=1):
            self._data = data = NumberMatrix([part for part in (train, dev) if len(part)])
            folds = held_out_folds(data.folds)
            if not folds:
                raise DimprobeError("Too few examples or groups are left to hold some out. Add some.")
            self._teachers = list(
                in_threads(lambda fold: Teacher.fit(data, data.without(fold)), [None, *folds])
            )
        errors = sum(
            ((teacher.estimates - data.responses)[:, ~teacher.seen.examples] ** 2).sum(1)
            for teacher in self._teachers[1:]
        )
        self._penalties = np.argmin(errors, axis=0)
        self.settings = {
            "penalty": float(PENALTIES[self._penalties[0] % len(PENALTIES)]),
            "examples": len(data.folds),
        }

    def select(self, k: int, progress: Progress) -> Regression:
        weights = np.where(np.arange(len(self._penalties)), _WAVE_WEIGHT, 1)

        def choose(teacher: Teacher, targets: Floats) -> list[int]:
            greedy = SplineSelection(self._data, teacher.seen, targets, teacher.curved)
            # Without its held-out fold, an inner fit may find that no column varies.
            return greedy.select(k, weights) or [int(teacher.seen.candidates.argmax())]

        return self._regression(choose, k, progress)

    def marginal(self, dimensions: list[int]) -> Regression:
        return self._regression(lambda *_: self._train.places(list(dimensions)), len(dimensions), no_progress)

    def outline(self, dimensions: list[int]) -> None:
        """There are no classes to outline."""

    def _regression(
        self, choose: Callable[[Teacher, Floats], list[int]], k: int, progress: Progress
    ) -> Regression:
        data, fits = self._data, []

        def fit(teacher: Teacher) -> tuple[list[int], Additive, Floats]:
            targets = teacher.estimates[self._penalties, :, np.arange(len(self._penalties))].T
            columns = choose(teacher, targets)
            additive = fit_additive(data, teacher.seen, columns, teacher.significant, teacher.curved, targets)
            return columns, additive, additive(data.points(columns)[~teacher.seen.examples])

        with blas().limit(limits=1):
            for fitted in in_threads(fit, self._teachers):
                fits.append(fitted)
                progress("selecting", k * len(fits), k * len(self._teachers))
            columns, additive, _ = fits[0]
            steps = np.arange(len(columns))
            estimates = np.hstack([held_out[steps.clip(max=len(held_out) - 1)] for *_, held_out in fits])
            unseen = np.concatenate([np.flatnonzero(~teacher.seen.examples) for teacher in self._teachers])
            calibration = Calibration.fit(estimates, data.responses[unseen], data.bins[unseen], data.grid)
        dimensions = self._train.dimensions[columns].tolist()
        return Regression(dimensions, data.squash.take(columns), additive, calibration, data.grid)


@dataclass(frozen=True)
class NumberScores(Scores):
    numbers: Floats  # (examples,)
    predictions: Floats  # (steps, examples)
    bits: Floats  # (steps, examples) what the probe saves in naming the label's bin

    @classmethod
    def of(
        cls, labels: Integers, numbers: Floats, bins: Integers, log_probabilities: Floats, expected: Floats
    ) -> Self:
        counts = np.bincount(bins)
        # The Miller–Madow correction: a sample's entropy is too low by about this much.
        shortfall = (np.count_nonzero(counts) - 1) / (2 * len(bins))
        nats = log_probabilities - np.log(counts[bins] / len(bins)) + shortfall
        return cls(labels, numbers, expected, nats / np.log(2))

    def terms(self) -> dict[str, ScoreTerms]:
        spread = self.numbers.std()
        deviations, errors = (
            ((each - self.numbers) / spread) ** 2 for each in (self.numbers.mean(), self.predictions)
        )
        return {
            "r2": _with_extremes(deviations - errors, deviations),
            "spearman": _with_extremes(
                np.stack([_spearman(each, self.numbers) for each in self.predictions])
            ),
            "mi": _with_extremes(self.bits, least=-np.log2(len(self.numbers))),
        }

    def stored(self) -> dict[str, NDArray[Any]]:
        return {"predicted": self.predictions, **super().stored()}


def _with_extremes(numerators: Floats, denominators: Floats | float = 1.0, least: float = 0.0) -> ScoreTerms:
    """Terms for a score that has no bounds. The worst and best unseen examples are as extreme as any that were seen."""
    usual = numerators.mean(1)
    pulls = numerators - usual[:, None] * denominators / np.mean(denominators)
    return ScoreTerms(
        numerators, denominators, (usual + pulls.min(1)).clip(max=least), (usual + pulls.max(1)).clip(min=1)
    )


def _spearman(predictions: Floats, numbers: Floats) -> Floats:
    """Spearman's ρ plus each example's influence on it, so that their mean is ρ. It is 0 for constant predictions."""
    if not np.ptp(predictions):
        return np.zeros(len(numbers))
    places = [np.unique(each, return_inverse=True)[1] for each in (predictions, numbers)]
    ranks = [_below(place, np.ones(len(place))) for place in places]
    first, second = ((rank - 0.5) / rank.std() for rank in ranks)
    pulls = first * second - sum(
        _below(place, other) / rank.std()
        for place, rank, other in zip(places, ranks, (second, first), strict=True)
    )
    return (first * second).mean() + pulls - pulls.mean()


def _below(places: Integers, weights: Floats) -> Floats:
    """For each example, the weight of those that rank below it, with ties at half, divided by their number."""
    totals = np.bincount(places, weights)
    return (totals.cumsum() - totals / 2)[places] / len(places)


# A label is extreme if it lies this many times the range of the middle 80% from the median.
_EXTREME = 2
_CLEARLY_NEGATIVE = -0.05


@dataclass(frozen=True)
class Numbers:
    ranges: Sequence[str] = ()
    """The names of the ranges that `Examples.labels` index."""

    @property
    def values(self) -> list[Any]:
        return []

    def check_test(self, test: Examples) -> None:
        _check_varied(test)

    def learn(
        self, train: Examples, dev: Examples, options: ProbeOptions, progress: Progress = no_progress
    ) -> tuple[RegressionModel, Regression]:
        _check_varied(train)
        progress("selecting", 0, options.k)
        check_learnable(train, dev)
        model = RegressionModel(train, dev)
        return model, model.select(options.k, progress)

    def score(self, probe: Regression, examples: Examples) -> NumberScores:
        return _scores(examples, probe.grid, *probe.score(examples))

    def responses(self, examples: Examples) -> Floats:
        return without_far_tails(examples.quantities)[:, None]

    def calibrated(self, outputs: Floats, held_out: Examples) -> Callable[[Floats, Examples], NumberScores]:
        """Calibrate a baseline's one output into a distribution, in the same way as the probe's estimates."""
        _check_varied(held_out)
        grid, responses = Grid.fit(held_out.quantities)
        centre, spread = outputs.mean(), outputs.std() or 1.0
        signs = np.where((outputs - centre).T @ responses < 0, -1, 1)
        signs[0, 0] = 1

        def estimates(outputs: Floats) -> Floats:
            return ((outputs - centre) / spread * signs)[None]

        calibration = Calibration.fit(estimates(outputs), responses, grid.bins_of(held_out.quantities), grid)

        def scored(outputs: Floats, examples: Examples) -> NumberScores:
            chances, bins = calibration(estimates(outputs), grid), grid.bins_of(examples.quantities)
            return _scores(examples, grid, grid.log_probabilities(chances, bins), grid.expected(chances))

        return scored

    def cautions(self, fitted: Fitted, options: ProbeOptions) -> list[str]:
        messages = cautions(fitted.splits.parts, fitted.dimensions, options)
        if fitted.curves.r2[-1] < _CLEARLY_NEGATIVE and not len(extremes(_all_numbers(fitted))):
            messages.append(
                f"R² is negative ({fitted.curves.r2[-1]:.2f}): the probe does worse than the test examples' own mean. "
                "Either there are too few examples, or test differs from train. Spearman's ρ survives a shift."
            )
        return messages

    def details(self, fitted: Fitted) -> dict[str, Any]:
        numbers, places = _all_numbers(fitted), np.concatenate([part.labels for part in fitted.splits.parts])
        within = ((name, numbers[places == place]) for place, name in enumerate(self.ranges))
        ranges = [
            Range(name=name, low=own.min(), high=own.max(), mean=own.mean(), tokens=len(own))
            for name, own in within
        ]
        return {
            "label_type": "number",
            "ranges": ranges,
            "is_distorted": bool(len(extremes(numbers))),
            "full_accuracy": None,
        }


def _scores(examples: Examples, grid: Grid, log_probabilities: Floats, expected: Floats) -> NumberScores:
    numbers = examples.quantities
    return NumberScores.of(examples.labels, numbers, grid.bins_of(numbers), log_probabilities, expected)


def extremes(numbers: Floats) -> Integers:
    """The places of the labels that lie far from the rest, farthest first, if they hold most of the variance."""
    low, median, high = np.quantile(numbers, [0.1, 0.5, 0.9])
    distances = abs(numbers - median)
    far = np.flatnonzero(distances > _EXTREME * (high - low))
    holds_most = high > low and 2 * (distances[far] ** 2).sum() > (distances**2).sum()
    return far[np.argsort(-distances[far], kind="stable")] if holds_most else far[:0]


def _all_numbers(fitted: Fitted) -> Floats:
    return np.concatenate([part.quantities for part in fitted.splits.parts])


def _check_varied(examples: Examples) -> None:
    if not len(examples):
        raise DimprobeError(f"There are no {examples.name} examples.")
    if not np.ptp(examples.quantities):
        raise DimprobeError(
            f"Every {examples.name} example has the number {examples.quantities[0]:g}, so there is nothing to "
            "predict. Add examples with other numbers."
        )
