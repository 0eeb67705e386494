"""How often each value occurs in each split, and the rule that decides which are probed."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

import numpy as np
from numpy.typing import NDArray

from probing.corpus.corpus import SPLITS, UNUSED, Corpus

UNLABELLED = -1


class Tally:
    """One attribute's values, with their tokens and distinct forms in each split."""

    def __init__(
        self, values: list[str], labels: NDArray[np.int64], forms: NDArray[np.int64], split: NDArray[np.int8]
    ) -> None:
        self.values = values  # sorted
        self.labels = labels  # (words,) an index into `values`, or UNLABELLED
        counted = (labels != UNLABELLED) & (split != UNUSED)
        cells = labels[counted] * len(SPLITS) + split[counted]
        distinct = np.unique(cells * len(forms) + forms[counted]) // len(forms)
        size = len(values) * len(SPLITS)
        self.tokens = np.bincount(cells, minlength=size).reshape(-1, len(SPLITS))  # (values, splits)
        self.types = np.bincount(distinct, minlength=size).reshape(-1, len(SPLITS))  # (values, splits)

    def kept(self, min_types: int) -> list[str]:
        """The values with that many distinct forms in every split, if there are two or more."""
        values = [
            value for value, types in zip(self.values, self.types, strict=True) if min(types) >= min_types
        ]
        return values if len(values) > 1 else []

    def workable_threshold(self) -> int:
        """The highest `min_types` that leaves two values. 0 if none does."""
        return int(np.sort(self.types.min(axis=1))[-2]) if len(self.values) > 1 else 0


class Tallies:
    """Counts a corpus's attributes. Words share their label mappings, so each mapping is read once."""

    def __init__(self, corpus: Corpus) -> None:
        self._split = corpus.split
        self._forms = _number(corpus.forms)
        self._mapping_of_word = _number(map(id, corpus.labels))
        self._mappings = list({id(labels): labels for labels in corpus.labels}.values())
        self.attributes = sorted({name for labels in self._mappings for name in labels})

    def of(self, attribute: str) -> Tally:
        found = [labels.get(attribute) for labels in self._mappings]
        values = sorted({value for value in found if value is not None})
        index = {value: number for number, value in enumerate(values)}
        by_mapping = np.array(
            [UNLABELLED if value is None else index[value] for value in found], dtype=np.int64
        )
        return Tally(values, by_mapping[self._mapping_of_word], self._forms, self._split)


def _number(items: Iterable[object]) -> NDArray[np.int64]:
    """Equal items get one number, in order of first appearance."""
    numbers: defaultdict[object, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, items), dtype=np.int64)
