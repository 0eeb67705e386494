"""Fitting a scorer of sliding windows, which finds a short passage that a mean over the whole would drown.

A scorer is linear, so a window's score is the sum of what its sub-tokens add, and can be kept up while a model writes.
It is fitted by multiple-instance learning (mi-SVM; Andrews et al., 2002): an example with the value needs only one high
window, and ordinary text must have none.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression, orthogonal_mp

from probing.data.dataset import some_inputs
from probing.data.inputs import Spans
from probing.edit.basis import Sample
from probing.edit.loss import balanced
from probing.encoders.hf.chat import Stretch
from probing.encoders.hf.lens import Lens, Trace
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.probe.folds import FOLDS
from probing.probe.linear import fit_ridge
from probing.progress import Progress
from probing.snippets import in_their_words
from probing.stats.intervals import Floats

_EXAMPLES, _LONGEST_WINDOW = 800, 48
# In training, a text comes after up to this many ordinary ones, or as many as have about this many characters.
_MOST_BEFORE, _CHARACTERS_BEFORE = 12, 800
# Training stops reading once it holds this many activations, or this many sub-tokens.
_MOST_CELLS, _MOST_TOKENS = 2**28, 80_000
# The first round takes a few windows of each example with the value, and each later one the window that scored highest.
_ROUNDS, _FIRST_OF_EACH = 4, 3
# It takes a sample of the ordinary windows, and each later round adds those that scored highest (hard negatives).
_ORDINARY_WINDOWS, _HARD_NEGATIVES = 3000, 1000
# scikit-learn's C. Weights that are held small carry over best to long documents.
_REGULARISATION = 0.01
# A fit's margin is the usual example's highest window, as a multiple of this quantile of the ordinary windows.
# Recall in training could not choose between windows, since it is near 1 for most.
_ORDINARY_QUANTILE = 0.999
_SHORTEST_WINDOW = 2
_SEPARATORS = ("\n", " ", "\n\n")
_NGRAM_COLUMNS = 2**15
Rows = Callable[[Trace, list[str]], Any]
"""A matrix with a row for each sub-token, from a text's trace and its sub-tokens as they are spelt."""


@dataclass(frozen=True)
class Scorer:
    weights: Floats
    offset: float
    """It is taken from each sub-token, so that ordinary text adds about 0."""

    def added(self, rows: Any) -> Floats:
        """What each sub-token adds to the windows that hold it."""
        return np.asarray(rows @ self.weights.astype(rows.dtype), np.float64) - self.offset


def conformal_threshold(scores: Floats, rate: float) -> float:
    """Split conformal prediction: on average, at most this share of texts like these score above it."""
    return float(np.sort(scores)[math.ceil((len(scores) + 1) * (1 - rate) - 1e-9) - 1])


def fewest_for(rate: float) -> int:
    """How many calibration texts a threshold at this rate needs."""
    return math.ceil(1 / rate - 1e-9) - 1


def spelling_rows() -> Rows:
    """The text baseline's rows: each sub-token's character n-grams, with the start of its word."""
    vectoriser = HashingVectorizer(
        analyzer="char", ngram_range=(1, 5), n_features=_NGRAM_COLUMNS, lowercase=False, dtype=np.float32
    )
    return lambda _, tokens: vectoriser.transform(in_their_words(tokens))


