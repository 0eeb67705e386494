"""All that is in memory about one attribute at one layer, for the analyses and figures that follow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.analysis.bootstrap import curve_intervals
from probing.corpus.corpus import SPLITS, Corpus, Task
from probing.embeddings.embedding import Embedding
from probing.probe.examples import Examples, Splits
from probing.probe.selection import FittedSelection
from probing.results import Intervals
from probing.settings import ProbeSettings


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
