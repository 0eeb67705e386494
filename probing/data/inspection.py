"""What a dataset offers to probe: the document that `inspect` prints."""

from collections.abc import Mapping

import numpy as np

from probing.data.dataset import SPLITS, Dataset
from probing.data.eligibility import (
    Eligibility,
    chosen_attributes,
    counted,
    missing_split,
    why_nothing,
    why_refused,
)
from probing.data.values import RangeTally, Tallies, Tally
from probing.schema.fields import Record, Unit


class Occurrences(Record):
    tokens: int
    types: int
    """Distinct forms, case-sensitive."""


class Size(Record):
    sentences: int
    words: int


class Inspection(Record):
    """What a dataset offers to probe, and why the rest is left out."""

    dataset: str

    language: str | None
    data_hash: str
    unit: Unit = "word"
    """What "words" and "tokens" count: words, spans or whole texts."""
    min_types: int
    """The distinct examples that a value needs in each split."""
    splits: dict[str, Size]
    counts: dict[str, dict[str, dict[str, Occurrences]]]
    """By attribute, value and split, for the splits that exist."""
    eligible: dict[str, list[str]]
    """The values that a probe would keep, by attribute."""
    left_out: dict[str, dict[str, str]]
    """The reason for every other value in `counts`, by attribute."""
    on_request: list[str]
    """Attributes that are counted and probed only when named."""
    skipped: dict[str, int]
    """Words left out, by reason."""
    notes: list[str]
    numeric: list[str] = []
    """Attributes that are probed as numbers. Their "values" here are ranges, which are kept all together."""


_MAX_LEFT_OUT_SHOWN = 60  # values per attribute; a MISC key can have thousands


def inspect_dataset(dataset: Dataset, wanted: Eligibility) -> Inspection:
    """Counts the named attributes, or else every feature. Nothing being eligible is a note, not an error."""
    tallies = Tallies(dataset, wanted.values)
    chosen = {name: tallies.of(name) for name in chosen_attributes(dataset, tallies, wanted)}
    sizes, minimum = _sizes(dataset), wanted.minimum(dataset)
    counts, eligible, left_out, notes = {}, {}, {}, [*dataset.notes, *dataset.warnings]
    for attribute, tally in chosen.items():
        kept = wanted.kept(tally, dataset)
        others = [row for row in tally.rows_by_tokens() if tally.values[row] not in kept]
        if hidden := len(others[_MAX_LEFT_OUT_SHOWN:]):
            notes.append(f"{attribute} has {hidden:,} rarer values that are left out too, and not listed.")
        reasons = {
            tally.values[row]: _reason(tally, row, minimum, dataset.unit, sizes)
            for row in others[:_MAX_LEFT_OUT_SHOWN]
        }
        shown = {*kept, *reasons}
        if shown:
            counts[attribute] = {
                value: _counts(tally, row, sizes) for row, value in enumerate(tally.values) if value in shown
            }
        if kept:
            eligible[attribute] = kept
        if reasons:
            left_out[attribute] = dict(sorted(reasons.items()))
    notes += [
        f"{name} is probed as a number. Its ranges are for keeping splits and folds in proportion."
        for name in eligible
        if name in dataset.numeric
    ]
    if shortfall := missing_split(dataset):
        notes.append(shortfall)
    elif wanted.attributes:
        notes += [why_refused(dataset, name, chosen[name], wanted) for name in chosen if name not in eligible]
    elif not eligible:
        notes.append(why_nothing(dataset, tallies, chosen, wanted))
    return Inspection(
        dataset=dataset.name,
        language=dataset.language,
        data_hash=dataset.digest,
        unit=dataset.unit,
        min_types=minimum,
        splits=sizes,
        counts=counts,
        eligible=eligible,
        left_out=left_out,
        on_request=list(dataset.on_request),
        skipped=dict(dataset.skipped),
        notes=notes,
        numeric=[name for name in chosen if name in dataset.numeric],
    )


def _sizes(dataset: Dataset) -> dict[str, Size]:
    words = {split: np.flatnonzero(dataset.split == number) for number, split in enumerate(SPLITS)}
    return {
        split: Size(sentences=len(np.unique(dataset.spans.input_of(numbers))), words=len(numbers))
        for split, numbers in words.items()
        if len(numbers)
    }


def _counts(tally: Tally, row: int, sizes: Mapping[str, Size]) -> dict[str, Occurrences]:
    return {
        split: Occurrences(tokens=int(tally.tokens[row, column]), types=int(tally.types[row, column]))
        for column, split in enumerate(SPLITS)
        if split in sizes
    }


def _reason(tally: Tally, row: int, minimum: int, unit: Unit, sizes: Mapping[str, Size]) -> str:
    if absent := [split for split in SPLITS if split not in sizes]:
        return f"there is no {' or '.join(absent)} split"
    if isinstance(tally, RangeTally):
        return (
            f"too few {counted(unit)} have a number" if len(tally.values) > 1 else "the numbers do not vary"
        )
    types = zip(SPLITS, tally.types[row], strict=True)
    short = [f"{split} has {number}" for split, number in types if number < minimum]
    if short:
        return f"needs {minimum} {counted(unit)} in each split; {', '.join(short)}"
    if unit != "word" and tally.kept(minimum):
        return "too many of the other values are rare"
    return f"the only value with enough {counted(unit).removeprefix('distinct ')}, and a probe needs two"
