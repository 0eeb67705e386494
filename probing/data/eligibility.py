"""The attributes and values that are probed, their examples, and why the rest are not."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset, LabelledSpans, Task
from probing.data.inputs import Spans
from probing.data.tables.table import MANY, holds_numbers
from probing.errors import DimprobeError, dataset_error
from probing.schema.fields import Unit
from probing.schema.probe_request import MIN_EXAMPLES
from probing.stats.scores import range_names, ranges_of
from probing.wording import excerpt, listing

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
    return numbered(
        " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split()) for text in spans.texts()
    )


_MAX_LISTED = 8


@dataclass(frozen=True)
class Eligibility:
    """Which attributes are wanted, and how much data a value needs."""

    attributes: Sequence[str] = ()
    """The attributes to probe. If empty, every feature."""
    min_types: int = 100
    missing_attributes: Literal["fail", "skip"] = "fail"
    values: Sequence[str] = ()
    """The values to keep. If empty, every value."""
    min_examples: int = MIN_EXAMPLES
    shared: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each attribute, the values that the other datasets of a study also have."""

    def minimum(self, dataset: Dataset) -> int:
        """How many distinct examples a value needs in each split."""
        if dataset.unit == "word":
            return self.min_types
        return min(MIN_EXAMPLES, self.min_types) if self.min_examples == MIN_EXAMPLES else self.min_examples


def counted(unit: Unit) -> str:
    return "distinct forms" if unit == "word" else f"distinct {unit}s"


def _option(dataset: Dataset) -> str:
    return "--min-types" if dataset.unit == "word" else "--min-examples"


def build_tasks(dataset: Dataset, wanted: Eligibility) -> list[Task]:
    """The examples of each named attribute, or else of every eligible feature."""
    tallies = Tallies(dataset, wanted.values)
    tasks, refused = [], {}
    for attribute in chosen_attributes(dataset, tallies, wanted):
        tally = tallies.of(attribute)
        if values := tally.kept(wanted.minimum(dataset)):
            shared = [value for value in values if value in wanted.shared.get(attribute, values)]
            tasks.append(_task(dataset, tallies, attribute, shared if len(shared) > 1 else values))
        else:
            refused[attribute] = tally
    if wanted.missing_attributes == "skip" or (tasks and not (wanted.attributes and refused)):
        return tasks
    if shortfall := missing_split(dataset):
        raise dataset_error(shortfall)
    if wanted.attributes:
        attribute, tally = next(iter(refused.items()))
        message = why_refused(dataset, attribute, tally, wanted) + _eligible_now(dataset, tallies, wanted)
        raise DimprobeError(message, field="attributes")
    raise dataset_error(why_nothing(dataset, tallies, refused, wanted))


def skipped_attributes(dataset: Dataset, wanted: Eligibility) -> dict[str, str]:
    """For each named attribute that cannot be probed, the reason."""
    if wanted.missing_attributes == "fail":
        return {}
    tallies, reasons = Tallies(dataset, wanted.values), {}
    for asked in wanted.attributes:
        try:
            (name,) = chosen_attributes(dataset, tallies, Eligibility([asked]))
        except DimprobeError as error:
            reasons[asked] = str(error)
            continue
        if not (tally := tallies.of(name)).kept(wanted.minimum(dataset)):
            reasons[asked] = why_refused(dataset, name, tally, wanted)
    return reasons


def rare_examples(dataset: Dataset, wanted: Eligibility) -> tuple[dict[str, int], list[str]]:
    """What probed attributes lose with their rare values: counts by reason, and notes.

    Words get only the notes, since a word that one attribute loses is still an example of the others.
    """
    tallies, minimum = Tallies(dataset, wanted.values), wanted.minimum(dataset)
    skipped, notes = {}, []
    for attribute in chosen_attributes(dataset, tallies, wanted):
        tally = tallies.of(attribute)
        kept = tally.kept(minimum)
        if kept and (rare := [row for row in tally.rows_by_tokens() if tally.values[row] not in kept]):
            skipped[f"a rare value of {attribute}"] = lost = int(tally.tokens[rare].sum())
            values = listing([excerpt(tally.values[row], 30) for row in rare], _MAX_LISTED)
            notes.append(
                f"{attribute}: {lost:,} of {tally.tokens.sum():,} {dataset.unit}s were left out, since their values "
                f"have under {minimum} {counted(dataset.unit)} in some split ({_option(dataset)}): {values}."
            )
    return {} if dataset.unit == "word" else skipped, notes


def chosen_attributes(dataset: Dataset, tallies: Tallies, wanted: Eligibility) -> list[str]:
    features = [name for name in tallies.attributes if name not in dataset.on_request]
    if wanted.values and wanted.missing_attributes == "fail":
        _check_values(dataset, wanted)
    if not wanted.attributes:
        return features
    known = [*features, *dataset.on_request]
    by_folded = {name.casefold(): name for name in known}
    chosen = []
    for asked in wanted.attributes:
        name = asked if asked in known else by_folded.get(asked.casefold())
        if name is not None:
            chosen.append(name)
        elif wanted.missing_attributes == "fail":
            close = difflib.get_close_matches(asked.casefold(), by_folded, n=1)
            hint = _why_removed(dataset, asked) + (f" Did you mean {by_folded[close[0]]}?" if close else "")
            raise DimprobeError(
                f"{dataset.name} has no attribute {asked}.{hint} It has {', '.join(known) or 'none'}.",
                field="attributes",
            )
    return list(dict.fromkeys(chosen))


