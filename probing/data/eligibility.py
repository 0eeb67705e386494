"""The attributes and values that are probed, their examples, and why the rest are not."""

import difflib
from collections.abc import Mapping

import numpy as np

from probing.data.dataset import SPLITS, Corpus, LabelledWords, Task
from probing.data.tally import UNLABELLED, Tallies, Tally
from probing.errors import DimprobeError
from probing.schema.probe_request import CorpusSettings


def build_tasks(corpus: Corpus, settings: CorpusSettings) -> list[Task]:
    """The examples of each named attribute, or else of every eligible feature."""
    tallies = Tallies(corpus)
    tasks, refused = [], {}
    for attribute in chosen_attributes(corpus, tallies, settings):
        tally = tallies.of(attribute)
        if values := tally.kept(settings.min_types):
            tasks.append(_task(corpus, tallies, attribute, values))
        else:
            refused[attribute] = tally
    if settings.missing_attributes == "skip" or (tasks and not (settings.attributes and refused)):
        return tasks
    if shortfall := missing_split(corpus):
        raise DimprobeError(shortfall, field="treebank")
    if settings.attributes:
        attribute, tally = next(iter(refused.items()))
        message = why_refused(corpus, attribute, tally, settings) + eligible_now(tallies, settings)
        raise DimprobeError(message, field="attributes")
    raise DimprobeError(why_nothing(corpus, tallies, refused, settings), field="treebank")


def _features(corpus: Corpus, tallies: Tallies) -> list[str]:
    return [name for name in tallies.attributes if name not in corpus.on_request]


def chosen_attributes(corpus: Corpus, tallies: Tallies, settings: CorpusSettings) -> list[str]:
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
            hint = why_removed(corpus, asked) + (f" Did you mean {by_folded[close[0]]}?" if close else "")
            raise DimprobeError(
                f"{corpus.name} has no attribute {asked}.{hint} It has {', '.join(known) or 'none'}.",
                field="attributes",
            )
    return list(dict.fromkeys(chosen))


def _task(corpus: Corpus, tallies: Tallies, attribute: str, values: list[str]) -> Task:
    labels = tallies.labels(attribute, values)
    words = [np.flatnonzero((labels != UNLABELLED) & (corpus.split == split)) for split in range(len(SPLITS))]
    return Task(attribute, values, *(LabelledWords(numbers, labels[numbers]) for numbers in words))


_MAX_LISTED = 8


def missing_split(corpus: Corpus) -> str | None:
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


def why_refused(corpus: Corpus, attribute: str, tally: Tally, settings: CorpusSettings) -> str:
    fewest = tally.types.min(axis=1)
    rows = sorted(tally.rows_by_tokens(), key=lambda row: -fewest[row])[:_MAX_LISTED]
    listed = ", ".join(f"{tally.values[row]} {fewest[row]}" for row in rows)
    found = f"In its poorest split, each value has: {listed}." if rows else "No word that is kept has it."
    threshold = tally.workable_threshold()
    remedy = f"--min-types {threshold} would do." if threshold else "No --min-types would do."
    return (
        f"{attribute} cannot be probed in {corpus.name}: it needs two values with {settings.min_types} "
        f"distinct forms in each of train, dev and test. {found} {remedy}{why_removed(corpus, attribute)}"
    )


def why_nothing(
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


def eligible_now(tallies: Tallies, settings: CorpusSettings) -> str:
    names = [name for name in tallies.attributes if tallies.of(name).kept(settings.min_types)]
    return f" Eligible as it is: {', '.join(names)}." if names else ""


def why_removed(corpus: Corpus, asked: str) -> str:
    for name, reason in corpus.removed.items():
        if name.casefold() == asked.casefold():
            return f" The treebank marks {name}, but {reason}: use --schema ud."
    return ""
