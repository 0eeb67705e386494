"""Treebanks as a tagger sees them: syntactic words with UD's own labels."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from probing.corpus import reader
from probing.corpus.languages import language_code
from probing.corpus.schemas import is_converted
from probing.corpus.sources import find_files
from probing.corpus.text import fault
from probing.corpus.words import NO_VALUE
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.settings import CorpusSettings
from probing.tagger.vocabulary import UPOS, Bundle, Sentence


@dataclass(frozen=True)
class Treebank:
    language: str | None
    splits: dict[str, list[Sentence]]
    """Those that exist and have labels, in the order train, dev, test."""
    notes: list[str]


@contextmanager
def blaming(field: str, instead_of: tuple[str, ...] = ("treebank",)) -> Iterator[None]:
    """Make the errors of code that probes share name this request's field."""
    try:
        yield
    except DimprobeError as error:
        error.field = field if error.field in instead_of else error.field
        raise


def read_treebank(treebank: str, language: str | None, progress: Progress, *, field: str) -> Treebank:
    splits: dict[str, list[Sentence]] = {}
    unlabelled = 0
    with blaming(field):
        files = find_files(CorpusSettings(treebank=treebank), progress)
        for done, (split, paths) in enumerate(files.items()):
            progress("reading", done, len(files))
            sentences = [_labelled(path, parsed) for path in paths for parsed in reader.read_sentences(path)]
            if labelled := [sentence for sentence in sentences if any(sentence.bundles)]:
                splits[split] = labelled
            unlabelled += len(sentences) - len(labelled)
    if not splits:
        raise DimprobeError(
            f"No word of {treebank} has a UPOS or a feature. Give a treebank with labels.", field=field
        )
    notes = (
        [f"Sentences of the {field} with no label at all were left out: {unlabelled:,}."]
        if unlabelled
        else []
    )
    return Treebank(
        language_code(language, [path for paths in files.values() for path in paths]), splits, notes
    )


def word_rows(sentence: reader.Sentence) -> list[reader.Row]:
    """The rows that carry labels: neither multiword ranges nor empty nodes."""
    return [row for row in sentence.rows if row[reader.ID].isdigit()]


def _labelled(path: Path, sentence: reader.Sentence) -> Sentence:
    rows = word_rows(sentence)
    for row in rows:
        if is_converted(row[reader.FEATS]):
            raise fault(
                path,
                sentence.line + sentence.rows.index(row),
                f"FEATS is {row[reader.FEATS][:80]!r}, but a tagger learns UD's Name=Value pairs. Give the "
                "treebank as it was before its conversion to UniMorph.",
            )
    return Sentence(
        [row[reader.FORM] for row in rows], [_bundle(row[reader.UPOS], row[reader.FEATS]) for row in rows]
    )


@lru_cache(maxsize=1 << 14)
def _bundle(upos: str, feats: str) -> Bundle:
    """A feature with several values, such as PronType=Int,Rel, has that list as its one value."""
    values = defaultdict(set)
    if upos != NO_VALUE:
        values[UPOS].add(upos)
    if feats != NO_VALUE:
        for name, _, listed in (feature.partition("=") for feature in feats.split("|")):
            values[name].update(listed.split(","))
    return {
        name: ",".join(sorted(found, key=lambda value: (value.lower(), value)))
        for name, found in values.items()
    }
