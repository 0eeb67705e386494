"""The attributes and values that a request probes, and their examples."""

import difflib

import numpy as np

from probing.corpus.corpus import SPLITS, Corpus, LabelledWords, Task
from probing.corpus.refusals import eligible_now, missing_split, why_nothing, why_refused, why_removed
from probing.corpus.tally import UNLABELLED, Tallies
from probing.errors import DimprobeError
from probing.settings import CorpusSettings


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
