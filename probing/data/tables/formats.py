"""A table from each kind of file, and from data in memory. Heavy readers are imported on first use."""

import ast
import csv
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from probing.data.dataset import SPLITS
from probing.data.inputs import holds_messages
from probing.data.lines import (
    MAX_FILE_BYTES,
    MAX_FILE_LINES,
    MAX_LINE_CHARACTERS,
    fault,
    read_lines,
    read_pieces,
    read_text,
    text_size,
)
from probing.data.sources import split_named, suffix_of
from probing.data.tables.roles import STARTS
from probing.data.tables.table import (
    LABEL_HEADINGS,
    TEXT_HEADINGS,
    WORD_HEADINGS,
    NumberedRow,
    Rows,
    Table,
    as_text,
    check_width,
    heading_key,
    is_prose,
    table_of_grid,
)
from probing.errors import DimprobeError, dataset_error

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_SAMPLED_LINES = 300
_EMPTY_QUOTES_AS_WORD = re.compile(r'\n""\t[^"\n]')

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


def read_delimited(path: Path, named: Collection[str], *, as_saved: bool = False) -> Table:
    """A table from CSV or TSV. A line break in a cell becomes a line feed, unless it is kept `as_saved`."""
    pieces = [read_text(path)] if as_saved else list(read_pieces(path))
    filled = (line for line in _lines(pieces) if line.strip() and not line.startswith("# "))
    sample = list(islice(filled, _SAMPLED_LINES))
    separator = _separator(path, sample)
    if separator == " ":
        rows = _spaced_rows(pieces, _usual_width(_split(sample, " "))[0])
    elif separator == "\t":
        rows = _tabbed_rows(path, pieces, _is_padded(sample, separator))
    else:
        rows = _quoted_rows(path, pieces, separator, _is_padded(sample, separator))
    return table_of_grid(str(path), "line", rows, named)


def _lines(pieces: list[str]) -> Iterator[str]:
    return chain.from_iterable(StringIO(piece, newline="") for piece in pieces)


def _split(sample: list[str], separator: str) -> list[list[str]]:
    quoting: Any = csv.QUOTE_NONE if separator in "\t " else csv.QUOTE_MINIMAL
    with suppress(csv.Error):
        return list(
            csv.reader(map(str.strip, sample), delimiter=separator, quoting=quoting, skipinitialspace=True)
        )
    return []


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of cells above one, and the share of rows that have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1).most_common(1)
    return (widths[0][0], widths[0][1] / len(rows)) if widths else (1, 0.0)


def _separator(path: Path, sample: list[str]) -> str:
    """Tabs if most lines have one; else the one that makes a header; else the one that makes even rows."""
    if 2 * sum("\t" in line for line in sample) > len(sample):
        return "\t"
    if sample and heading_key(sample[0]) in TEXT_HEADINGS - WORD_HEADINGS:  # There is one column.
        return "," if suffix_of(path) == "csv" else "\t"
    split = {separator: _split(sample, separator) for separator in _SEPARATORS}
    evenness = {separator: _usual_width(rows)[1] for separator, rows in split.items()}
    headed = [
        separator
        for separator in ",;|"
        for row in split[separator][:10]
        if len(row) > 1 and (TEXT_HEADINGS | LABEL_HEADINGS) & set(map(heading_key, row))
    ]
    best, second, *_ = sorted(",;|", key=lambda each: (each in headed, evenness[each]), reverse=True)
    if best in headed:
        return best
    if evenness[best] > 0.5 and evenness[best] == evenness[second]:
        cause = f"both {_SEPARATORS[best]} and {_SEPARATORS[second]} could separate the columns."
        raise fault(path, 1, f"{cause} Add a header, such as text{best}label.")
    if evenness[best] > 0.5:
        return best
    return " " if evenness[" "] > 0.8 and not evenness["\t"] else "\t"


def _is_padded(sample: list[str], separator: str) -> bool:
    """Whether a space follows the separator as a habit, and so is no part of the cell."""
    rests = [line.partition(separator)[2] for line in sample if separator in line.strip()]
    unquoted = [rest for rest in rests if not rest.startswith('"')]
    return sum(rest.startswith(" ") for rest in unquoted) > 0.9 * len(unquoted)


