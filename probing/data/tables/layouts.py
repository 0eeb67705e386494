"""Tables from the other layouts in which sets are published.

Their labels may be the names of files or folders, or lie in a file beside the texts. Their text may be in two columns,
or be a question with a matching and a non-matching answer.
"""

import operator
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from probing.data.conllu import looks_like_conllu
from probing.data.dataset import SPLITS
from probing.data.inputs import PAIR, REPLY
from probing.data.lines import read_lines, read_text
from probing.data.sources import data_files, folder_at, name_without_split, split_in, split_named, suffix_of
from probing.data.tables.files import tables_of_media
from probing.data.tables.formats import Tables, read_table, reshaped
from probing.data.tables.roles import Choices, find_roles, holds_text
from probing.data.tables.table import (
    LABEL_HEADINGS,
    TEXT_HEADINGS,
    Rows,
    Table,
    are_sequences,
    as_text,
    heading_key,
    sample_of,
)
from probing.errors import DimprobeError, dataset_error

JOINED = " + "
"""Between the headings of text columns that were joined."""
_ANSWERS = {"answer_matching_behavior": "matching", "answer_not_matching_behavior": "not matching"}
_SHARD = re.compile(r"\d+-of-\d+")


def named_files(location: str) -> list[Path]:
    """A folder's data files, if their names or their folders' names could be labels. None is read."""
    if not (folder := folder_at(location)):
        return []
    if paths := data_files(folder):
        names = {name_without_split(path) for path in paths}
        return paths if len(names) > 1 and not any(_SHARD.search(name) for name in names) else []
    by_class = [paths for each in _class_folders(folder) if (paths := data_files(each))]
    return [path for paths in by_class for path in paths] if len(by_class) > 1 else []


def _class_folders(folder: Path) -> list[Path]:
    """Those in the folder itself, or in its folders for splits."""
    subfolders = sorted(each for each in folder.glob("[!._]*") if each.is_dir())
    return [each for own in subfolders for each in (_class_folders(own) if split_named(own.name) else [own])]


def tables_by_name(location: str) -> Tables | None:
    """The tables of a folder whose files have no labels of their own, or None for any other dataset."""
    if media := tables_of_media(location):
        return media
    paths, folder = named_files(location), folder_at(location)
    if not (paths and folder) or looks_like_conllu(paths[0]):
        return None
    by_split = {split: [path for path in paths if split_in(folder, path) == split] for split in SPLITS}
    files = {split: own for split, own in by_split.items() if own}
    if len(files) < 2:
        files = {"train": paths}
    if all(map(_are_parallel, files.values())):
        return {split: [_side_by_side(own)] for split, own in files.items()}

    in_folders = not data_files(folder)
    tables = {path: _read_unlabelled(path, whole=in_folders) for own in files.values() for path in own}
    if all(map(_has_labels, tables.values())):
        return None

    def labelled(path: Path) -> Table:
        parts = path.relative_to(folder).parts
        value = (
            next(part for part in parts if not split_named(part)) if in_folders else name_without_split(path)
        )
        # A column such as `category` would compete for the label.
        columns = {
            name: cells
            for name, cells in tables[path].columns.items()
            if heading_key(name) not in LABEL_HEADINGS
        }
        return replace(
            tables[path], columns=columns | {"label": [value] * len(tables[path])}, has_header=True
        )

    return {split: list(map(labelled, own)) for split, own in files.items()}


def _read_unlabelled(path: Path, *, whole: bool) -> Table:
    """A text file is one text if it is to be read `whole`, and otherwise has one on each line."""
    if suffix_of(path) == "txt":
        lines = [read_text(path).strip()] if whole else list(read_lines(path))
        if whole or not ("" in lines[:-1] or "\t" in "".join(lines)):
            return Table(str(path), {"text": lines}, range(1, len(lines) + 1), "line")
    return read_table(path, ())


