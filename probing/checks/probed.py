"""All that is in memory about one attribute at one site, for the checks that follow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, Dataset, Task, excerpt
from probing.encoders.encoder import Site, Vectors
from probing.probe.estimator import DimensionProbe
from probing.probe.examples import Examples, Splits
from probing.probe.selection import FittedSelection
from probing.schema.results import ExtremeWords, Intervals, ScoredWord
from probing.stats.bootstrap import curve_intervals
from probing.stats.metrics import Floats

LEADING_DIMENSIONS = 5
WORDS_PER_END = 10
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Probed:
    dataset: Dataset
    task: Task
    site: Site
    splits: Splits
    """The task's vectors, example for example."""
    probe: DimensionProbe
    selection: FittedSelection
    resamples: int
    seed: int

    def intervals(self, scores: Floats, predictions: NDArray[np.int64], splits: Splits) -> Intervals | None:
        """For any probe's scores on these test examples. One seed gives every curve the same resamples."""
        groups = self.dataset.group_of(self.task.test.spans)
        return curve_intervals(scores, predictions, splits.test.labels, groups, self.resamples, self.seed)


def splits_of(task: Task, vectors: Vectors, site: Site) -> Splits:
    train, dev, test = (
        Examples(vectors.at[site], vectors.row_of_span[part.spans], part.labels, name, part.groups)
        for name, part in zip(SPLITS, (task.train, task.dev, task.test), strict=True)
    )
    return Splits(task.values, train, dev, test)


def extreme_words(probed: Probed) -> list[ExtremeWords]:
    """Rank test forms by their mean activation. A form that takes two values counts as two words."""
    dimensions = list(probed.selection.dimensions[:LEADING_DIMENSIONS])
    test, forms, values = probed.task.test, probed.dataset.spans.forms, probed.task.values
    numbers: dict[tuple[str, str], int] = {}
    word_of_token = [
        numbers.setdefault((forms[word], values[label]), len(numbers))
        for word, label in zip(test.spans.tolist(), test.labels.tolist(), strict=True)
    ]
    words, counts = list(numbers), np.bincount(word_of_token)
    # With few words, the two ends must not meet.
    shown = min(WORDS_PER_END, len(words) // 2)

    extremes = []
    for dimension, activations in zip(dimensions, probed.splits.test.columns(dimensions).T, strict=True):
        means = np.bincount(word_of_token, activations) / counts
        ascending = np.argsort(means, kind="stable")
        highest, lowest = (
            [
                ScoredWord(
                    form=excerpt(words[i][0], _SHOWN_CHARACTERS), value=words[i][1], activation=means[i]
                )
                for i in order[:shown]
            ]
            for order in (ascending[::-1], ascending)
        )
        extremes.append(ExtremeWords(dimension=dimension, highest=highest, lowest=lowest))
    return extremes
