"""From files to labelled examples."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from probing.data.conllu.blocks import read_blocks
from probing.data.conllu.syntax import is_conllu
from probing.data.dataset import SPLITS, Dataset
from probing.data.folders import Files, suffix_of
from probing.data.inputs import Spans
from probing.data.labels.labelling import Labeller, label_words, words_for
from probing.data.sources import dataset_name, paths_of, source_notes
from probing.data.splitting import Splitter, leaks, without_hidden_test
from probing.data.tables.assembly import dataset_of_tables
from probing.data.tables.formats import TABLE_SUFFIXES, Tables, read_table
from probing.data.tables.roles import Choices
from probing.errors import DimprobeError, dataset_error
from probing.progress import Progress, no_progress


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
    dataset = splitter.split(replace(dataset, language=labeller.language))
    if splitter.deals_types:
        return dataset
    if dataset.unit != "word":
        return replace(dataset, warnings=(*dataset.warnings, *leaks(dataset)))
    # Running text repeats its short sentences, and a list of words has none.
    return dataset.noting(*leaks(dataset)) if len(dataset.spans) > dataset.spans.input_count else dataset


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
    return splitter.split(dataset).without_spans(labelling.other_pos, "another part of speech")
