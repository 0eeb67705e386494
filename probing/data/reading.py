"""From files to labelled words."""

from collections.abc import Iterable, Sequence

import numpy as np
import regex

from probing.data.conllu.blocks import read_blocks
from probing.data.conllu.tsv import DEFAULT_ATTRIBUTE, is_tsv, looks_like_conllu, read_tsv
from probing.data.conllu.words import Words
from probing.data.dataset import SPLITS, Dataset, Spans
from probing.data.labels.labelling import Labeller, label_words, words_for
from probing.data.lines import read_lines
from probing.data.sources import (
    Files,
    find_files,
    paths_of,
    source_notes,
    treebank_name,
)
from probing.data.splitting import Splitter
from probing.errors import DimprobeError, blaming
from probing.progress import Progress, no_progress

# Unlike those of `re`, these word characters include combining marks.
_WORD = regex.compile(r"\w+(?:['’.-]\w+)*|\S")


def read_dataset(
    treebank: str, files: Files, labeller: Labeller, splitter: Splitter, progress: Progress = no_progress
) -> Dataset:
    """Read, label and split every word. The words and sentences depend on the files alone."""
    words = words_for(labeller)
    reading = _Reading(files, words, progress)
    sizes = [reading.read_split(split) for split in files]
    labelling = label_words(words, labeller, reading.column())
    dataset = Dataset(
        name=treebank_name(treebank),
        language=labeller.language,
        digest=words.digest(),
        spans=Spans(words.forms, np.array(words.sentence_starts, dtype=np.int64)),
        packed_lemmas=words.lemmas,
        labels=labelling.labels,
        split=np.repeat(np.array([SPLITS.index(split) for split in files], dtype=np.int8), sizes),
        text_ids=words.sentence_ids,
        notes=(*source_notes(treebank, files), *reading.notes, *words.notes(), *labelling.notes),
        on_request=labelling.on_request,
        removed=labelling.removed,
    )
    return splitter.split(dataset, list(files)).without_spans(labelling.other_pos, "another part of speech")


class _Reading:
    """Reads a treebank's files, all in one format, into `words`."""

    def __init__(self, files: Files, words: Words, progress: Progress) -> None:
        self.notes: list[str] = []
        self._files, self._words, self._progress = files, words, progress
        self._done, self._total = 0, len(paths_of(files))
        self._headings: set[str] = set()
        formats = {is_tsv(path): path for path in paths_of(files)}
        if len(formats) > 1:
            raise DimprobeError(
                f"{formats[True]} is a two-column TSV but {formats[False]} is empty or CoNLL-U. Give every "
                "split in one format.",
                field="treebank",
            )
        self._is_tsv = True in formats

    def read_split(self, split: str) -> int:
        """Returns its number of words."""
        before = len(self._words.forms)
        for path in self._files[split]:
            if self._is_tsv:
                text = read_tsv(path)
                self._headings.update([text.attribute] if text.attribute else [])
                self.notes += text.notes
                self._words.add_labelled(text.sentences)
            else:
                for block in read_blocks(path):
                    self._words.add_block(block)
                    self._progress("reading", self._done, self._total)  # also the chance to cancel
            self._done += 1
            self._progress("reading", self._done, self._total)
        self._words.end_split(split)
        return len(self._words.forms) - before

    def column(self) -> str | None:
        """The attribute, if the files are TSV."""
        if len({heading.casefold() for heading in self._headings}) > 1:
            raise DimprobeError(
                f"The files' headers name different attributes: {', '.join(sorted(self._headings))}. Give "
                "every split the same header.",
                field="treebank",
            )
        return min(self._headings, default=DEFAULT_ATTRIBUTE) if self._is_tsv else None


def spans_of_texts(texts: Iterable[str | Sequence[str]]) -> Spans:
    """New text. A string is cut into words and punctuation marks; a list of words is taken as it is."""
    sentences = [_WORD.findall(text) if isinstance(text, str) else text for text in texts]
    for number, words in enumerate(sentences, 1):
        if not (
            isinstance(words, list | tuple | np.ndarray) and all(isinstance(word, str) for word in words)
        ):
            raise DimprobeError(f"Text {number} is {words!r:.40}. Give a string, or a list of its words.")
    return Spans.of_words(sentences)


def spans_in_file(location: str) -> Spans:
    """CoNLL-U's own words, or a text from each line."""
    with blaming("file"):
        files = find_files(location)
        if looks_like_conllu(paths_of(files)[0]):
            return read_dataset(location, files, Labeller(), Splitter()).spans
        return spans_of_texts(line for path in paths_of(files) for line in read_lines(path))
