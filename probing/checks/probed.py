"""All that is in memory about one attribute at one site, for the checks that follow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, Corpus, Task
from probing.encoders.encoder import Embedding
from probing.probe.examples import Examples, Splits
from probing.probe.selection import FittedSelection
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ExtremeWords, Intervals, ScoredWord
from probing.stats.bootstrap import curve_intervals


@dataclass(frozen=True)
class Probed:
    corpus: Corpus
    task: Task
    splits: Splits
    """The task's vectors, example for example."""
    selection: FittedSelection

    def intervals(
        self,
        scores: NDArray[np.float64],
        predictions: NDArray[np.int64],
        splits: Splits,
        settings: ProbeSettings,
    ) -> Intervals | None:
        """For any probe's scores on these test words. One seed gives every curve the same resamples."""
        sentences = self.corpus.sentence_of(self.task.test.words)
        return curve_intervals(
            scores, predictions, splits.test.labels, sentences, settings.bootstrap, settings.seed
        )


def vectors_for(task: Task, embedding: Embedding, layer: int) -> Splits:
    parts = zip(SPLITS, (task.train, task.dev, task.test), strict=True)
    train, dev, test = (
        Examples(embedding.layers[layer], embedding.row_of_word[part.words], part.labels, name)
        for name, part in parts
    )
    return Splits(task.values, train, dev, test)


LEADING_DIMENSIONS = 5
WORDS_PER_END = 10


def extreme_words(probed: "Probed") -> list[ExtremeWords]:
    """Rank test forms by their mean activation. A form that takes two values counts as two words."""
    dimensions = list(probed.selection.dimensions[:LEADING_DIMENSIONS])
    test, forms, values = probed.task.test, probed.corpus.forms, probed.task.values
    numbers: dict[tuple[str, str], int] = {}
    word_of_token = [
        numbers.setdefault((forms[word], values[label]), len(numbers))
        for word, label in zip(test.words.tolist(), test.labels.tolist(), strict=True)
    ]
    words, counts = list(numbers), np.bincount(word_of_token)
    # With few words, the two ends must not meet.
    shown = min(WORDS_PER_END, len(words) // 2)

    extremes = []
    for dimension, activations in zip(dimensions, probed.splits.test.columns(dimensions).T, strict=True):
        means = np.bincount(word_of_token, activations) / counts
        ascending = np.argsort(means, kind="stable")
        highest, lowest = (
            [ScoredWord(form=words[i][0], value=words[i][1], activation=means[i]) for i in order[:shown]]
            for order in (ascending[::-1], ascending)
        )
        extremes.append(ExtremeWords(dimension=dimension, highest=highest, lowest=lowest))
    return extremes
