"""From files to examples: labelled ones to probe, and new text for a fitted probe."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import regex
from PIL import Image

from probing.data.conllu import is_conllu, looks_like_conllu, read_blocks
from probing.data.dataset import OTHER_POS, SPLITS, Dataset
from probing.data.eligibility import Eligibility
from probing.data.inputs import Inputs, Spans, Text, conversation_in, holds_messages
from probing.data.labels import Labeller, label_words, words_for
from probing.data.languages import language_code
from probing.data.lines import read_lines
from probing.data.media import Media
from probing.data.sources import Files, dataset_name, find_files, paths_of, source_notes, suffix_of
from probing.data.splitting import Splitter, without_hidden_test, without_leaks
from probing.data.tables.assembly import dataset_of_tables
from probing.data.tables.files import table_of_files, tables_of_media
from probing.data.tables.formats import TABLE_SUFFIXES, Tables, read_table
from probing.data.tables.layouts import JOINED, tables_by_name
from probing.data.tables.roles import Choices, TextColumns
from probing.data.tables.table import Table, are_sequences
from probing.errors import DimprobeError, blaming, dataset_error
from probing.progress import Progress, no_progress
from probing.schema.fields import Unit
from probing.schema.probe_request import CorpusSettings


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading makes millions of rows and no cycles. The collector would search them again and again for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read_dataset(
    location: str,
    files: Files,
    labeller: Labeller,
    splitter: Splitter,
    progress: Progress = no_progress,
    choices: Choices = Choices(),  # noqa: B008 (frozen)
) -> Dataset:
    """Read, label and split every example. The spans and texts depend on the files alone."""
    formats = {holds_conllu(path): path for path in paths_of(files)}
    if len(formats) > 1:
        raise dataset_error(
            f"{formats[False]} is a table but {formats[True]} is empty or CoNLL-U. Give every split in one format."
        )
    name, notes = dataset_name(location), source_notes(location, files)
    if True in formats:
        _refuse_columns(name, choices)
        dataset = _read_treebank(name, files, labeller, splitter, progress)
    else:
        dataset = split_tables(name, read_table_files(files, choices, progress), labeller, splitter, choices)
    return replace(dataset, notes=(*notes, *dataset.notes))


def holds_conllu(path: Path) -> bool:
    return suffix_of(path) not in TABLE_SUFFIXES and is_conllu(path)


def split_tables(
    name: str, tables: Tables, labeller: Labeller, splitter: Splitter, choices: Choices
) -> Dataset:
    if labeller.pos:
        raise DimprobeError("A table marks no parts of speech. Leave out --pos.", field="pos")
    dataset = without_hidden_test(dataset_of_tables(name, tables, choices))
    dataset = replace(dataset, language=labeller.language)
    if splitter.deals_types:
        return splitter.split(dataset)
    # Drawn splits keep copies together, unless the groups are others or the examples are running words.
    if dataset.group_column or dataset.unit == "word":
        return without_leaks(splitter.split(dataset))
    return splitter.split(without_leaks(dataset))


def read_table_files(files: Files, choices: Choices, progress: Progress) -> Tables:
    tables: Tables = {split: [] for split in files}
    pairs = [(split, path) for split, paths in files.items() for path in paths]
    for done, (split, path) in enumerate(pairs, 1):
        tables[split].append(read_table(path, choices.headings()))
        progress("reading", done, len(pairs))
    return tables


def _refuse_columns(name: str, choices: Choices) -> None:
    if choices.label_type == "number":
        raise DimprobeError(
            f"{name} is CoNLL-U, whose labels are classes. Give numbers in a table, with a row for each word.",
            field="label_type",
        )
    for field in ("text_column", "label_columns", "group_column", "split_column", "entities"):
        if getattr(choices, field):
            raise DimprobeError(
                f"{name} is CoNLL-U, and {field} is for tables. Leave it out, and choose labels with --attribute.",
                field=field,
            )


def _read_treebank(
    name: str, files: Files, labeller: Labeller, splitter: Splitter, progress: Progress
) -> Dataset:
    words, ends, done, total = words_for(labeller), [0], 0, len(paths_of(files))
    for split, paths in files.items():
        for path in paths:
            for block in read_blocks(path):
                words.add_block(block)
                progress("reading", done, total)  # also the chance to cancel
            done += 1
            progress("reading", done, total)
        words.end_split(split)
        ends.append(len(words.forms))
    labelling = label_words(words, labeller)
    dataset = Dataset(
        name=name,
        language=labeller.language,
        digest=words.digest(),
        spans=Spans(words.forms, np.array(words.sentence_starts, dtype=np.int64)),
        packed_lemmas=words.lemmas,
        labels=labelling.labels,
        split=np.repeat(np.array([SPLITS.index(split) for split in files], dtype=np.int8), np.diff(ends)),
        text_ids=words.sentence_ids,
        notes=(*words.notes(), *labelling.notes),
        on_request=labelling.on_request,
        removed=labelling.removed,
    )
    return splitter.split(dataset).without_spans(labelling.other_pos, OTHER_POS)


WHOLE_FILES = ("picture", "recording")
# A word or a punctuation mark. Unlike that of `re`, this module's \w includes combining marks.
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
        return spans_in_tables(
            {"train": [Table("The list", columns, range(1, len(texts) + 1))]}, unit
        ).as_texts()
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
    if unit != "word":
        return Spans.of_whole_texts([text if isinstance(text, Text) else " ".join(text) for text in texts])
    cut = list if are_sequences(texts) else _WORD.findall  # The words of a protein are its residues.
    return Spans.of_words(cut(str(text)) if isinstance(text, Text) else text for text in texts)


def inputs_in_list(items: Iterable[Any], unit: Unit) -> Inputs:
    """A Python caller's texts; or Pillow's images, or the paths of pictures or recordings."""
    items = list(items)
    if items and (unit in WHOLE_FILES or isinstance(items[0], Path | Image.Image)):
        return spans_in_tables({"train": [table_of_files("The list", items)]}, "picture")
    return spans_of_texts(items, unit)


def spans_in_tables(
    tables: Tables, unit: Unit, text_column: TextColumns = None, usual: str | None = None
) -> Inputs:
    """New text in a table, which needs no labels. `usual` is the heading of the texts that were probed."""
    first = next(iter(tables.values()))[0]
    if not text_column and usual:
        parts = [usual] if usual in first.columns else usual.split(JOINED)
        text_column = parts if first.columns.keys() >= set(parts) else None
    dataset = dataset_of_tables(
        "",
        tables,
        Choices(text_column, spans=unit == "span", prefers_text=lambda: unit not in WHOLE_FILES),
        labelled=False,
    )
    if unit == "span" and dataset.unit == "word":
        dataset = dataset_of_tables("", tables, Choices(text_column, entities=True))
    if dataset.unit == unit or (isinstance(dataset.spans, Media) and unit != "span"):
        return dataset.spans
    if isinstance(dataset.spans, Media):
        raise DimprobeError(
            f"This probe is of spans, and {first.source} has no start and end. Add them.", field="file"
        )
    if unit == "span":
        raise DimprobeError(
            f"This probe is of spans, and {first.source} marks none. {_MARK_SPANS}", field="file"
        )
    return spans_of_texts(dataset.spans.as_texts().texts(), unit)


def spans_in_file(location: str, unit: Unit, text_column: TextColumns, usual: str | None) -> Inputs:
    """New text from CoNLL-U, from a table, or from each line of plain text; or pictures or recordings."""
    with blaming("file"):
        if tables := tables_of_media(location):
            return spans_in_tables(tables, unit)
        files = find_files(location)
        first = paths_of(files)[0]
        if not (text_column or suffix_of(first) in {*TABLE_SUFFIXES, "tsv"} or looks_like_conllu(first)):
            return spans_of_texts((line for path in paths_of(files) for line in read_lines(path)), unit)
        if not holds_conllu(first):
            headings = Choices(text_column or usual)
            return spans_in_tables(read_table_files(files, headings, no_progress), unit, text_column, usual)
        words = read_dataset(location, files, Labeller(), Splitter()).spans.as_texts()
        return words if unit == "word" else spans_of_texts(words.by_text(), unit)


def labeller_of(request: CorpusSettings, files: Files) -> Labeller:
    language = language_code(request.language, paths_of(files))
    return Labeller(request.label_schema, language, request.attributes, request.pos)


def eligibility_of(request: CorpusSettings) -> Eligibility:
    return Eligibility(**request.model_dump(include={each.name for each in fields(Eligibility)}))


def data_of(request: CorpusSettings, progress: Progress = no_progress) -> tuple[Files, Tables | None]:
    """The files of the request's dataset; or its tables, if it is a folder whose names give the labels."""
    if not (request.label_columns or request.dev_file or request.test_file) and (
        tables := tables_by_name(request.dataset)
    ):
        return {}, tables
    return find_files(request.dataset, request.dev_file, request.test_file, progress), None


def dataset_of(
    request: CorpusSettings,
    files: Files,
    tables: Tables | None = None,
    progress: Progress = no_progress,
    prefers_text: Callable[[], bool] = lambda: True,
) -> Dataset:
    """The request's dataset, read from its files or from `tables` in memory."""
    labeller, splitter = labeller_of(request, files), Splitter(request.split_by, request.seed)
    choices = Choices(
        **request.model_dump(include={each.name for each in fields(Choices)}), prefers_text=prefers_text
    )
    if tables:
        return split_tables(dataset_name(request.dataset), tables, labeller, splitter, choices)
    return read_dataset(request.dataset, files, labeller, splitter, progress, choices)
