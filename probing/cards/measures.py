"""The part of a card that needs no model: how a dimension goes with the label, and with the other dimensions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import Spans
from probing.data.tally import numbered
from probing.encoders.addresses import Layout
from probing.probe.examples import Examples
from probing.probe.threads import chunks
from probing.schema.cards import ScoredWord, Spread, StandIn
from probing.stats.bootstrap import Floats
from probing.wording import excerpt

_STAND_INS, _STAND_IN_EXAMPLES = 3, 2000
_WORDS_PER_END, LONGEST_SPAN = 10, 240


def spreads(activations: Floats, labels: NDArray[np.int64], values: Sequence[str]) -> dict[str, Spread]:
    by_value = {values[label]: activations[labels == label] for label in np.unique(labels)}
    return {
        value: Spread(
            percentiles=np.percentile(own, [5, 25, 50, 75, 95]).tolist(),
            mean=own.mean(),
            nonzero=np.mean(own != 0),
        )
        for value, own in by_value.items()
    }


def aurocs(activations: Floats, labels: NDArray[np.int64], values: Sequence[str]) -> dict[str, float]:
    """Of each value that is there against the rest."""
    counts, rank_sums = np.bincount(labels), np.bincount(labels, _ranks(activations))
    return {
        value: float((ranks - count * (count + 1) / 2) / (count * (len(labels) - count)))
        for value, count, ranks in zip(values, counts, rank_sums, strict=False)
        if 0 < count < len(labels)
    }


def spearman(activations: Floats, numbers: Floats) -> float:
    varies = np.ptp(activations) and np.ptp(numbers)
    return float(np.corrcoef(_ranks(activations), _ranks(numbers))[0, 1]) if varies else 0.0


def stand_ins(examples: Examples, dimensions: list[int], layout: Layout) -> list[list[StandIn]]:
    """For each dimension, the others that are most correlated with it, either way."""
    sample = examples.take(np.sort(np.random.default_rng(0).permutation(len(examples))[:_STAND_IN_EXAMPLES]))
    own = sample.columns(dimensions)
    own -= own.mean(0)
    products, sums, squares = 0.0, 0.0, 0.0
    for chunk in chunks(len(sample), sample.cells_per_row, 2**20):
        block = sample.take(chunk).matrix().astype(np.float64)
        products += block.T @ own[chunk]
        sums, squares = sums + block.sum(0), squares + (block * block).sum(0)
    variation = squares - np.square(sums) / len(sample)
    # What is left of a constant column is rounding.
    scales = np.outer(np.sqrt(variation * (variation > 1e-12 * squares)), np.linalg.norm(own, axis=0))
    correlations = np.divide(products, scales, out=np.zeros_like(scales), where=scales > 0)
    correlations[sample.places(dimensions), range(len(dimensions))] = 0
    return [
        [
            StandIn(name=layout.address(int(sample.dimensions[place])).name, correlation=column[place])
            for place in np.argsort(-abs(column), kind="stable")[:_STAND_INS]
            if column[place]
        ]
        for column in correlations.T
    ]


class Words:
    """The distinct words or spans among some examples. A form that takes two values counts as two words."""

    def __init__(
        self, spans: Spans, examples: NDArray[np.int64], labels: NDArray[np.int64], values: Sequence[str]
    ) -> None:
        pairs = zip(examples.tolist(), labels.tolist(), strict=True)
        labelled = [(spans.forms[span], values[label]) for span, label in pairs]
        self._words, self.of_example = list(dict.fromkeys(labelled)), numbered(labelled)
        self.per_end = min(_WORDS_PER_END, len(self._words) // 2)  # The two ends must not meet.

    def at_the_ends(self, activations: Floats) -> dict[str, list[ScoredWord]]:
        """The `highest` and the `lowest`, by their mean activations."""
        means = np.bincount(self.of_example, activations) / np.bincount(self.of_example)
        order = np.argsort(means, kind="stable")
        return {
            end: [
                ScoredWord(
                    form=excerpt(self._words[word][0], LONGEST_SPAN),
                    value=self._words[word][1],
                    activation=means[word],
                )
                for word in words[: self.per_end]
            ]
            for end, words in (("highest", order[::-1]), ("lowest", order))
        }


def _ranks(numbers: Floats) -> Floats:
    """From 1, with ties sharing their mean. SciPy's statistics take too long to import."""
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]