def _quoted_rows(path: Path, pieces: list[str], separator: str, padded: bool) -> list[NumberedRow]:
    reader = csv.reader(_lines(pieces), delimiter=separator, skipinitialspace=padded, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, tuple(cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise fault(
            path,
            line,
            f"a quotation mark opens a cell, and the cell does not end with one ({error}). Put the whole cell "
            'in quotation marks, and write "" for each one inside it.',
        ) from None
    return rows


def _tabbed_rows(path: Path, pieces: list[str], padded: bool) -> list[NumberedRow]:
    """The rows of a TSV. Spreadsheets quote its cells and corpora do not, so quotes are removed only if all are
    valid.
    """
    if pieces and (pieces[0].startswith('"') or not any(map(_EMPTY_QUOTES_AS_WORD.search, pieces))):
        with suppress(ValueError):
            rows = _quoted_rows(path, pieces, "\t", padded)
            # Two stray marks would make one cell of all the rows between them.
            if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
                return rows
    reader = csv.reader(_lines(pieces), delimiter="\t", quoting=csv.QUOTE_NONE, skipinitialspace=padded)
    return [(line, () if set(cells) == {'""'} else tuple(cells)) for line, cells in enumerate(reader, 1)]


def _spaced_rows(pieces: list[str], width: int) -> list[NumberedRow]:
    lines = (line.strip(" \r\n") for line in _lines(pieces))
    reader = csv.reader(lines, delimiter=" ", quoting=csv.QUOTE_NONE, skipinitialspace=True)
    return [
        (line, tuple(cells))
        for line, cells in enumerate(reader, 1)
        if cells[:1] != ["#"] or (len(cells) == width and "=" not in cells)  # a word, not a comment
    ]


Tables = dict[str, list[Table]]
"""The tables of each split, in the order train, dev, test."""

_BINARY = {"parquet", "arrow", "feather", "xlsx"}
_BATCH_ROWS = 512
_LABELLED_LINE = re.compile(r"(?P<labels>(?:__label__\S+\s+)+|-?\d+ +)(?P<text>[^\t]+)")
_JSON_LINES = {"jsonl", "ndjson"}
# Columns that are not read: vectors, images, sound and a tokenizer's output. It matches Arrow's "heading: type".
_BULK = re.compile(
    r"^(?:input_ids|attention_mask|token_type_ids):|: \w*binary\b|: extension<.*tensor"
    r"|^[^<]*: (?:\w*list<\w+: )+(?:\w*float|double)\b"
)
# Pictures and sound, as bare bytes or as Hugging Face stores them.
_EMBEDDED = re.compile(r"\w*binary|struct<(?:path: \w+, )?bytes: .*")
TABLE_SUFFIXES = {"csv", "json", *_JSON_LINES, *_BINARY}
"""The suffixes of files that are never CoNLL-U or plain text."""


def read_table(path: Path, named: Collection[str]) -> Table:
    """The table in a file of any format. `named` are the headings that the request gave."""
    return replace(_read_table(path, named), folder=path.resolve().parent)


def reshaped(tables: Tables, change: Callable[[Table], Table]) -> Tables:
    """What `change` makes of each table. It sees them all under the same headings."""
    changed = map(change, Rows.of(tables).tables)
    return {split: [next(changed) for _ in parts] for split, parts in tables.items()}


def are_tables(given: object) -> TypeGuard[Tables]:
    return isinstance(given, dict) and all(
        isinstance(parts, list) and all(isinstance(each, Table) for each in parts) for parts in given.values()
    )


def _read_table(path: Path, named: Collection[str]) -> Table:
    suffix = suffix_of(path)
    if suffix == "json" or suffix in _JSON_LINES:
        return _read_json(path)
    if suffix not in TABLE_SUFFIXES and (table := _labelled_lines(path)):
        return table
    if suffix not in _BINARY:
        table = _with_lists(read_delimited(path, named))
        firsts = {heading_key(name): cells[0] for name, cells in table.columns.items()}
        has_offsets = any(key in STARTS or isinstance(cell, list) for key, cell in firsts.items())
        return _with_lists(read_delimited(path, named, as_saved=True)) if has_offsets else table

    def is_needed(column: Any) -> bool:
        is_named = heading_key(column.name) in {*map(heading_key, named), *LABEL_HEADINGS}
        return is_named or not _BULK.search(f"{column.name}: {column.type}")

    if unpacked_size(path, MAX_FILE_BYTES, is_needed) > MAX_FILE_BYTES:
        raise dataset_error(f"{path} is over the limit of 1 GiB or {MAX_FILE_LINES:,} rows. Use less of it.")
    try:
        return _with_lists(_read_workbook(path, named)) if suffix == "xlsx" else _read_arrow(path, is_needed)
    except DimprobeError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise dataset_error(f"Cannot read {path} as {suffix}: {error}. Save or copy it again.") from None


def unpacked_size(path: Path, limit: int, wanted: Callable[[Any], bool] = lambda _: True) -> int:
    """An estimate of the uncompressed size in bytes, counted only until it passes `limit`. 0 if the file is damaged."""
    suffix, size = suffix_of(path), 0
    if suffix not in _BINARY:
        return text_size(path, limit)
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), path.open("rb") as file:
        if suffix == "xlsx":
            return sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
        for batch in _batches(file, wanted)[1]:
            # However small a row is here, it counts for enough to keep to the limit on lines.
            size += max(batch.nbytes, len(batch) * MAX_FILE_BYTES // MAX_FILE_LINES)
            if size > limit:
                break
    return size


def tables_in_memory(data: Any) -> Tables:
    """A DataFrame or a Hugging Face dataset, or a mapping from splits to those."""
    if not isinstance(data, Mapping):
        return {"train": [_table_in_memory(type(data).__name__, data)]}
    parts = {split_named(str(name)): (name, part) for name, part in data.items()}
    if not data or None in parts or len(parts) < len(data):
        raise dataset_error(
            f"The splits are called {', '.join(map(str, data)) or 'nothing'}. Give only train, dev (or "
            "validation) and test, or one DataFrame."
        )
    tables = {split: [_table_in_memory(f"The {name} split", part)] for split, (name, part) in parts.items()}
    if len(tables) == 1:  # As with a lone file, a lone split is all that there is to train on.
        return {"train": tables.popitem()[1]}
    return {split: tables[split] for split in SPLITS if split in tables}


def _table_in_memory(source: str, data: Any) -> Table:
    if hasattr(data, "features") and hasattr(data, "num_rows"):
        return _of_arrow(source, data.column_names, [data.with_format("arrow")[:]], data.features.to_dict())
    if not hasattr(data, "iloc") or not hasattr(data, "columns"):
        raise dataset_error(
            f"Cannot read a {type(data).__name__}. Give a path, a name, a DataFrame or a Hugging Face dataset."
        )
    if not data.columns.is_unique:
        raise dataset_error(f"{source} has two columns with one name. Rename one.")
    columns = {
        str(name): [
            cell.tolist() if hasattr(cell, "tolist") else cell
            for cell in column.astype(object).where(column.notna(), None)
        ]
        for name, column in data.items()
    }
    return _with_lists(Table(source, columns, range(1, len(data) + 1)))


def _read_json(path: Path) -> Table:
    """One object on each line, or one list, which an object may hold. A list may also be of texts."""
    text = read_text(path).strip() if suffix_of(path) == "json" else ""
    is_one_value = text.startswith("[") or (
        text.startswith("{") and not re.search(r"\}[ \t]*[\r\n]\s*\{", text)
    )
    if is_one_value:
        records = dict(enumerate(_listed_in(path, _parse_json(path, 1, text)), 1))
    else:
        records = {at: _parse_json(path, at, line) for at, line in enumerate(read_lines(path), 1) if line}
    counted_in = "item" if is_one_value else "line"
    if all(isinstance(record, str) or holds_messages(record) for record in records.values()):
        return Table(str(path), {"text": list(records.values())}, list(records), counted_in)
    names: dict[str, None] = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise dataset_error(f'{path}, {counted_in} {number}: expected an object, like {{"text": "…"}}.')
        names.update(dict.fromkeys(record))
        check_width(str(path), len(names))
    columns = {name: [record.get(name) for record in records.values()] for name in names}
    return Table(str(path), columns, list(records), counted_in)


def _listed_in(path: Path, document: Any) -> list[Any]:
    """The document if it is a list, or else the one list of rows in it. An object with none is itself the only row."""
    if isinstance(document, list):
        return document
    lists = {
        key: rows
        for key, rows in document.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not holds_messages(rows)
    }
    if len(lists) > 1:
        raise dataset_error(
            f"{path} holds several lists of rows: {', '.join(lists)}. Save each as a file of its own."
        )
    return next(iter(lists.values()), [document])


def _labelled_lines(path: Path) -> Table | None:
    """A table from lines that each begin with their labels and a space, if all do: `__label__glad …`, or `0 …`."""
    matches = {}
    for number, line in enumerate(read_lines(path), 1):
        found = _LABELLED_LINE.fullmatch(line)
        if line and not found:
            return None
        if found:
            matches[number] = found
    labels = [found["labels"].replace("__label__", "").split() for found in matches.values()]
    # The words of a sentence in columns may be numbered too, but blank lines part those sentences.
    if len(matches) < max(matches, default=1) and not any(
        "__label__" in found[0] for found in matches.values()
    ):
        return None
    texts = [found["text"] for found in matches.values()]
    if not is_prose(texts) or 2 * len({label for own in labels for label in own}) > len(labels):
        return None
    return Table(str(path), {"text": texts, "label": labels}, list(matches), "line")


def _parse_json(path: Path, line: int, text: str) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():
            # This refuses a lone surrogate, which JSON can spell.
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except (ValueError, RecursionError) as error:
        cause = f"this is not valid JSON ({getattr(error, 'msg', error)}). Write one object on each line."
        raise fault(path, line + getattr(error, "lineno", 1) - 1, cause) from None


def _read_workbook(path: Path, named: Collection[str]) -> Table:
    from openpyxl import load_workbook  # noqa: PLC0415

    sheets: dict[str, list[NumberedRow]] = {}
    with path.open("rb") as file, closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs record them wrongly.
            rows = []
            for cells in sheet.iter_rows(values_only=True):
                # A cell that only has a style may lie far to the right.
                width = max((at for at, cell in enumerate(cells, 1) if cell is not None), default=0)
                check_width(str(path), width)
                rows.append(tuple(map(as_text, cells[:width])))
            if width := max(map(len, filter(any, rows)), default=0):
                sheets[sheet.title] = list(enumerate((row + ("",) * (width - len(row)) for row in rows), 1))
    if len(sheets) > 1:
        raise dataset_error(f"{path} has several sheets with cells: {', '.join(sheets)}. Save one alone.")
    return table_of_grid(str(path), "row", next(iter(sheets.values()), []), named)


def _batches(file: BinaryIO, wanted: Callable[[Any], bool]) -> tuple[Any, Iterable[Any]]:
    """The schema of a Parquet or Arrow file, and the rows of its `wanted` columns."""
    from pyarrow import ipc, parquet  # noqa: PLC0415

    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):
        reader = parquet.ParquetFile(file)
        names = [column.name for column in reader.schema_arrow if wanted(column)]
        return reader.schema_arrow, reader.iter_batches(_BATCH_ROWS, columns=names)
    reader = ipc.open_file(file) if start == b"ARROW1" else ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if start == b"ARROW1" else reader
    names = [column.name for column in reader.schema if wanted(column)]
    return reader.schema, (batch.select(names) for batch in batches)


def _read_arrow(path: Path, wanted: Callable[[Any], bool]) -> Table:
    with path.open("rb") as file:
        schema, batches = _batches(file, wanted)
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        table = _of_arrow(str(path), schema.names, list(batches), about.get("info", {}).get("features", {}))

    def cells_of(name: str) -> list[Any]:
        return _read_table(path, [name]).columns[name]

    files = [each.name for each in schema if _EMBEDDED.fullmatch(str(each.type)) and not wanted(each)]
    return replace(table, unread={name: partial(cells_of, name) for name in files})


def _of_arrow(source: str, names: list[str], batches: list[Any], features: Mapping[str, Any]) -> Table:
    """A column that was not read is empty, so that the others keep their numbers."""
    count = sum(map(len, batches))
    columns = {name: [None] * count for name in names}
    for name in batches[0].schema.names if batches else ():
        cells = (cell for batch in batches for cell in batch[name].to_pylist())
        columns[name] = _by_name(cells, features.get(name))
    return Table(source, columns, range(1, count + 1))


def _by_name(cells: Iterable[Any], feature: Any) -> list[Any]:
    """Hugging Face stores a ClassLabel as its number, and -1 for none."""

    def named(cell: Any, feature: Any) -> Any:
        if isinstance(cell, list):
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [named(item, inner) for item in cell]
        if isinstance(cell, dict):
            fields = feature.get("feature", feature)
            return {key: named(item, fields.get(key, {})) for key, item in cell.items()}
        if isinstance(cell, int) and feature.get("_type") == "ClassLabel":
            return feature["names"][cell] if cell >= 0 else None
        return cell

    return [named(cell, feature) for cell in cells] if "ClassLabel" in repr(feature) else list(cells)


def _with_lists(table: Table) -> Table:
    """Parse the columns of lists that pandas has written into a CSV file or a sheet as Python prints them."""
    columns = dict(table.columns)
    for name, cells in columns.items():
        if all(isinstance(cell, str) and cell[:1] + cell[-1:] in ("[]", "") for cell in cells) and any(cells):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                lists = [ast.literal_eval(cell or "[]") for cell in cells]
                columns[name] = lists if max(map(len, lists)) > 1 else cells  # [1] may be just a label.
    return replace(table, columns=columns)
