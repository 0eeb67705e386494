"""How often each value occurs in each split, and the rule that decides which are probed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset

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


class Tallies:
    """Counts a corpus's attributes. Words share their label mappings, so each mapping is read once."""

    def __init__(self, dataset: Dataset) -> None:
        self._split = dataset.split
        self._forms = _number(dataset.spans.forms)
        self._mapping_of_word = _number(map(id, dataset.labels))
        self._mappings = list({id(labels): labels for labels in dataset.labels}.values())
        self.attributes = sorted({name for labels in self._mappings for name in labels})

    def of(self, attribute: str) -> Tally:
        values = sorted({labels[attribute] for labels in self._mappings if attribute in labels})
        labels = self.labels(attribute, values)
        counted = (labels != UNLABELLED) & (self._split != UNUSED)
        cells = labels[counted] * len(SPLITS) + self._split[counted]
        distinct = np.unique(cells * len(self._forms) + self._forms[counted]) // len(self._forms)
        tokens, types = (
            np.bincount(found, minlength=len(values) * len(SPLITS)).reshape(-1, len(SPLITS))
            for found in (cells, distinct)
        )
        return Tally(values, tokens, types)

    def labels(self, attribute: str, values: list[str]) -> NDArray[np.int64]:
        """For each word, an index into `values`, or UNLABELLED."""
        index: dict[str | None, int] = {value: number for number, value in enumerate(values)}
        by_mapping = [index.get(labels.get(attribute), UNLABELLED) for labels in self._mappings]
        return np.array(by_mapping, dtype=np.int64)[self._mapping_of_word]


def _number(items: Iterable[object]) -> NDArray[np.int64]:
    """Equal items get one number, in order of first appearance."""
    numbers: defaultdict[object, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, items), dtype=np.int64)
