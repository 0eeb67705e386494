"""The vectors of the baseline with no model: spelling and length, pixels, or mean spectra and length."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.data.dataset import LabelledSpans, Task
from probing.data.inputs import Inputs
from probing.data.media import Media
from probing.data.values import numbered
from probing.probe.examples import Examples, Splits, Target
from probing.probe.linear import even_sample

# The text baseline learns from a sample with about this many characters, which take some seconds.
_MOST_CHARACTERS = 3_000_000
_NGRAM_LENGTHS = range(1, 6)
# A text's n-grams have a norm of 1 in all. Each step in length weighs this much beside them.
_LENGTH_QUANTILES, _LENGTH_WEIGHT = np.arange(1, 10) / 10, 0.2


def surface_splits(target: Target, task: Task, *inputs: Inputs) -> Splits:
    """The task with vectors that need no model. Its examples are counted through these inputs in turn."""
    if not (media := [each for each in inputs if isinstance(each, Media)]):
        return _spelt_splits(target, task, [form for each in inputs for form in each.forms])
    matrix = np.vstack([each.surface for each in media])
    learnt = matrix[task.train.spans]
    return _splits(
        target,
        (matrix - learnt.mean(0)) / (learnt.std(0) + 1e-6),
        [part.spans for part in task.parts],
        task.parts,
    )


def _splits(
    target: Target, matrix: Any, rows: Sequence[NDArray[np.int64]], parts: Sequence[LabelledSpans]
) -> Splits:
    examples = (
        Examples(matrix, own, part.labels, groups=part.groups, numbers=part.numbers)
        for own, part in zip(rows, parts, strict=True)
    )
    return Splits(target, *examples)


def _spelt_splits(target: Target, task: Task, forms: Sequence[str]) -> Splits:
    """From the n-grams and the length of each example's word, span or text."""
    characters = sum(len(forms[span]) for part in task.parts[:2] for span in part.spans.tolist())
    train, dev = (
        part.take(even_sample(part.labels, len(part.spans) * _MOST_CHARACTERS // max(characters, 1)))
        for part in task.parts[:2]
    )
    parts = train, dev, task.test
    texts = [forms[span] for part in parts for span in part.spans.tolist()]
    rows = np.split(numbered(texts), np.cumsum([len(train.spans), len(dev.spans)]))
    distinct, learnt = list(dict.fromkeys(texts)), np.concatenate(rows[:2]).max() + 1
    matrix = sparse.hstack([_ngrams(distinct, learnt), _lengths(distinct, learnt)], "csr")
    return _splits(target, matrix, rows, parts)


def _lengths(texts: list[str], learnt: int) -> sparse.csr_array:
    """For characters and for words, whether each text is longer than each of some quantiles of the first `learnt`."""
    steps = []
    for lengths in np.array([(len(text), len(text.split())) for text in texts]).T:
        edges = np.unique(np.quantile(lengths[:learnt], _LENGTH_QUANTILES, method="lower"))
        steps.append(lengths[:, None] > edges)
    return sparse.csr_array(np.hstack(steps) * np.float32(_LENGTH_WEIGHT))


def _ngrams(texts: list[str], learnt: int) -> sparse.csr_array:
    """Sublinear TF-IDF of the character n-grams within words, with the vocabulary of the first `learnt` texts.

    It equals scikit-learn's `TfidfVectorizer` with `analyzer="char_wb"`, which takes longer to import than this takes
    to run, and cuts a word up again each time that it occurs.
    """
    word_counts, words = _counts(text.split() for text in texts)
    ngram_counts, _ = _counts(
        [word[start : start + n] for n in _NGRAM_LENGTHS for start in range(len(word) - n + 1)]
        for word in map(" {} ".format, words)
    )
    matrix = word_counts @ ngram_counts
    frequencies = np.bincount(matrix[:learnt].indices, minlength=matrix.shape[1])
    matrix.data = (1 + np.log(matrix.data)) * (1 + np.log((1 + learnt) / (1 + frequencies)))[matrix.indices]
    matrix = matrix[:, np.flatnonzero(frequencies)]
    norms = np.sqrt((matrix * matrix).sum(1))
    matrix.data /= np.repeat(norms, np.diff(matrix.indptr))
    return matrix.astype(np.float32)


def _counts(rows: Iterable[list[str]]) -> tuple[sparse.csr_array, list[str]]:
    """How often each distinct item occurs in each row, and those items."""
    column_of: dict[str, int] = {}
    columns = [[column_of.setdefault(item, len(column_of)) for item in row] for row in rows]
    starts = np.cumsum([0, *map(len, columns)])
    flat = np.fromiter(chain.from_iterable(columns), np.int32)
    counts = sparse.csr_array((np.ones(len(flat)), flat, starts), (len(columns), len(column_of)))
    counts.sum_duplicates()
    return counts, list(column_of)
