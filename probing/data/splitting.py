"""Making the splits that a treebank lacks, and splits that share no lemma or form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu.words import NO_VALUE
from probing.data.dataset import SPLITS, Dataset
from probing.errors import DimprobeError

TRAIN = SPLITS.index("train")
_SENTENCE_SHARE = 0.1
# Larger, since the threshold counts types and these splits have none in common.
_TYPE_SHARE = 0.2


@dataclass(frozen=True)
class Splitter:
    by: Literal["treebank", "lemma", "form"] = "treebank"
    seed: int = 0

    def split(self, dataset: Dataset, present: Sequence[str]) -> Dataset:
        if self.by == "treebank":
            return fill_missing_splits(dataset, present, self.seed)
        return split_by_type(dataset, self.by, self.seed)


def fill_missing_splits(dataset: Dataset, present: Sequence[str], seed: int) -> Dataset:
    """Take a missing dev or test split from train's sentences. The splits that exist stay whole otherwise."""
    missing = [split for split in SPLITS if split not in present]
    if not missing or "train" in missing:
        return dataset
    by_sentence = dataset.split[dataset.spans.text_starts[:-1]]
    train = np.flatnonzero(by_sentence == TRAIN)
    by_sentence[train] = _deal(len(train), dict.fromkeys(missing, _SENTENCE_SHARE), seed)
    made = " and ".join(
        f"{np.count_nonzero(by_sentence == SPLITS.index(split)):,} became {split}" for split in missing
    )
    note = (
        f"The treebank has no {' or '.join(missing)} split. Of {len(train):,} sentences in train, {made}, "
        f"drawn with seed {seed}."
    )
    return replace(dataset, split=dataset.spans.spread(by_sentence)).noting(note)


def split_by_type(dataset: Dataset, unit: str, seed: int) -> Dataset:
    """Pool all words and deal their lemmas or forms. Letter case is ignored, so `Dogs` goes with `dogs`."""
    texts = dataset.lemmas if unit == "lemma" else dataset.spans.forms
    folded = {text: text.casefold() for text in set(texts)}
    types = sorted(set(folded.values()))
    dealt = _deal(len(types), {"dev": _TYPE_SHARE, "test": _TYPE_SHARE}, seed)
    split_of = dict(zip(types, dealt.tolist(), strict=True))
    split = np.array([split_of[folded[text]] for text in texts], dtype=np.int8)
    note = (
        f"The treebank was pooled and its {len(types):,} {unit}s dealt anew with seed {seed}: "
        f"{_TYPE_SHARE:.0%} to dev, {_TYPE_SHARE:.0%} to test and the rest to train."
    )
    dataset = replace(dataset, split=split).noting(note)
    return dataset.without_spans(_lacks_lemma(dataset), "no lemma") if unit == "lemma" else dataset


def _lacks_lemma(dataset: Dataset) -> NDArray[np.bool_]:
    pairs = zip(dataset.spans.forms, dataset.lemmas, strict=True)
    lacking = np.array([lemma == NO_VALUE and form != NO_VALUE for form, lemma in pairs])
    if lacking.mean() > 0.5:
        raise DimprobeError(
            f"{dataset.name} cannot be split by lemma: {lacking.sum():,} of its {len(lacking):,} words have "
            "no lemma. Use --split-by form.",
            field="split_by",
        )
    return lacking


def _deal(items: int, shares: Mapping[str, float], seed: int) -> NDArray[np.int8]:
    """A split for each item: these shares, and train for the rest."""
    dealt = np.full(items, TRAIN, dtype=np.int8)
    start = 0
    for split, share in shares.items():
        size = max(1, round(items * share)) if items > len(shares) else 0
        dealt[start : start + size] = SPLITS.index(split)
        start += size
    return np.random.default_rng(seed).permutation(dealt)
