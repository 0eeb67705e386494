"""Select and fit on the whole data, and rehearse both without a fold to learn how far to trust the fit."""

from collections.abc import Callable

import numpy as np

from probing.errors import DimprobeError
from probing.probe.examples import Examples
from probing.probe.folds import held_out_folds
from probing.probe.numbers.calibration import Calibration
from probing.probe.numbers.pool import NumberMatrix, SplineSelection
from probing.probe.numbers.regression import Additive, Regression
from probing.probe.numbers.teacher import PENALTIES, Teacher, fit_additive
from probing.probe.threads import blas, in_threads
from probing.progress import Progress, no_progress
from probing.stats.bootstrap import Floats

# What a wave of the label counts for in selection, beside the label itself.
_WAVE_WEIGHT = 0.25


class RegressionModel:
    """A probe of any subset of the dimensions."""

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
            # Without its fold, a rehearsal may see nothing vary.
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
            additive = fit_additive(data, teacher.seen, columns, teacher.plain, teacher.curved, targets)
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
