"""A labelled corpus in memory, and the examples that it gives for one attribute."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "dev", "test")
UNUSED = -1


@dataclass(frozen=True)
class Corpus:
    """Every word of a treebank, in the order of its files: train, then dev, then test.

    A word that is left out keeps its place, so a word's number means the same to every model and cache.
    """

    name: str
    language: str | None
    digest: str
    """A hash of the content."""
    forms: list[str]  # (words,)
    packed_lemmas: Iterable[str]
    labels: list[Mapping[str, str]]  # (words,) attribute → value
    split: NDArray[np.int8]  # (words,) an index into SPLITS, or UNUSED
    sentence_starts: NDArray[np.int64]  # (sentences + 1,) the last entry is the number of words
    sentence_ids: list[str]  # (sentences,)
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Words left out, by reason."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Doubts about the labels, which every result repeats."""
    on_request: tuple[str, ...] = ()
    """Attributes probed only when named: part of speech, DEPREL, and MISC keys. The last two are in
    `labels` only if they were named."""
    removed: Mapping[str, str] = field(default_factory=dict)
    """Attributes that the schema took from some words or all, and why."""

    @cached_property
    def lemmas(self) -> list[str]:
        return list(self.packed_lemmas)

    def sentences(self) -> list[list[str]]:
        return [self.forms[start:stop] for start, stop in pairwise(self.sentence_starts.tolist())]

    def sentence_of(self, words: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.sentence_starts, words, side="right") - 1

    def without_words(self, unwanted: NDArray[np.bool_], reason: str) -> Self:
        """Leave words out of every split, and count them."""
        count = int(np.count_nonzero(unwanted & (self.split != UNUSED)))
        if not count:
            return self
        return replace(
            self,
            split=np.where(unwanted, np.int8(UNUSED), self.split),
            skipped={**self.skipped, reason: self.skipped.get(reason, 0) + count},
        )

    def without_sentences(self, unwanted: NDArray[np.bool_], reason: str) -> Self:
        return self.without_words(np.repeat(unwanted, np.diff(self.sentence_starts)), reason)


@dataclass(frozen=True)
class LabelledWords:
    words: NDArray[np.int64]  # (examples,) ascending word numbers in the corpus
    labels: NDArray[np.int64]  # (examples,) indices into the task's values


@dataclass(frozen=True)
class Task:
    """The examples for one attribute."""

    attribute: str
    values: list[str]  # sorted
    train: LabelledWords
    dev: LabelledWords
    test: LabelledWords
