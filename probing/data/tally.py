"""How often each value occurs in each split, and the rule that decides which are probed."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.inputs import Spans
from probing.stats.quantiles import range_names, ranges_of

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
    """Of a numeric label, whose values are ranges. They are kept all together, however few a range holds."""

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
    """Their names, and each span's. Train alone divides them, so it has examples of each."""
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
    """The same for spellings that differ in letter case or Unicode form, and for 1 and 1.0."""
    folded = unicodedata.normalize("NFKC", label).casefold().strip().replace("−", "-")
    return re.sub(r"^(-?\d+)\.0$", r"\1", folded)


def text_numbers(spans: Spans) -> NDArray[np.int64]:
    """Texts that differ only in spacing, letter case or Unicode form get one number."""
    return numbered(
        " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split()) for text in spans.texts()
    )
