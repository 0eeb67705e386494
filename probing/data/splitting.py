"""Making the splits that a dataset lacks, and splits that share no lemma or form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu import NO_VALUE
from probing.data.dataset import SPLITS, UNUSED, Dataset, LabelledSpans, Task
from probing.data.values import Tallies, numbered, text_numbers
from probing.errors import DimprobeError
from probing.schema.probe_request import MIN_EXAMPLES

TRAIN = SPLITS.index("train")
_INPUTS = {"text": "texts", "pictures": "pictures", "sound": "recordings"}
_SENTENCE_SHARE = 0.1
# Splits by lemma or form get a larger share, since `min_types` counts types and these splits share none.
_TYPE_SHARE = 0.2


@dataclass(frozen=True)
class Splitter:
    by: Literal["treebank", "lemma", "form"] = "treebank"
    seed: int = 0

    @property
    def deals_types(self) -> bool:
        """Whether the words are split anew by lemma or form, instead of keeping the dataset's own splits."""
        return self.by in ("lemma", "form")

    def split(self, dataset: Dataset) -> Dataset:
        if dataset.groups is not None:
            # Folds are assigned by group number, so the numbers are shuffled to be independent of the order of the
            # rows.
            shuffled = np.random.default_rng(self.seed).permutation(dataset.spans.input_count)
            dataset = replace(dataset, groups=shuffled[dataset.groups])
        if not self.deals_types:
            return fill_missing_splits(_with_whole_groups(dataset), self.seed)
        if dataset.group_column:
            raise DimprobeError(
                f"Splitting by {self.by} would part groups. Leave out one of the two.", field="split_by"
            )
        return split_by_type(dataset, self.by, self.seed)


def _with_whole_groups(dataset: Dataset) -> Dataset:
    """If the given splits divide a group that the user named, they are discarded and drawn anew."""
    used = np.flatnonzero(dataset.split != UNUSED)
    if not dataset.group_column or not (parted := _in_several(dataset.group_of(used), dataset.split[used])):
        return dataset
    warning = (
        f"The dataset's own splits were pooled and drawn anew, since they part groups of {dataset.group_column}: "
        f"{parted:,}."
    )
    return replace(dataset, split=np.minimum(dataset.split, TRAIN), warnings=(*dataset.warnings, warning))


def without_hidden_test(dataset: Dataset) -> Dataset:
    """Drop a test split whose labels are all -1, which is how benchmarks withhold them."""
    is_test = dataset.split == SPLITS.index("test")
    pairs = zip(dataset.labels, is_test.tolist(), strict=True)
    if not is_test.any() or any(("-1" in labels.values()) != in_test for labels, in_test in pairs):
        return dataset
    note = "Every label of the test split is -1, so that split was taken as unlabelled."
    return dataset.without_spans(is_test, "no label").noting(note)


