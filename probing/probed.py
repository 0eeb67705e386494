"""All that is in memory about one attribute at one layer, for the analyses and figures that follow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.analysis.bootstrap import curve_intervals
from probing.corpus.corpus import Corpus, Task
from probing.probe.examples import Splits
from probing.probe.selection import Selection
from probing.results import Intervals
from probing.settings import ProbeSettings


@dataclass(frozen=True)
class Probed:
    corpus: Corpus
    task: Task
    splits: Splits
    """The task's vectors, example for example."""
    selection: Selection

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