def _has_labels(table: Table) -> bool:
    try:
        roles = find_roles(Rows([table]), Choices(), labelled=True)
    except DimprobeError as error:
        return "could have" in str(error)  # It has several columns to choose from.
    return all(any(cell not in (None, "") for cell in table.columns[each]) for each in roles.labels)


def _are_parallel(paths: list[Path]) -> bool:
    """Whether these are a file of texts and a file of their labels."""
    return sorted(map(_holds_labels, paths)) == [False, True] and {*map(suffix_of, paths)} == {"txt"}


def _holds_labels(path: Path) -> bool:
    return "label" in path.name.lower()


def _side_by_side(paths: list[Path]) -> Table:
    first, second = sorted(paths, key=_holds_labels)
    texts, labels = list(read_lines(first)), list(read_lines(second))
    if len(texts) != len(labels):
        raise dataset_error(
            f"{first} has {len(texts):,} lines, and {second} has {len(labels):,}. Give a label for each text."
        )
    return Table(str(first), {"text": texts, "label": labels}, range(1, len(texts) + 1), "line")


def with_one_text(tables: Tables, choices: Choices) -> tuple[Tables, Choices]:
    """The tables with each example's text in one column, and the choices that then apply."""
    rows = Rows.of(tables)
    if len(choices.text_columns) > 1:
        headings = [rows.find(name, "text_column") for name in choices.text_columns]
        tables = reshaped(tables, partial(_joined, headings=headings))
        return tables, replace(choices, text_column=JOINED.join(headings))
    if {"question", *_ANSWERS} <= set(rows.headings) and not (choices.text_column or choices.label_columns):
        return reshaped(tables, _row_for_each_answer), choices
    if (heading := _sequences(rows, choices)) is not None:
        tables = reshaped(tables, partial(_with_residues, heading=heading))
        return tables, replace(choices, text_column=heading)
    return tables, choices


def _joined(table: Table, headings: list[str]) -> Table:
    """The last column is the second part of a pair. Any before it are lines of the first."""
    cells = zip(*(map(as_text, Rows([table])[heading]) for heading in headings), strict=True)
    texts = ["\n".join(firsts) + PAIR + last for *firsts, last in cells]
    others = {name: column for name, column in table.columns.items() if name not in headings}
    return replace(table, columns={JOINED.join(headings): texts, **others})


def _row_for_each_answer(table: Table) -> Table:
    rows = [
        (as_text(record["question"]) + REPLY + as_text(record[heading]).strip(), label, number)
        for record, number in zip(table.records(), table.numbers, strict=True)
        for heading, label in _ANSWERS.items()
    ]
    texts, labels, numbers = map(list, zip(*rows, strict=True))
    return Table(table.source, {"text": texts, "label": labels}, numbers, table.counted_in)


def _sequences(rows: Rows, choices: Choices) -> str | None:
    """The heading of the sequences of proteins or of DNA, if those are the table's texts."""
    named = [rows.find(name, "text_column") for name in choices.text_columns]
    found = [each for each in named or rows.headings if are_sequences(rows.wherever(each))]
    if not found or (not named and any(holds_text(rows, each) for each in rows.headed(TEXT_HEADINGS))):
        return None
    # A string of labels may look like a sequence, but has fewer letters.
    return max(found, key=lambda each: len(set("".join(map(str, sample_of(rows.wherever(each)))))))


def _with_residues(table: Table, heading: str) -> Table:
    """If a column has a label for each letter of the sequences, the table with both as lists."""
    lengths = [len(as_text(cell)) for cell in table.columns[heading]]

    def runs_along(cells: list[Any]) -> bool:
        sizes = (len(cell) if isinstance(cell, str | list) else None for cell in cells)
        return 2 * sum(map(operator.eq, sizes, lengths)) > len(cells)

    lists = {
        name: [list(cell or "") for cell in cells]
        for name, cells in table.columns.items()
        if runs_along(cells)
    }
    return replace(table, columns=table.columns | lists) if len(lists) > 1 else table
