"""Which attributes and values can be probed, and why the others cannot."""

import difflib
from collections.abc import Mapping

import numpy as np

from probing.corpus.corpus import SPLITS, Corpus, LabelledWords, Task
from probing.corpus.inspection import Count, Inspection, Size
from probing.corpus.tally import UNLABELLED, Tallies, Tally
from probing.errors import DimprobeError
from probing.settings import CorpusSettings

_MAX_LEFT_OUT_SHOWN = 60  # values per attribute; a MISC key can have thousands
_MAX_LISTED = 8


def build_tasks(corpus: Corpus, settings: CorpusSettings) -> list[Task]:
    """The examples of each named attribute, or else of every eligible feature."""
    tallies = Tallies(corpus)
    tasks, refused = [], {}
    for attribute in _chosen_attributes(corpus, tallies, settings):
        tally = tallies.of(attribute)
        if values := tally.kept(settings.min_types):
            tasks.append(_task(corpus, tallies, attribute, values))
        else:
            refused[attribute] = tally
    if settings.missing_attributes == "skip" or (tasks and not (settings.attributes and refused)):
        return tasks
    if shortfall := _missing_split(corpus):
        raise DimprobeError(shortfall, field="treebank")
    if settings.attributes:
        attribute, tally = next(iter(refused.items()))
        message = _why_refused(corpus, attribute, tally, settings) + _eligible_now(tallies, settings)
        raise DimprobeError(message, field="attributes")
    raise DimprobeError(_why_nothing(corpus, tallies, refused, settings), field="treebank")


