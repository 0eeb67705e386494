"""From labels as written to values (BIO tags and their relatives, and other spellings), and how often each occurs."""

import re
import unicodedata
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.inputs import JOINT, Inputs, prompt_of
from probing.data.media import Media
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

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_MOST_LISTED = 5
_MISSING = {"n/a", "#n/a", "<na>", "nan", "null"}
_MISSING_UNLESS_AMONG = {"?": r"\W+", "NA": r"[A-Z]{2}", "-1": r"[-+]?[\d.]+"}
_MOST_WITH_ONE_PROMPT = 0.1
OFTEN = 0.2
"""The share of examples from which conflicting labels are a fault in reading the data, and not noise."""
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
    """A key that is equal for spellings that differ only in case, Unicode form or a full stop, and for 1 and 1.0."""
    folded = unicodedata.normalize("NFKC", label).casefold().strip().replace("−", "-")
    return re.sub(r"^(-?\d+)\.0$", r"\1", re.sub(r"(?<=\w)\.$", "", folded))


def not_a_formula(cell: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run as a formula. A numeral such as -1 is none."""
    return f"'{cell}" if _FORMULA.match(cell) and not NUMERAL.fullmatch(cell) else cell


def unescaped(cell: str) -> str:
    """A cell of one of our own CSV files, as it was before `not_a_formula`."""
    return cell[1:] if cell and not_a_formula(cell[1:]) == cell else cell


class _Unpunctuated(dict[int, int]):
    """A table for `str.translate` that turns punctuation into spaces. It is filled as characters are met."""

    def __missing__(self, code: int) -> int:
        self[code] = ord(" ") if unicodedata.category(chr(code)).startswith("P") else code
        return self[code]


def copy_numbers(texts: Iterable[str]) -> NDArray[np.int64]:
    """Texts that differ only in spacing, punctuation, letter case or Unicode form get one number."""
    table = _Unpunctuated()

    def key(text: str) -> str:
        folded = unicodedata.normalize("NFKC", text).casefold()
        words = " ".join(folded.translate(table).split())
        # In a text that is mostly punctuation, such as a string of brackets, the punctuation is the content.
        return words if 2 * len(words) > len(folded) else " ".join(folded.split())

    return numbered(map(key, texts))


def text_numbers(spans: Inputs) -> NDArray[np.int64]:
    """A number for each text, which its copies share, and so do texts with the same prompt or first part.

    A prompt that much of the dataset has is its setting, and groups nothing.
    """
    if isinstance(spans, Media):
        return numbered(each.digest for each in spans.examined)
    spans = spans.as_texts()
    texts = spans.written or list(map(str, spans.texts()))
    if not (spans.conversations or JOINT.search("".join(texts[:1]))):
        return copy_numbers(texts)
    by_prompt, by_text = copy_numbers(map(prompt_of, spans.texts())), copy_numbers(texts)
    is_setting = np.bincount(by_prompt)[by_prompt] > _MOST_WITH_ONE_PROMPT * len(texts)
    return numbered(np.where(is_setting, -1 - by_text, by_prompt).tolist())


def conflicting(inputs: NDArray[np.int64], labels: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Marks the examples whose input, given by its number, also occurs with another label."""
    pairs = np.unique(inputs * (labels.max() + 1) + labels) // (labels.max() + 1)
    return np.bincount(pairs)[inputs] > 1


def without_missing(labels: list[str], named: Sequence[str]) -> list[str]:
    """The labels, with an empty one for each mark of a missing value, such as N/A.

    A mark counts as a value if it is `named`, or stands among others of its kind, as NA does among EU and AS.
    """
    distinct = set(filter(None, labels))
    marks = {label for label in distinct if label.casefold() in _MISSING}
    for mark, kind in _MISSING_UNLESS_AMONG.items():
        if mark in distinct and not any(re.fullmatch(kind, other) for other in distinct - marks - {mark}):
            marks.add(mark)
    marks -= set(named)
    return ["" if label in marks else label for label in labels] if marks else labels


def as_lists(cells: list[Any]) -> list[Any]:
    """The cells as lists if commas join several labels in them, as in `4,27`, and otherwise as they are.

    That is so if most cells hold one label, and the joined ones are among those. A column of 3,5 and 4,5 is numbers.
    """
    if not all(isinstance(cell, str) for cell in cells) or not (
        joined := [cell for cell in cells if "," in cell]
    ):
        return cells
    alone, parts = set(cells), {cell: [part.strip() for part in cell.split(",")] for cell in set(cells)}
    listed = [part for cell in joined for part in parts[cell]]
    are_known = sum(part in alone for part in listed) >= 0.9 * len(listed)
    ends_vary = len({parts[cell][-1] for cell in joined}) > 1 or not "".join(listed).isdecimal()
    return (
        [parts[cell] for cell in cells] if are_known and ends_vary and 2 * len(joined) < len(cells) else cells
    )
