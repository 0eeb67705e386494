"""From estimates of a label's responses to a distribution over its cells, as far as held-out examples bear them out.

A cell's odds are multiplied by the Gaussian density of its responses around the estimates, over their density
without any. The distribution's mean then follows a skewed label, or one with two humps, as no straight line does.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.probe.numbers.grid import Grid
from probing.stats.bootstrap import Floats

# An estimate counts only beyond this many squared standard errors of held-out evidence. It is high because
# folds are not independent: a fluke in two of them is counted from both sides.
_BY_CHANCE = 8.0
# Only evidence this many times beyond that may be sharpened, or a fluke would regain what it was docked.
_PLAIN = 4.0
_TEMPERATURES, _SHARPER = (1.0, 1.4, 2.0, 3.5), (0.7, 0.45)
_BALANCING_STEPS = 10
_LEAST_ERROR = 1e-4


@dataclass(frozen=True)
class Calibration:
    """For each prefix, a cell's log-odds against its share are `estimate · weights · response − offset`."""

    weights: Floats  # (prefixes, responses, responses)
    offsets: Floats  # (prefixes, cells)
    temperatures: Floats  # (prefixes,) what divides those log-odds

    @classmethod
    def fit(cls, estimates: Floats, responses: Floats, bins: NDArray[np.int64], grid: Grid) -> Self:
        """Held-out `estimates` are (prefixes, examples, responses). With worthless ones, the probe gives the mean."""
        products = estimates * responses
        fits, sizes = products.sum(1), (estimates**2).sum(1)
        chance = _BY_CHANCE * (products**2).sum(1)
        trusted = (fits > np.sqrt(chance)) & (sizes > 1e-12)
        slopes = np.zeros_like(fits)
        slopes[trusted] = (1 - (chance[trusted] / fits[trusted] ** 2) ** 2) * fits[trusted] / sizes[trusted]

        def precision(errors: Floats) -> Floats:
            # The added errors keep a handful of examples from promising certainty.
            count, width = responses.shape
            return np.linalg.inv(
                errors.mT @ errors / count + np.eye(width) * ((width / count) ** 2 + _LEAST_ERROR)
            )

        given = precision(responses - estimates * slopes[:, None])
        offsets = ((grid.responses @ (given - precision(responses))) * grid.responses).sum(-1) / 2
        weights = slopes[..., None] * given

        def tempered(step: int, temperature: float) -> tuple[float, Floats, float]:
            """The held-out likelihood, and the offsets under which each cell gets its share."""
            rough = cls(weights[step, None], offsets[step, None], np.array([temperature]))
            chances, boosts = _in_proportion(rough(estimates[step, None], grid)[0], grid.counts)
            likelihood = grid.log_probabilities(chances[None], bins).sum()
            return likelihood, offsets[step] - temperature * np.log(boosts), temperature

        plain = (trusted & (fits**2 > _PLAIN * chance)).any(1).tolist()
        tried = (
            [tempered(step, each) for each in _TEMPERATURES + _SHARPER * may]
            for step, may in enumerate(plain)
        )
        _, balanced, temperatures = zip(*(max(each, key=itemgetter(0)) for each in tried), strict=True)
        return cls(weights, np.array(balanced), np.array(temperatures))

    def __call__(self, estimates: Floats, grid: Grid, prefixes: Any = slice(None)) -> Floats:
        """From these prefixes' estimates to probabilities: (prefixes, examples, cells)."""
        temperatures = self.temperatures[prefixes, None, None]
        logits = estimates @ (self.weights[prefixes] @ grid.responses.T / temperatures)
        logits += np.log(grid.counts) - self.offsets[prefixes, None] / temperatures
        logits -= logits.max(-1, keepdims=True)
        # Held above the denormal numbers, which are slow.
        odds = np.exp(np.maximum(logits, -200, out=logits), out=logits)
        return np.divide(odds, odds.sum(-1, keepdims=True), out=odds)


def _in_proportion(chances: Floats, counts: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Probabilities, (examples, cells), rescaled so that each cell's total follows its count; and the factors.

    A skewed label's responses are far from Gaussian, so their densities alone would misjudge its tail.
    """
    totals, boosts = counts / counts.sum() * len(chances), np.ones(len(counts))
    for _ in range(_BALANCING_STEPS):
        boosts = totals / ((1 / (chances @ boosts)) @ chances + 1e-9)
    return chances * boosts / (chances @ boosts)[:, None], boosts