def inspect_corpus(corpus: Corpus, settings: CorpusSettings) -> Inspection:
    """Count the named attributes, or else every feature. Nothing being eligible is a note, not an error."""
    tallies = Tallies(corpus)
    chosen = {name: tallies.of(name) for name in _chosen_attributes(corpus, tallies, settings)}
    sizes = _sizes(corpus)
    counts, eligible, left_out, notes = {}, {}, {}, list(corpus.notes)
    for attribute, tally in chosen.items():
        kept = tally.kept(settings.min_types)
        others = [row for row in _rows_by_tokens(tally) if tally.values[row] not in kept]
        if hidden := len(others[_MAX_LEFT_OUT_SHOWN:]):
            notes.append(f"{attribute} has {hidden:,} rarer values that are left out too, and not listed.")
        reasons = {
            tally.values[row]: _reason(tally, row, settings, sizes) for row in others[:_MAX_LEFT_OUT_SHOWN]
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
    if shortfall := _missing_split(corpus):
        notes.append(shortfall)
    elif settings.attributes:
        notes += [
            _why_refused(corpus, name, chosen[name], settings) for name in chosen if name not in eligible
        ]
    elif not eligible:
        notes.append(_why_nothing(corpus, tallies, chosen, settings))
    return Inspection(
        treebank=corpus.name,
        language=corpus.language,
        data_hash=corpus.digest,
        min_types=settings.min_types,
        splits=sizes,
        counts=counts,
        eligible=eligible,
        left_out=left_out,
        on_request=list(corpus.on_request),
        skipped=dict(corpus.skipped),
        notes=notes,
    )


def _features(corpus: Corpus, tallies: Tallies) -> list[str]:
    return [name for name in tallies.attributes if name not in corpus.on_request]


def _chosen_attributes(corpus: Corpus, tallies: Tallies, settings: CorpusSettings) -> list[str]:
    features = _features(corpus, tallies)
    if not settings.attributes:
        return features
    known = [*features, *corpus.on_request]
    by_folded = {name.casefold(): name for name in known}
    chosen = []
    for asked in settings.attributes:
        name = asked if asked in known else by_folded.get(asked.casefold())
        if name is not None:
            chosen.append(name)
        elif settings.missing_attributes == "fail":
            close = difflib.get_close_matches(asked.casefold(), by_folded, n=1)
            hint = _removal(corpus, asked) + (f" Did you mean {by_folded[close[0]]}?" if close else "")
            raise DimprobeError(
                f"{corpus.name} has no attribute {asked}.{hint} It has {', '.join(known) or 'none'}.",
                field="attributes",
            )
    return list(dict.fromkeys(chosen))


def _task(corpus: Corpus, tallies: Tallies, attribute: str, values: list[str]) -> Task:
    labels = tallies.labels(attribute, values)
    words = [np.flatnonzero((labels != UNLABELLED) & (corpus.split == split)) for split in range(len(SPLITS))]
    return Task(attribute, values, *(LabelledWords(numbers, labels[numbers]) for numbers in words))


def _sizes(corpus: Corpus) -> dict[str, Size]:
    words = {split: np.flatnonzero(corpus.split == number) for number, split in enumerate(SPLITS)}
    return {
        split: Size(sentences=len(np.unique(corpus.sentence_of(numbers))), words=len(numbers))
        for split, numbers in words.items()
        if len(numbers)
    }


def _counts(tally: Tally, row: int, sizes: Mapping[str, Size]) -> dict[str, Count]:
    return {
        split: Count(tokens=int(tally.tokens[row, column]), types=int(tally.types[row, column]))
        for column, split in enumerate(SPLITS)
        if split in sizes
    }


def _rows_by_tokens(tally: Tally) -> list[int]:
    """The values that occur, commonest first."""
    tokens = tally.tokens.sum(axis=1)
    return np.argsort(-tokens, kind="stable")[: np.count_nonzero(tokens)].tolist()


def _reason(tally: Tally, row: int, settings: CorpusSettings, sizes: Mapping[str, Size]) -> str:
    if absent := [split for split in SPLITS if split not in sizes]:
        return f"there is no {' or '.join(absent)} split"
    types = zip(SPLITS, tally.types[row], strict=True)
    short = [f"{split} has {number}" for split, number in types if number < settings.min_types]
    if short:
        return f"needs {settings.min_types} distinct forms in each split; {', '.join(short)}"
    return "the only value with enough forms, and a probe needs two"


def _missing_split(corpus: Corpus) -> str | None:
    absent = [split for number, split in enumerate(SPLITS) if not np.any(corpus.split == number)]
    if not absent:
        return None
    cause = f"{corpus.name} has no words in {' or '.join(absent)}, so no --min-types would do."
    if corpus.skipped:
        cause += (
            " Left out: " + ", ".join(f"{number:,} ({why})" for why, number in corpus.skipped.items()) + "."
        )
    if absent == ["train"]:
        return (
            f"{cause} Add a train file, give one of its files alone to have it split by sentence, or pool "
            "them with --split-by form."
        )
    return f"{cause} Give more sentences."


def _removal(corpus: Corpus, asked: str) -> str:
    for name, reason in corpus.removed.items():
        if name.casefold() == asked.casefold():
            return f" The treebank marks {name}, but {reason}: use --schema ud."
    return ""


def _why_refused(corpus: Corpus, attribute: str, tally: Tally, settings: CorpusSettings) -> str:
    fewest = tally.types.min(axis=1)
    rows = sorted(_rows_by_tokens(tally), key=lambda row: -fewest[row])[:_MAX_LISTED]
    listed = ", ".join(f"{tally.values[row]} {fewest[row]}" for row in rows)
    found = f"In its poorest split, each value has: {listed}." if rows else "No word that is kept has it."
    threshold = tally.workable_threshold()
    remedy = f"--min-types {threshold} would do." if threshold else "No --min-types would do."
    return (
        f"{attribute} cannot be probed in {corpus.name}: it needs two values with {settings.min_types} "
        f"distinct forms in each of train, dev and test. {found} {remedy}{_removal(corpus, attribute)}"
    )


def _eligible_now(tallies: Tallies, settings: CorpusSettings) -> str:
    names = [name for name in tallies.attributes if tallies.of(name).kept(settings.min_types)]
    return f" Eligible as it is: {', '.join(names)}." if names else ""


def _why_nothing(
    corpus: Corpus, tallies: Tallies, refused: Mapping[str, Tally], settings: CorpusSettings
) -> str:
    thresholds = {name: tally.workable_threshold() for name, tally in refused.items()}
    workable = sorted((name for name in thresholds if thresholds[name]), key=lambda name: -thresholds[name])
    if workable:
        listed = ", ".join(f"{name} at {thresholds[name]}" for name in workable[:_MAX_LISTED])
        remedy = f"--min-types {thresholds[workable[0]]} would do ({listed})."
    elif refused:
        remedy = f"No --min-types would do for any of its features: {', '.join(refused)}."
    else:
        remedy = "It marks no features, so no --min-types would do."
    by_name = [name for name in corpus.on_request if tallies.of(name).kept(settings.min_types)]
    if by_name:
        remedy += f" With --attribute you can probe {' or '.join(by_name)}."
    if corpus.removed:
        remedy += " --schema ud keeps more of the treebank's features."
    return (
        f"Nothing in {corpus.name} is eligible: no feature has two values with {settings.min_types} distinct "
        f"forms in each of train, dev and test. {remedy}"
    )