@dataclass(frozen=True)
class TrainingSet:
    """Examples, each as a span of a text, and whether each has the value."""

    spans: Spans
    examples: NDArray[np.int64]
    is_own: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: Sample, value: int, is_chat: bool) -> Self:
        """As many with the value as without. A whole text is put after ordinary ones, as in a document."""
        spans, is_own = sample.spans, sample.examples.labels == value
        labels = balanced(replace(sample.examples, labels=is_own.astype(np.int64)), _EXAMPLES, 0)
        examples, is_own = np.array(list(labels)), np.array(list(labels.values()), bool)
        if is_chat or spans.written != spans.forms:
            return cls(spans, examples, is_own)
        generator, ordinary = np.random.default_rng(0), [spans.forms[each] for each in examples[~is_own]]
        most = int(np.clip(_CHARACTERS_BEFORE // np.mean(list(map(len, ordinary))), 2, _MOST_BEFORE))
        texts, places = [], []
        for example in examples[is_own]:
            separator = _SEPARATORS[generator.integers(len(_SEPARATORS))]
            earlier = generator.integers(len(ordinary), size=generator.integers(most + 1))
            before = "".join(ordinary[each] + separator for each in earlier)
            texts.append(before + spans.forms[example])
            # The last separator is in neither span, since a space is part of the example's first sub-token.
            places.append([(0, len(before.rstrip())), (len(before), len(texts[-1]))])
        return cls(Spans.within(texts, places), np.arange(2 * len(texts)), np.tile([False, True], len(texts)))

    def usual_length(self, tokenizer: SpanTokenizer) -> int:
        """As many sub-tokens as the examples with the value usually have."""
        forms = [self.spans.forms[each] for each in self.examples[self.is_own]]
        return int(np.clip(np.median(list(map(len, tokenizer.encode(forms)))), 1, _LONGEST_WINDOW))


@dataclass(frozen=True)
class TrainingTokens:
    """The training texts' sub-tokens, laid end to end. A window goes by the place of its last sub-token."""

    rows: dict[str, Any]
    """Each reader's matrix."""
    texts: NDArray[np.int64]  # (sub-tokens,) ascending
    own: list[Stretch]
    """Where the examples with the value lie."""
    ordinary: NDArray[np.int64]

    @classmethod
    def read(cls, training: TrainingSet, lens: Lens, readers: Mapping[str, Rows], progress: Progress) -> Self:
        spans, is_own = training.spans, dict(zip(training.examples.tolist(), training.is_own, strict=True))
        order = some_inputs(spans, training.examples).tolist()
        rows: dict[str, list[Any]] = {name: [] for name in readers}
        texts: list[int] = []
        ordinary: list[int] = []
        own = []
        for number, trace in enumerate(lens.traces(spans, order)):
            progress("fitting the monitor", number, len(order))
            if not (tokens := lens.speller.spelt(spans, trace.text, trace.tokenised.tokens)):
                continue
            for name, read in readers.items():
                rows[name].append(read(trace, tokens))
            for example, start, stop, _ in trace.tokenised.pooled("mean"):
                if is_own.get(example):
                    own.append((len(texts) + start, len(texts) + stop))
                elif example in is_own:
                    ordinary += range(len(texts) + start, len(texts) + stop)
            texts += [number] * len(tokens)
            if own and ordinary and len(texts) > min(_MOST_TOKENS, _MOST_CELLS // trace.activations.shape[1]):
                break
        joined = {
            name: sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.vstack(parts)
            for name, parts in rows.items()
        }
        return cls(joined, np.array(texts), own, np.array(ordinary))

    def fit_with_window(self, name: str, longest: int, count: int) -> tuple[Scorer, int]:
        """A scorer on `count` columns, and its window. A short one best finds a value that lies in a word or two."""
        shorter = (longest // 2, longest // 4, _SHORTEST_WINDOW)
        windows = [longest, *dict.fromkeys(each for each in shorter if _SHORTEST_WINDOW <= each < longest)]
        fits = {window: self.fit(name, window, count) for window in windows}
        best = max(windows, key=lambda window: fits[window][1])
        return fits[best][0], best

    def fit(self, name: str, window: int, count: int | None = None) -> tuple[Scorer, float]:
        """A scorer on this reader's rows, or on `count` of their columns; and its margin in training."""
        rows, generator, members = self.rows[name], np.random.default_rng(0), self._members(window)
        # A window with the value must be filled by its example, or hold all of it.
        bags = [np.arange(min(start + window, stop) - 1, stop) for start, stop in self.own]
        own = np.concatenate([generator.permutation(bag)[:_FIRST_OF_EACH] for bag in bags])
        others = generator.permutation(self.ordinary)[:_ORDINARY_WINDOWS]
        for _ in range(_ROUNDS):
            ends = np.concatenate([own, others])
            weights = _weights(rows, members[ends], np.arange(len(ends)) < len(own), self.texts[ends], count)
            added = Scorer(weights, 0).added(rows)
            scorer = Scorer(weights, float(added[self.ordinary].mean()))
            scores = members @ (added - scorer.offset)
            own = np.array([bag[scores[bag].argmax()] for bag in bags])
            others = np.union1d(others, self.ordinary[np.argsort(-scores[self.ordinary])[:_HARD_NEGATIVES]])
        high = np.quantile(scores[self.ordinary], _ORDINARY_QUANTILE)
        return scorer, float(np.median(scores[own]) / max(high, 1e-9))

    def _members(self, window: int) -> sparse.csr_array:
        """Which sub-tokens each window holds: (windows, sub-tokens). None reaches into another text."""
        backs = range(min(window, size := len(self.texts)))
        diagonals = [self.texts[back:] == self.texts[: size - back] for back in backs]
        return sparse.diags_array(
            diagonals, offsets=[-back for back in backs], format="csr", dtype=np.float32
        )


def _weights(
    rows: Any,
    members: sparse.csr_array,
    labels: NDArray[np.bool_],
    texts: NDArray[np.int64],
    count: int | None,
) -> Floats:
    """A linear probe on these windows: a logistic regression on `count` columns, or a ridge regression on all."""
    sums, sizes = members @ rows, members.sum(1)
    if sparse.issparse(sums):
        scales = np.full(sums.shape[1], sizes.max())
        sums /= sizes.max()
    else:
        sums -= np.outer(sizes, sums[~labels].sum(0) / sizes[~labels].sum())
        variances = sums.var(0)
        scales = np.sqrt(variances + 0.1 * np.median(variances) + 1e-12)
        sums /= scales
    if count is None:
        folds = np.unique(texts, return_inverse=True)[1] % FOLDS
        ridge = fit_ridge(sums.astype(np.float32), labels[:, None].astype(float), folds, None, [FOLDS - 1])
        return ridge.weights[:, 0] / scales
    with warnings.catch_warnings(action="ignore"):  # It warns if fewer columns than that are independent.
        steps = orthogonal_mp(
            sums - sums.mean(0), (labels - labels.mean()).astype(sums.dtype), n_nonzero_coefs=count
        )
    weights, chosen = np.zeros(len(scales)), np.flatnonzero(steps)
    regression = LogisticRegression(C=_REGULARISATION, class_weight="balanced", max_iter=1000).fit(
        sums[:, chosen], labels
    )
    weights[chosen] = regression.coef_[0]
    return weights / scales
