"""From labels as written to values (BIO tags and their relatives, and other spellings), and how often each occurs."""

import re
import unicodedata
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.inputs import Spans
from probing.stats.quantiles import range_names, ranges_of
from probing.wording import listing

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLUM])-(.+)", re.IGNORECASE)


def are_tags(labels: Iterable[str]) -> bool:
    """Whether the labels are BIO tags. A few mistyped ones are allowed."""
    counts = Counter(filter(None, labels))
    tags = {label: found[1].upper() for label in counts if (found := _TAG.fullmatch(label))}
    inside = sum(counts[label] for label in tags)
    others = counts.total() - inside - counts[OUTSIDE] - counts[OUTSIDE.lower()]
    return bool({"B", "I"} & set(tags.values()) or (tags and counts[OUTSIDE])) and 10 * others < inside


def entity_type(tag: str) -> str:
    """The type in a tag such as B-PER. It is empty for a word outside every entity."""
    found = _TAG.fullmatch(tag)
    return found[2] if found else "" if tag.upper() == OUTSIDE else tag


def entities_in(tags: Sequence[str], types: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Each entity's first word, and the word after its last."""
    start = 0
    for at in range(1, len(tags) + 1):
        goes_on = (
            at < len(tags)
            and types[at] == types[start]
            and tags[at][:2].upper() not in ("B-", "S-", "U-")
            and tags[at - 1][:2].upper() not in ("E-", "L-", "S-", "U-")
        )
        if not goes_on:
            if types[start] not in ("", OUTSIDE):
                yield start, at
            start = at


NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?")
_MOST_LISTED = 5
_PUNCTUATION = ".,;:!?'\"’” "


def unify(attribute: str, labels: list[str], named: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Each label in its commonest spelling, with notes and warnings. Spellings that are both `named` stay apart."""
    counts = Counter(filter(None, labels))
    commonest_first = sorted(counts, key=lambda label: (-counts[label], label))
    apart = {value_key(alike[0]) for alike in _alike(dict.fromkeys(named), value_key)}
    merged = [alike for alike in _alike(commonest_first, value_key) if value_key(alike[0]) not in apart]
    spelling = {label: alike[0] for alike in merged for label in alike}
    remaining = (label for label in commonest_first if spelling.get(label, label) == label)
    doubtful = [
        alike
        for alike in _alike(remaining, _without_punctuation)
        if not {*alike} <= {*named} and value_key(alike[0]) not in apart
    ]

    def listed(sets: list[list[str]]) -> str:
        shown = (
            " and ".join(f"{label!r} ({counts[label]:,})" for label in alike) for alike in sets[:_MOST_LISTED]
        )
        return "; ".join(shown) + (f"; and {len(sets) - _MOST_LISTED:,} more" if sets[_MOST_LISTED:] else "")

    note = f"{attribute}: spellings read as one value: {listed(merged)}. Name each with --value to keep them apart."
    warning = (
        f"{attribute}: values that differ only in punctuation were kept apart: {listed(doubtful)}. If they are "
        "one value, correct the file."
    )
    unified = [spelling.get(label, label) for label in labels] if merged else labels
    return unified, [note] if merged else [], [warning] if doubtful else []


def _alike(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    by_key = defaultdict(list)
    for label in labels:
        by_key[key(label)].append(label)
    return [alike for shared, alike in by_key.items() if shared and len(alike) > 1]


def _without_punctuation(label: str) -> str:
    return re.sub(r"(?<=\w)[-_ ](?=\w)", " ", value_key(label).strip(_PUNCTUATION))


def values_of(
    columns: Mapping[str, list[str]], tagged: Container[str], named: Sequence[str]
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Each attribute's values, with notes and warnings. The `tagged` attributes hold BIO tags."""
    values, notes, warnings = {}, [], []
    outside = OUTSIDE if OUTSIDE in named else ""
    for attribute, labels in columns.items():
        if attribute in tagged:
            types = {tag: entity_type(tag) or (tag and outside) for tag in set(labels)}
            labels = list(map(types.__getitem__, labels))
            notes.append(
                f"{attribute} holds BIO tags, so its values are the entity types. Words tagged O are context."
            )
        values[attribute], merged, doubts = unify(attribute, labels, named)
        notes += merged
        warnings += doubts
    return values, notes, warnings


def groups_of(column: str, names: list[str]) -> tuple[NDArray[np.int64], list[str]]:
    """A number for each name, which its other spellings share, and a note if there are any."""
    keys = {name: value_key(name) for name in names}
    merged = [" and ".join(map(repr, alike)) for alike in _alike(keys, keys.__getitem__)]
    notes = [f"{column}: spellings read as one group: {listing(merged, _MOST_LISTED)}."] if merged else []
    return numbered(map(keys.__getitem__, names)), notes


def typed_values(values: Sequence[str]) -> dict[str, Any]:
    """Each value as a number or a truth value, if all are written as one. Otherwise they stay text."""
    literal = all(NUMERAL.fullmatch(value) or value in ("True", "False") for value in values)
    return {value: literal_eval(value) if literal else value for value in values}


def in_order(values: Sequence[str]) -> list[str]:
    """For showing: numerals from low to high, and any other values as they come."""
    return sorted(values, key=float) if all(map(NUMERAL.fullmatch, values)) else list(values)


UNLABELLED = -1


@dataclass(frozen=True)
class Tally:
    """One attribute's values, with their tokens and distinct forms in each split."""

    values: list[str]  # sorted
    tokens: NDArray[np.int64]  # (values, splits)
    types: NDArray[np.int64]  # (values, splits)

    def kept(self, min_types: int) -> list[str]:
        """The values with that many distinct forms in every split, if there are two or more."""
        values = [self.values[row] for row in np.flatnonzero(self.types.min(axis=1) >= min_types)]
        return values if len(values) > 1 else []

    def rows_by_tokens(self) -> list[int]:
        """The values that occur, commonest first."""
        tokens = self.tokens.sum(axis=1)
        return np.argsort(-tokens, kind="stable")[: np.count_nonzero(tokens)].tolist()

    def workable_threshold(self) -> int:
        """The highest `min_types` that leaves two values. 0 if none does."""
        return int(np.sort(self.types.min(axis=1))[-2]) if len(self.values) > 1 else 0


class RangeTally(Tally):
    """The tally of a numeric label, whose values are ranges. They are all kept, however few examples one holds."""

    def kept(self, min_types: int) -> list[str]:
        return self.values if self.workable_threshold() >= min_types else []

    def workable_threshold(self) -> int:
        return int(self.types.sum(axis=0).min()) if len(self.values) > 1 else 0


class Tallies:
    """Counts a corpus's attributes. Words share their label mappings, so each mapping is read once."""

    def __init__(self, dataset: Dataset, named_values: Sequence[str] = ()) -> None:
        """With `named_values`, any other value counts as no label."""
        self._named_values = named_values
        self._split = dataset.split
        self._forms = numbered(dataset.spans.forms)
        self._mapping_of_word = numbered(map(id, dataset.labels))
        self._mappings = list({id(labels): labels for labels in dataset.labels}.values())
        self.attributes = sorted({name for labels in self._mappings for name in labels})
        self._ranges = {name: _ranges(dataset, name) for name in dataset.numeric}

    def values(self, attribute: str) -> list[str]:
        if attribute in self._ranges:
            return self._ranges[attribute][0]
        found = {labels[attribute] for labels in self._mappings if attribute in labels}
        if self._named_values:
            loosely = {value_key(name) for name in self._named_values if name not in found}
            found = {value for value in found if value in self._named_values or value_key(value) in loosely}
        return sorted(found)

    def of(self, attribute: str) -> Tally:
        values = self.values(attribute)
        labels = self.labels(attribute, values)
        counted = (labels != UNLABELLED) & (self._split != UNUSED)
        cells = labels[counted] * len(SPLITS) + self._split[counted]
        distinct = np.unique(cells * len(self._forms) + self._forms[counted]) // len(self._forms)
        tokens, types = (
            np.bincount(found, minlength=len(values) * len(SPLITS)).reshape(-1, len(SPLITS))
            for found in (cells, distinct)
        )
        return (RangeTally if attribute in self._ranges else Tally)(values, tokens, types)

    def labels(self, attribute: str, values: list[str]) -> NDArray[np.int64]:
        """For each word, an index into `values`, or UNLABELLED."""
        if attribute in self._ranges:
            return self._ranges[attribute][1]
        index: dict[str | None, int] = {value: number for number, value in enumerate(values)}
        by_mapping = [index.get(labels.get(attribute), UNLABELLED) for labels in self._mappings]
        return np.array(by_mapping, dtype=np.int64)[self._mapping_of_word]


def _ranges(dataset: Dataset, attribute: str) -> tuple[list[str], NDArray[np.int64]]:
    """The names of a numeric label's ranges, and each span's range. Their edges are quantiles of train."""
    numbers = dataset.numbers(attribute)
    used = ~np.isnan(numbers) & (dataset.split != UNUSED)
    learnt = used & (dataset.split == SPLITS.index("train"))
    ranges = np.where(used, ranges_of(numbers, among=numbers[learnt]), UNLABELLED)
    return range_names([numbers[ranges == each] for each in range(ranges.max() + 1)]), ranges


def numbered(items: Iterable[object]) -> NDArray[np.int64]:
    """Equal items get one number, in order of first appearance."""
    numbers: defaultdict[object, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, items), dtype=np.int64)


def value_key(label: str) -> str:
    """A key that is equal for spellings that differ only in letter case or Unicode form, and for 1 and 1.0."""
    folded = unicodedata.normalize("NFKC", label).casefold().strip().replace("−", "-")
    return re.sub(r"^(-?\d+)\.0$", r"\1", folded)


def text_numbers(spans: Spans) -> NDArray[np.int64]:
    """Texts that differ only in spacing, letter case or Unicode form get one number."""
    texts = map(str, spans.texts()) if spans.written is None else spans.written
    folded = map(str.casefold, map(partial(unicodedata.normalize, "NFKC"), texts))
    return numbered(map(" ".join, map(str.split, folded)))
