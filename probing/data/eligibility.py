"""The attributes and values that are probed, their examples, and why the rest are not."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from probing.data.dataset import SPLITS, Dataset, LabelledSpans, Task
from probing.data.tables.table import holds_numbers
from probing.data.values import UNLABELLED, Tallies, Tally, value_key
from probing.errors import DimprobeError, dataset_error
from probing.schema.fields import Unit
from probing.schema.probe_request import MIN_EXAMPLES
from probing.wording import excerpt, listing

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
        if dataset.unit == "word" and not dataset.has_letters:
            return self.min_types
        return min(MIN_EXAMPLES, self.min_types) if self.min_examples == MIN_EXAMPLES else self.min_examples

    def kept(self, tally: Tally, dataset: Dataset) -> list[str]:
        """The values that are probed. None are if that would drop much of the data without being asked to."""
        values = tally.kept(self.minimum(dataset))
        was_asked = self.values or self.min_examples != MIN_EXAMPLES
        return [] if dataset.unit != "word" and not was_asked and _loses_much(tally, values) else values


def _loses_much(tally: Tally, kept: list[str]) -> bool:
    """Whether keeping these values leaves out over a fifth of the examples, or over half of the values."""
    sizes = tally.tokens.sum(axis=1)
    lost = sizes[~np.isin(tally.values, kept)]
    return bool(5 * lost.sum() > sizes.sum() or 2 * np.count_nonzero(lost) > np.count_nonzero(sizes))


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
        if values := wanted.kept(tally, dataset):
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
        if not wanted.kept(tally := tallies.of(name), dataset):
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
        kept = wanted.kept(tally, dataset)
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
    if common := tally.kept(wanted.minimum(dataset)):
        return _why_too_few_are_left(dataset, attribute, tally, common)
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


def _why_too_few_are_left(dataset: Dataset, attribute: str, tally: Tally, common: list[str]) -> str:
    sizes, is_common = tally.tokens.sum(axis=1), np.isin(tally.values, common)
    rare = [excerpt(tally.values[row], 30) for row in tally.rows_by_tokens() if not is_common[row]]
    remedy = _as_numbers(attribute, tally) or " Merge or correct them, or give more examples of each."
    return (
        f"{attribute} cannot be probed in {dataset.name}: {len(rare):,} of its {np.count_nonzero(sizes):,} values "
        f"are too rare to be in every split ({listing(rare, _MAX_LISTED)}), so {sizes[~is_common].sum():,} of "
        f"{sizes.sum():,} {dataset.unit}s would be left out.{remedy} To probe the others alone, name each "
        "with --value."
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
    return hint if len(tally.values) > 2 and holds_numbers(tally.values) else ""


def why_nothing(dataset: Dataset, tallies: Tallies, refused: Mapping[str, Tally], wanted: Eligibility) -> str:
    if refused and (dataset.unit != "word" or refused.keys() <= set(dataset.numeric)):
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
    by_name = [name for name in dataset.on_request if wanted.kept(tallies.of(name), dataset)]
    if by_name:
        remedy += f" With --attribute you can probe {' or '.join(by_name)}."
    if dataset.removed:
        remedy += " --schema ud keeps more of the treebank's features."
    return (
        f"Nothing in {dataset.name} is eligible: no feature has two values with {wanted.minimum(dataset)} "
        f"{counted(dataset.unit)} in each of train, dev and test. {remedy}"
    )


def _eligible_now(dataset: Dataset, tallies: Tallies, wanted: Eligibility) -> str:
    names = [name for name in tallies.attributes if wanted.kept(tallies.of(name), dataset)]
    return f" Eligible as it is: {', '.join(names)}." if names else ""


def _why_removed(dataset: Dataset, asked: str) -> str:
    for name, reason in dataset.removed.items():
        if name.casefold() == asked.casefold():
            return f" The treebank marks {name}, but {reason}: use --schema ud."
    return ""
