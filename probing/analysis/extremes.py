"""The words at the two ends of each leading dimension."""

from typing import TYPE_CHECKING

import numpy as np

from probing.results import ExtremeWords, ScoredWord

if TYPE_CHECKING:
    from probing.probed import Probed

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
