"""Labelled text in memory, and the examples that it gives for one attribute."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import Inputs
from probing.io.disk import digest_of
from probing.schema.fields import Unit

SPLITS = ("train", "dev", "test")
UNUSED = -1
OTHER_POS = "another part of speech"


@dataclass(frozen=True)
class Dataset:
    """Every span of the data, in the order of its files (train, dev, test) and rows.

    A span that is left out keeps its place, so a span's number means the same to every model and cache.
    """

    name: str
    language: str | None
    digest: str
    """A hash of the content."""
    spans: Inputs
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
    """The attributes that the schema removed from some or all words, each with the reason."""
    unit: Unit = "word"
    groups: NDArray[np.int64] | None = None
    """Each text's group, which no fold divides. None for running text, whose folds follow its order."""
    group_column: str | None = None
    text_column: str | None = None
    test_is_drawn: bool = False
    """Whether dimprobe chose the test examples, and not the dataset's authors."""
    numeric: tuple[str, ...] = ()
    """Attributes whose values are numerals, and are probed as numbers."""

    @cached_property
    def lemmas(self) -> list[str]:
        return list(self.packed_lemmas)

    @cached_property
    def has_letters(self) -> bool:
        """Whether its words are single capitals, as a protein's residues are, of which there are few distinct ones."""
        return all(len(form) == 1 and "*" <= form <= "Z" for form in self.spans.forms)

    def numbers(self, attribute: str) -> NDArray[np.float64]:
        """Each span's numeric label, or NaN where it has none."""
        return np.array([float(labels.get(attribute, "nan")) for labels in self.labels])

    def group_of(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each span's group, which is by default its text. A group's examples are resampled together."""
        texts = self.spans.input_of(spans)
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
    """The values in sorted order. For a numeric label, the names of its ranges from low to high."""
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
        """A hash of the examples that a probe learns from."""
        learnt = ((part.spans, part.labels, part.groups) for part in (self.train, self.dev))
        return digest_of([[None if each is None else each.tolist() for each in arrays] for arrays in learnt])

    def with_parts(self, train: LabelledSpans, dev: LabelledSpans, test: LabelledSpans) -> Self:
        return replace(self, train=train, dev=dev, test=test)


def pooled_spans(parts: Sequence[LabelledSpans]) -> LabelledSpans:
    order = np.concatenate([part.spans for part in parts]).argsort()
    given = [name for name, each in vars(parts[0]).items() if each is not None]
    return LabelledSpans(
        **{name: np.concatenate([getattr(part, name) for part in parts])[order] for name in given}
    )


def some_inputs(inputs: Inputs, examples: NDArray[np.int64], most: int | None = None) -> NDArray[np.int64]:
    """The inputs that hold these examples, in a fixed random order."""
    return np.random.default_rng(0).permutation(np.unique(inputs.input_of(examples)))[:most]