def _in_several(items: NDArray[np.int64], split: NDArray[np.int8]) -> int:
    """How many distinct items are in more than one split."""
    return int(np.count_nonzero(np.bincount(np.unique(items * len(SPLITS) + split) // len(SPLITS)) > 1))


def without_leaks(dataset: Dataset) -> Dataset:
    """The dataset without the texts of dev and test that an earlier split has too, or whose prompt it has."""
    used = dataset.split != UNUSED
    # Unless a column names them, a table's groups are its distinct texts.
    texts = text_numbers(dataset.spans) if dataset.groups is None or dataset.group_column else dataset.groups
    of_span = dataset.spans.spread(texts)
    first_split = np.full(texts.max() + 1, len(SPLITS))
    np.minimum.at(first_split, of_span[used], dataset.split[used])
    leaked = used & (dataset.split > first_split[of_span])
    if dataset.unit != "word":
        # What little would be left of a split joins train, and that split is then drawn anew.
        spent = [
            split for split in np.unique(dataset.split[leaked]) if leaked[dataset.split == split].mean() > 0.9
        ]
        if spent and not dataset.group_column:
            dataset = replace(
                dataset, split=np.where(np.isin(dataset.split, spent), np.int8(TRAIN), dataset.split)
            )
        return dataset.without_spans(leaked, "an earlier split has a copy, or the same prompt")
    # Running text repeats its short sentences, and a list of words has none.
    count = len(np.unique(of_span[leaked])) if len(dataset.spans) > dataset.spans.input_count else 0
    return (
        dataset.noting(f"Sentences that are in more than one split, as published: {count:,}.")
        if count
        else dataset
    )


def fill_missing_splits(dataset: Dataset, seed: int) -> Dataset:
    """Take a missing dev or test split from train. The splits that exist stay whole otherwise."""
    missing = [split for number, split in enumerate(SPLITS) if number not in dataset.split]
    if not missing or "train" in missing:
        return dataset
    train = np.flatnonzero(dataset.split == TRAIN)
    _, group_of = np.unique(dataset.group_of(train), return_inverse=True)
    if dataset.groups is None:
        dealt, how = _deal(group_of.max() + 1, dict.fromkeys(missing, _SENTENCE_SHARE), seed), ""
    else:
        enough, how = MIN_EXAMPLES, " in proportion to the values"
        if dataset.group_column:
            enough = math.ceil(MIN_EXAMPLES / np.median(np.bincount(group_of)))
            how = f" in whole groups of {dataset.group_column}"
        dealt = _deal_strata(_strata(dataset, train, group_of), missing, enough, seed)
    split = dataset.split.copy()
    split[train] = dealt[group_of]
    _, firsts = np.unique(dataset.spans.input_of(train), return_index=True)
    made = " and ".join(
        f"{np.count_nonzero(split[train[firsts]] == SPLITS.index(name)):,} became {name}" for name in missing
    )
    inputs = "sentences" if dataset.unit == "word" else _INPUTS[dataset.spans.medium]
    note = (
        f"The dataset has no {' or '.join(missing)} split. Of {len(firsts):,} {inputs} in train, {made}, "
        f"drawn{how} with seed {seed}."
    )
    return replace(dataset, split=split, test_is_drawn="test" in missing).noting(note)


def _strata(dataset: Dataset, spans: NDArray[np.int64], group_of: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each group's stratum, by the rarest labels in it.

    Groups whose labels are too rare to divide share one stratum.
    """
    labels = _kinds(dataset, spans)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    strata = np.full(group_of.max() + 1, len(rarity))
    np.minimum.at(strata, group_of, rarity[labels])
    return np.where(np.bincount(strata)[strata] < len(SPLITS), len(rarity), strata)


def _kinds(dataset: Dataset, spans: NDArray[np.int64]) -> NDArray[np.int64]:
    """A number for each span, equal where the labels are equal. A numeric label counts by its range."""
    if not dataset.numeric:
        return numbered(map(id, map(dataset.labels.__getitem__, spans.tolist())))
    tallies = Tallies(dataset)
    columns = (tallies.labels(name, tallies.values(name))[spans].tolist() for name in tallies.attributes)
    return numbered(zip(*columns, strict=True))


def _deal_strata(
    strata: NDArray[np.int64], missing: Sequence[str], enough: int, seed: int
) -> NDArray[np.int8]:
    """Give each missing split a share of every stratum, and of a small one `enough` groups for it to be probed."""
    sizes = np.bincount(strata)
    quota = np.maximum(np.round(sizes * _SENTENCE_SHARE), np.minimum(enough, sizes // (len(missing) + 1)))
    order = np.lexsort((np.random.default_rng(seed).permutation(len(strata)), strata))
    place = order.argsort() - (sizes.cumsum() - sizes)[strata]
    dealt = np.full(len(strata), TRAIN, dtype=np.int8)
    for turn, split in enumerate(missing):
        dealt[(turn * quota[strata] <= place) & (place < (turn + 1) * quota[strata])] = SPLITS.index(split)
    return dealt


def split_by_type(dataset: Dataset, by: str, seed: int) -> Dataset:
    """Split all the words anew by lemma or form. Letter case is ignored, so `Dogs` goes with `dogs`."""
    texts = dataset.lemmas if by == "lemma" else dataset.spans.forms
    folded = {text: text.casefold() for text in set(texts)}
    types = sorted(set(folded.values()))
    dealt = _deal(len(types), {"dev": _TYPE_SHARE, "test": _TYPE_SHARE}, seed)
    split_of = dict(zip(types, dealt.tolist(), strict=True))
    split = np.array([split_of[folded[text]] for text in texts], dtype=np.int8)
    note = (
        f"The dataset was pooled and its {len(types):,} {by}s dealt anew with seed {seed}: "
        f"{_TYPE_SHARE:.0%} to dev, {_TYPE_SHARE:.0%} to test and the rest to train."
    )
    split = np.where(dataset.split == UNUSED, dataset.split, split)
    dataset = replace(dataset, split=split, test_is_drawn=True).noting(note)
    return dataset.without_spans(_lacks_lemma(dataset), "no lemma") if by == "lemma" else dataset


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


def thinned(task: Task, dataset: Dataset, share: float, seed: int) -> Task:
    """The task with only a share of the groups of train and of dev. A value keeps at least two groups in each."""
    priorities = np.random.default_rng(seed).random(dataset.spans.input_count)

    def thin(part: LabelledSpans) -> LabelledSpans:
        priority = priorities[dataset.group_of(part.spans)]
        least = [np.unique(priority[part.labels == label])[:2] for label in range(len(task.values))]
        return part.take(
            (priority <= np.quantile(np.unique(priority), share)) | np.isin(priority, np.concatenate(least))
        )

    return task if share == 1 else replace(task, train=thin(task.train), dev=thin(task.dev))
