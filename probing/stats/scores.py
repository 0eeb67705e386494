"""Every score is a ratio of two sums over examples. Curves, intervals and paired tests all come from those terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.schema.curves import Curves, Intervals
from probing.stats.bootstrap import MIN_SENTENCES, ScoreTerms, bounds

__all__ = ["ScoreTerms", "Scores"]


@dataclass(frozen=True)
class Scores(ABC):
    """What a probe made of each example, on each prefix of its dimensions.

    Every field is an array of shape (examples,) or (steps, examples).
    """

    labels: NDArray[Any]

    @abstractmethod
    def terms(self) -> dict[str, ScoreTerms]:
        """By the name of the curve. Running maxima follow from these."""

    def curves(self) -> Curves:
        return Curves.of({name: terms.estimates.tolist() for name, terms in self.terms().items()})

    def intervals(self, groups: NDArray[np.int64], resamples: int, seed: int) -> Intervals | None:
        """Examples of one group are reweighted together. None with too few groups."""
        if not resamples or len(np.unique(groups)) < MIN_SENTENCES:
            return None
        terms = self.terms()
        ends = zip(*bounds(list(terms.values()), groups, resamples, seed), strict=True)
        low, high = (Curves.of(dict(zip(terms, map(list, end), strict=True))) for end in ends)
        return Intervals(low=low, high=high, resamples=resamples)

    def stored(self) -> dict[str, NDArray[Any]]:
        """What test_scores.csv keeps of each example: by default, numbers whose mean is each score."""
        return {name: terms.contributions for name, terms in self.terms().items()}

    @classmethod
    def concatenated(cls, parts: Sequence[Self], steps: int, order: NDArray[np.int64]) -> Self:
        """The examples of all the parts, in this order. A part with too few steps repeats its last."""

        def joined(name: str) -> NDArray[Any]:
            arrays = [getattr(part, name) for part in parts]
            if arrays[0].ndim > 1:
                arrays = [array.take(range(steps), axis=0, mode="clip") for array in arrays]
            return np.concatenate(arrays, axis=-1)[..., order]

        return cls(**{field.name: joined(field.name) for field in fields(cls)})
