"""Text without labels, as the kind of example that a probe was fitted on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import regex

from probing.data.conllu.syntax import looks_like_conllu
from probing.data.conversations import Text, conversation_in, holds_messages
from probing.data.folders import suffix_of
from probing.data.inputs import Spans
from probing.data.labels.labelling import Labeller
from probing.data.lines import read_lines
from probing.data.reading import holds_conllu, read_dataset, read_table_files
from probing.data.sources import find_files, paths_of
from probing.data.splitting import Splitter
from probing.data.tables.assembly import dataset_of_tables
from probing.data.tables.formats import TABLE_SUFFIXES, Tables
from probing.data.tables.roles import Choices
from probing.data.tables.table import Table
from probing.errors import DimprobeError, blaming
from probing.progress import no_progress
from probing.schema.fields import Unit

# Unlike those of `re`, these word characters include combining marks.
_WORD = regex.compile(r"\w+(?:['’.-]\w+)*|\S")
_MARK_SPANS = (
    "Give a table with BIO tags or with text, start and end; in Python, also (text, start, end) for each."
)


def spans_of_texts(texts: Iterable[Any], unit: Unit = "word") -> Spans:
    """New text, as examples of this kind. For words a string is cut up, and a list is taken as it is."""
    texts = list(texts)
    if unit == "span":
        for number, text in enumerate(texts, 1):
            if not isinstance(text, list | tuple) or len(text) != 3 or isinstance(text[1], str):
                raise DimprobeError(f"This probe is of spans, and text {number} marks none. {_MARK_SPANS}")
        columns = {name: [text[at] for text in texts] for at, name in enumerate(("text", "start", "end"))}
        return spans_in_tables({"train": [Table("The list", columns, range(1, len(texts) + 1))]}, unit)
    for number, text in enumerate(texts, 1):
        if unit == "text" and not isinstance(text, Text) and holds_messages(text):
            try:
                texts[number - 1] = conversation_in(text)
            except DimprobeError as error:
                raise DimprobeError(f"Text {number}: {error}") from None
            continue
        is_words = isinstance(text, list | tuple | np.ndarray) and all(isinstance(word, str) for word in text)
        if not (isinstance(text, Text) or is_words):
            raise DimprobeError(
                f"Text {number} is {text!r:.40}. Give a string, or a list of its words or messages."
            )
    if unit == "text":
        return Spans.of_whole_texts([text if isinstance(text, Text) else " ".join(text) for text in texts])
    return Spans.of_words(_WORD.findall(str(text)) if isinstance(text, Text) else text for text in texts)


def spans_in_tables(
    tables: Tables, unit: Unit, text_column: str | None = None, usual: str | None = None
) -> Spans:
    """New text in a table, which needs no labels. `usual` is the heading of the texts that were probed."""
    first = next(iter(tables.values()))[0]
    text_column = text_column or (usual if usual in first.columns else None)
    dataset = dataset_of_tables("", tables, Choices(text_column, spans=unit == "span"), labelled=False)
    if unit == "span" and dataset.unit == "word":
        dataset = dataset_of_tables("", tables, Choices(text_column, entities=True))
    if dataset.unit == unit:
        return dataset.spans
    if unit == "span":
        raise DimprobeError(
            f"This probe is of spans, and {first.source} marks none. {_MARK_SPANS}", field="file"
        )
    return spans_of_texts(dataset.spans.texts(), unit)


def spans_in_file(location: str, unit: Unit, text_column: str | None, usual: str | None) -> Spans:
    """New text from CoNLL-U, from a table, or from each line of plain text."""
    with blaming("file"):
        files = find_files(location)
        first = paths_of(files)[0]
        if not (text_column or suffix_of(first) in {*TABLE_SUFFIXES, "tsv"} or looks_like_conllu(first)):
            return spans_of_texts((line for path in paths_of(files) for line in read_lines(path)), unit)
        if not holds_conllu(first):
            headings = Choices(text_column or usual)
            return spans_in_tables(read_table_files(files, headings, no_progress), unit, text_column, usual)
        words = read_dataset(location, files, Labeller(), Splitter()).spans
        return words if unit == "word" else spans_of_texts(words.by_text(), unit)
