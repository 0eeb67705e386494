"""Would another sample of sentences select the same dimensions?"""

import numpy as np
from numpy.typing import NDArray

from probing.checks.probed import Probed
from probing.errors import DimprobeError
from probing.probe.examples import Examples
from probing.probe.selection import learn
from probing.progress import Progress
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Stability

_MAX_DRAWS = 100


def measure_stability(probed: Probed, settings: ProbeSettings, progress: Progress) -> Stability:
    """Fit and select again on train and dev sentences drawn with replacement."""
    generator = np.random.default_rng(settings.seed)
    splits, task, sentence_of = probed.splits, probed.task, probed.corpus.sentence_of
    chosen_again = np.zeros(len(probed.selection.dimensions))
    for done in range(settings.stability):
        progress("resampling", done, settings.stability)
        train = _resample(splits.train, sentence_of(task.train.words), generator)
        dev = _resample(splits.dev, sentence_of(task.dev.words), generator)
        _, probe = learn(train, dev, splits.values, settings.probe_options())
        chosen_again += np.isin(probed.selection.dimensions, probe.dimensions)
    progress("resampling", settings.stability, settings.stability)
    return Stability(resamples=settings.stability, frequency=(chosen_again / settings.stability).tolist())


def _resample(examples: Examples, sentences: NDArray[np.int64], generator: np.random.Generator) -> Examples:
    """Copies stay side by side, so that cross-fitting keeps them in one fold."""
    distinct, index = np.unique(sentences, return_inverse=True)
    needed = np.bincount(examples.labels).clip(max=2)
    for _ in range(_MAX_DRAWS):
        copies = np.bincount(generator.integers(len(distinct), size=len(distinct)), minlength=len(distinct))
        drawn = examples.take(np.repeat(np.arange(len(examples)), copies[index]))
        if (np.bincount(drawn.labels, minlength=len(needed)) >= needed).all():
            return drawn
    raise DimprobeError(
        f"Resamples of the {examples.name} sentences keep losing a value. Raise min_types.", field="stability"
    )
