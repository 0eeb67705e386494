"""Labelled text in memory, and the examples that it gives for one attribute."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.data.conversations import Conversation
from probing.io.disk import digest_of
from probing.schema.fields import Unit

SPLITS = ("train", "dev", "test")
UNUSED = -1


@dataclass(frozen=True)
class Spans:
    """Texts, and the stretches of them that get a vector each. This is all that an encoder sees."""

    forms: list[str]  # (spans,) the text of each
    text_starts: NDArray[np.int64]  # (texts + 1,) each text's first span, and last the number of spans
    written: list[str] | None = None
    """The texts, to be tokenised as written. None where a text is just its spans, which are then words."""
    offsets: NDArray[np.int64] | None = None
    """With `written`: each span's first character and the one after its last, (spans, 2). Spans may overlap."""

    wanted: NDArray[np.bool_] | None = None  # (spans,)
    """Where only some need a vector. A transformer then reads the others as context, and skips texts with none."""

    @classmethod
    def of_words(cls, sentences: Iterable[Sequence[str]]) -> Self:
        sentences = list(sentences)
        return cls(list(chain.from_iterable(sentences)), np.cumsum([0, *map(len, sentences)]))

    @classmethod
    def of_whole_texts(cls, texts: list[str]) -> Self:
        offsets = np.zeros((len(texts), 2), np.int64)
        offsets[:, 1] = list(map(len, texts))
        return cls(texts, np.arange(len(texts) + 1), texts, offsets)

    @classmethod
    def within(cls, texts: list[str], offsets: Sequence[Sequence[tuple[int, int]]]) -> Self:
        """Each text comes with the starts and ends of its spans."""
        forms = [text[start:end] for text, spans in zip(texts, offsets, strict=True) for start, end in spans]
        flat = np.array(list(chain.from_iterable(offsets)), np.int64).reshape(-1, 2)
        return cls(forms, np.cumsum([0, *map(len, offsets)]), texts, flat)

    def __len__(self) -> int:
        return len(self.forms)

    @property
    def text_count(self) -> int:
        return len(self.text_starts) - 1

    @cached_property
    def digest(self) -> str:
        content = self.forms if self.offsets is None else [self.written, self.offsets.tolist()]
        wanted = [] if self.wanted is None else [np.flatnonzero(self.wanted).tolist()]
        messages = [text.messages for text in self.written or () if isinstance(text, Conversation)]
        return digest_of([content, self.text_starts.tolist(), *wanted, *messages])

    @cached_property
    def has_conversations(self) -> bool:
        return any(isinstance(text, Conversation) for text in self.written or ())

    def wanting(self, spans: NDArray[np.int64]) -> Self:
        return replace(self, wanted=np.isin(np.arange(len(self)), spans))

    def blanked(self, texts: Collection[int]) -> "Spans":
        """Whole texts, with these ones emptied. The others keep their numbers."""
        gone = set(texts)
        return Spans.of_whole_texts(
            ["" if number in gone else text for number, text in enumerate(self.texts())]
        )

    def in_text(self, text: int) -> list[str]:
        return self.forms[self.text_starts[text] : self.text_starts[text + 1]]

    def by_text(self) -> list[list[str]]:
        return [self.forms[start:stop] for start, stop in pairwise(self.text_starts.tolist())]

    def texts(self) -> list[str]:
        return list(map(" ".join, self.by_text())) if self.written is None else self.written

    def context(self, span: int) -> tuple[str, str]:
        """Its text before it, and after it."""
        text = int(self.text_of(np.array(span)))
        if self.written is None or self.offsets is None:
            before, after = (
                self.forms[self.text_starts[text] : span],
                self.forms[span + 1 : self.text_starts[text + 1]],
            )
            return "".join(f"{form} " for form in before), "".join(f" {form}" for form in after)
        start, stop = self.offsets[span]
        return self.written[text][:start], self.written[text][stop:]

    def text_of(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.text_starts, spans, side="right") - 1

    def spread(self, by_text: NDArray[Any]) -> NDArray[Any]:
        """Give each span its text's entry."""
        return np.repeat(by_text, np.diff(self.text_starts))

    def of_texts(self, texts: NDArray[np.int64]) -> "Spans":
        """Only these, which are in ascending order."""
        chosen = Spans.of_words(map(self.in_text, texts))
        if self.written is None or self.offsets is None:
            return chosen
        kept = self.spread(np.isin(np.arange(self.text_count), texts))
        return replace(chosen, written=[self.written[text] for text in texts], offsets=self.offsets[kept])


