"""A label that is a number: how it is learnt, and how it is scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probing.errors import DimprobeError
from probing.probe.classes.cautions import cautions
from probing.probe.examples import Examples, check_learnable
from probing.probe.numbers.calibration import Calibration
from probing.probe.numbers.fitting import RegressionModel
from probing.probe.numbers.grid import Grid, without_far_tails
from probing.probe.numbers.regression import Regression
from probing.probe.numbers.scores import NumberScores
from probing.probe.target import Fitted
from probing.progress import Progress, no_progress
from probing.schema.probe_options import ProbeOptions
from probing.schema.results import Range
from probing.stats.bootstrap import Floats

# A tail is heavy if this share of the examples holds most of the variance.
_TAIL = 0.02
_CLEARLY_NEGATIVE = -0.05


@dataclass(frozen=True)
class Numbers:
    ranges: Sequence[str] = ()
    """The names of the ranges by whose places the examples are labelled, beside their numbers."""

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
        """A baseline's one output becomes a distribution just as the probe's estimates do."""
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
        messages, numbers = cautions(fitted.splits.parts, fitted.dimensions, options), _all_numbers(fitted)
        squares = np.sort((numbers - numbers.mean()) ** 2)[::-1]
        if (share := squares[: max(int(_TAIL * len(squares)), 1)].sum() / squares.sum()) > 0.5:
            messages.append(
                f"The label has a heavy tail: {_TAIL:.0%} of the examples hold {share:.0%} of its variance. R² and its "
                "interval rest on those few, so read Spearman's ρ, or probe the label's logarithm."
            )
        elif fitted.curves.r2[-1] < _CLEARLY_NEGATIVE:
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
        return {"label_type": "number", "ranges": ranges, "full_accuracy": None}


def _scores(examples: Examples, grid: Grid, log_probabilities: Floats, expected: Floats) -> NumberScores:
    numbers = examples.quantities
    return NumberScores.of(examples.labels, numbers, grid.bins_of(numbers), log_probabilities, expected)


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