def _check_values(dataset: Dataset, wanted: Eligibility) -> None:
    everything = Tallies(dataset)
    attributes = chosen_attributes(dataset, everything, replace(wanted, values=()))
    known = list(dict.fromkeys(value for name in attributes for value in everything.values(name)))
    keys = set(map(value_key, known))
    for asked in wanted.values:
        if value_key(asked) not in keys:
            close = difflib.get_close_matches(asked, known, n=_MAX_LISTED, cutoff=0)
            raise DimprobeError(
                f"{dataset.name} has no value {asked}. The nearest are: {', '.join(close) or 'none'}.",
                field="values",
            )


def _task(dataset: Dataset, tallies: Tallies, attribute: str, values: list[str]) -> Task:
    labels, parts = tallies.labels(attribute, values), []
    numbers = dataset.numbers(attribute) if attribute in dataset.numeric else None
    for split in range(len(SPLITS)):
        spans = np.flatnonzero((labels != UNLABELLED) & (dataset.split == split))
        groups = None if dataset.groups is None else dataset.group_of(spans)
        parts.append(LabelledSpans(spans, labels[spans], groups, None if numbers is None else numbers[spans]))
    return Task(attribute, values, *parts)


def missing_split(dataset: Dataset) -> str | None:
    absent = [split for number, split in enumerate(SPLITS) if not np.any(dataset.split == number)]
    if not absent:
        return None
    cause = (
        f"{dataset.name} has no {dataset.unit}s in {' or '.join(absent)}, so no {_option(dataset)} would do."
    )
    if dataset.skipped:
        left_out = ", ".join(f"{number:,} ({why})" for why, number in dataset.skipped.items())
        cause += f" Left out: {left_out}."
    if absent == ["train"]:
        return (
            f"{cause} Add a train file, give one of its files alone to have it split by sentence, or pool "
            "them with --split-by form."
        )
    return f"{cause} Give more {'groups' if dataset.group_column else 'sentences'}."


def why_refused(dataset: Dataset, attribute: str, tally: Tally, wanted: Eligibility) -> str:
    if attribute in dataset.numeric:
        return _why_no_numbers(dataset, attribute, tally, wanted)
    fewest = tally.types.min(axis=1)
    rows = sorted(tally.rows_by_tokens(), key=lambda row: -fewest[row])[:_MAX_LISTED]
    listed = ", ".join(f"{tally.values[row]} {fewest[row]}" for row in rows)
    found = (
        f"In its poorest split, each value has: {listed}."
        if rows
        else f"No {dataset.unit} that is kept has it."
    )
    threshold = tally.workable_threshold()
    remedy = f"{_option(dataset)} {threshold} would do." if threshold else f"No {_option(dataset)} would do."
    return (
        f"{attribute} cannot be probed in {dataset.name}: it needs two values with {wanted.minimum(dataset)} "
        f"{counted(dataset.unit)} in each of train, dev and test. {found} {remedy}{_why_removed(dataset, attribute)}"
        f"{_as_numbers(attribute, tally)}"
    )


def _why_no_numbers(dataset: Dataset, attribute: str, tally: Tally, wanted: Eligibility) -> str:
    start = f"{attribute} cannot be probed in {dataset.name}:"
    if len(tally.values) < 2:
        return f"{start} its numbers do not vary outside the test split. Give examples with other numbers."
    fewest = tally.workable_threshold()
    remedy = f"{_option(dataset)} {fewest} would do." if fewest else "Give more examples."
    return (
        f"{start} it needs {wanted.minimum(dataset)} {counted(dataset.unit)} with a number in each of train, dev and "
        f"test, and the poorest has {fewest}. {remedy}"
    )


def _as_numbers(attribute: str, tally: Tally) -> str:
    hint = f" If {attribute} holds quantities or dates, add --label-type number."
    return hint if len(tally.values) > MANY and holds_numbers(tally.values) else ""


def why_nothing(dataset: Dataset, tallies: Tallies, refused: Mapping[str, Tally], wanted: Eligibility) -> str:
    if refused and refused.keys() <= set(dataset.numeric):
        return why_refused(dataset, *next(iter(refused.items())), wanted)
    thresholds = {name: tally.workable_threshold() for name, tally in refused.items()}
    workable = sorted((name for name in thresholds if thresholds[name]), key=lambda name: -thresholds[name])
    if workable:
        listed = ", ".join(f"{name} at {thresholds[name]}" for name in workable[:_MAX_LISTED])
        remedy = f"{_option(dataset)} {thresholds[workable[0]]} would do ({listed})."
    elif refused:
        remedy = f"No {_option(dataset)} would do for any of its features: {', '.join(refused)}."
    else:
        remedy = "It marks no features, so no --min-types would do."
    remedy += "".join(_as_numbers(*pair) for pair in refused.items())
    by_name = [name for name in dataset.on_request if tallies.of(name).kept(wanted.minimum(dataset))]
    if by_name:
        remedy += f" With --attribute you can probe {' or '.join(by_name)}."
    if dataset.removed:
        remedy += " --schema ud keeps more of the treebank's features."
    return (
        f"Nothing in {dataset.name} is eligible: no feature has two values with {wanted.minimum(dataset)} "
        f"{counted(dataset.unit)} in each of train, dev and test. {remedy}"
    )


def _eligible_now(dataset: Dataset, tallies: Tallies, wanted: Eligibility) -> str:
    names = [name for name in tallies.attributes if tallies.of(name).kept(wanted.minimum(dataset))]
    return f" Eligible as it is: {', '.join(names)}." if names else ""


def _why_removed(dataset: Dataset, asked: str) -> str:
    for name, reason in dataset.removed.items():
        if name.casefold() == asked.casefold():
            return f" The treebank marks {name}, but {reason}: use --schema ud."
    return ""