@dataclass(frozen=True)
class Dataset:
    """Every span of the data, in the order of its files (train, dev, test) and rows.

    A span that is left out keeps its place, so a span's number means the same to every model and cache.
    """

    name: str
    language: str | None
    digest: str
    """A hash of the content."""
    spans: Spans
    packed_lemmas: Iterable[str]
    labels: list[Mapping[str, str]]  # (spans,) attribute → value
    split: NDArray[np.int8]  # (spans,) an index into SPLITS, or UNUSED
    text_ids: list[str]  # (texts,)
    model_labelled: bool = False
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Spans left out, by reason."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Doubts about the labels, which every result repeats."""
    on_request: tuple[str, ...] = ()
    """Attributes probed only when named: part of speech, DEPREL, and MISC keys. The last two are in
    `labels` only if they were named."""
    removed: Mapping[str, str] = field(default_factory=dict)
    """Attributes that the schema took from some words or all, and why."""
    unit: Unit = "word"
    groups: NDArray[np.int64] | None = None
    """(texts,) Texts with one number stay in one fold. None for running text, whose folds follow its order."""
    group_column: str | None = None
    text_column: str | None = None
    test_is_drawn: bool = False
    """Whether dimprobe chose the test examples, and not the dataset's authors."""
    numeric: tuple[str, ...] = ()
    """Attributes whose values are numerals, and are probed as numbers."""

    @cached_property
    def lemmas(self) -> list[str]:
        return list(self.packed_lemmas)

    def numbers(self, attribute: str) -> NDArray[np.float64]:
        """Of each span, and NaN where it has none."""
        return np.array([float(labels.get(attribute, "nan")) for labels in self.labels])

    def group_of(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """Examples in one group are not independent, so they are resampled together. By default, a text's."""
        texts = self.spans.text_of(spans)
        return texts if self.groups is None else self.groups[texts]

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def without_spans(self, unwanted: NDArray[np.bool_], reason: str) -> Self:
        """Leave spans out of every split, and count them."""
        count = int(np.count_nonzero(unwanted & (self.split != UNUSED)))
        if not count:
            return self
        return replace(
            self,
            split=np.where(unwanted, np.int8(UNUSED), self.split),
            skipped={**self.skipped, reason: self.skipped.get(reason, 0) + count},
        )


@dataclass(frozen=True)
class LabelledSpans:
    spans: NDArray[np.int64]  # (examples,) ascending numbers in the dataset
    labels: NDArray[np.int64]  # (examples,) indices into the task's values
    groups: NDArray[np.int64] | None = None  # (examples,) where the dataset has them
    numbers: NDArray[np.float64] | None = None  # (examples,) of a numeric label, whose values are then ranges

    def take(self, kept: NDArray[np.bool_] | NDArray[np.int64] | slice) -> "LabelledSpans":
        return replace(self, **{name: each[kept] for name, each in vars(self).items() if each is not None})


@dataclass(frozen=True)
class Task:
    """The examples for one attribute."""

    attribute: str
    values: list[str]
    """Sorted. Of a numeric label, the names of its ranges, from low to high."""
    train: LabelledSpans
    dev: LabelledSpans
    test: LabelledSpans

    @property
    def parts(self) -> tuple[LabelledSpans, LabelledSpans, LabelledSpans]:
        return self.train, self.dev, self.test

    @property
    def is_numeric(self) -> bool:
        return self.train.numbers is not None

    def written(self, part: LabelledSpans) -> list[str]:
        """Each example's label, for a reader."""
        if part.numbers is None:
            return [self.values[label] for label in part.labels.tolist()]
        return [f"{number:.15g}" for number in part.numbers.tolist()]

    @cached_property
    def digest(self) -> str:
        """Of the examples that a probe learns from."""
        learnt = ((part.spans, part.labels, part.groups) for part in (self.train, self.dev))
        return digest_of([[None if each is None else each.tolist() for each in arrays] for arrays in learnt])

    def with_parts(self, train: LabelledSpans, dev: LabelledSpans, test: LabelledSpans) -> Self:
        return replace(self, train=train, dev=dev, test=test)
