"""Tables whose examples are pictures or recordings: folders of those, and columns that name them or hold them."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from PIL import Image

from probing.data.dataset import SPLITS
from probing.data.lines import read_lines
from probing.data.media import MediaFile, medium_of
from probing.data.sources import data_files, folder_at, split_in_name, suffix_of
from probing.data.tables.formats import Tables, reshaped
from probing.data.tables.roles import Choices
from probing.data.tables.table import TEXT_HEADINGS, Rows, Table, as_text, heading_key, is_prose
from probing.stats.aggregates import group_by

FILE_HEADING = "file_name"
_CELLS_TRIED = 20
# In place of a file's content in an upload, where the row above has the same file.
_AS_ABOVE = b"as above"
# Beside a list of classes or the like, a folder must have this many files to count as a set of pictures or sounds.
_FEWEST_BESIDE_NOTES = 20


def media_in(folder: Path) -> Iterator[Path]:
    """The pictures and recordings under a folder, in order, without any that are hidden."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if medium_of(name) and name[0] != ".")


def tables_of_media(location: str) -> Tables | None:
    """The files of a folder that has no table, labelled by their subfolders. None for any other dataset."""
    if not (folder := folder_at(location)):
        is_one = medium_of(location) and os.path.isfile(path := Path(location).expanduser())  # noqa: PTH113
        return {"train": [table_of_files(location, [MediaFile(path.name, path)])]} if is_one else None
    notes = data_files(folder)
    if any(suffix_of(path) not in ("txt", "json") for path in notes):
        return None
    paths = list(media_in(folder))
    if len(paths) < max(1, _FEWEST_BESIDE_NOTES * len(notes)):
        return None
    tables: Tables = {}
    for split, classes in _classes_by_split(paths).items():
        files = [MediaFile(path.relative_to(folder).as_posix(), path) for path in classes]
        tables[split] = [table_of_files(str(folder), files, label=list(classes.values()))]
    return tables


def _classes_by_split(paths: list[Path]) -> dict[str, dict[Path, str]]:
    """Each file's class, or "" for none, in each split."""
    folders = _first_folders(paths)
    members = group_by(paths, lambda path: split_in_name(folders[path]))
    by_split = {split: _first_folders(members[split]) for split in SPLITS if split in members}
    labelled = {split: own for split, own in by_split.items() if any(own.values())}
    # Among other classes, a folder called train holds trains.
    if 2 * len(members.get(None, ())) >= len(paths) or not (labelled or len(by_split) > 1):
        return {"train": folders}
    # A competition's test folder has no classes. Its files, like any beside the splits, are counted as unlabelled.
    rest = {path: "" for split, own in members.items() if split not in labelled for path in own}
    if len(labelled) < 2:
        return {"train": next(iter(labelled.values()), {}) | rest}
    first = next(iter(labelled))
    return labelled | {first: labelled[first] | rest}


def _first_folders(paths: list[Path]) -> dict[Path, str]:
    """Each file's folder at the first level where they differ, or "" for a file that lies beside those."""
    depth = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    return {path: path.parts[depth] if len(path.parent.parts) > depth else "" for path in paths}


def table_of_files(source: str, files: list[Any], **columns: list[Any]) -> Table:
    return Table(source, {FILE_HEADING: files, **columns}, range(1, len(files) + 1), "file")


def with_files(tables: Tables, choices: Choices) -> tuple[Tables, Choices]:
    """If the examples are in a column of files, the tables with a `MediaFile` in each cell of it."""
    rows = Rows.of(tables)
    offered = [heading for heading in rows.headings if _holds_files(rows.tables[0], heading)]
    if choices.text_column:
        named = [rows.find(name, "text_column") for name in choices.text_columns]
        offered = [heading for heading in offered if [heading] == named]
    if not offered:
        return tables, choices
    # Of several, one that holds the files' content beats one that repeats their names.
    heading, *others = [each for each in offered if not isinstance(rows.first(each), str)] or offered
    has_text = not choices.text_column and any(
        heading_key(each) in TEXT_HEADINGS or is_prose(rows.wherever(each))
        for each in rows.headings
        if each not in offered
    )
    if (has_text or not _is_at_hand(rows.tables[0], heading)) and choices.prefers_text():
        return tables, choices
    if others:
        raise rows.asking(f"could have its files in {heading} or {' or '.join(others)}", "text_column")
    tables = reshaped(tables, partial(_with_files, heading=heading, dropped=set(offered) - {heading}))
    return tables, replace(choices, text_column=heading)


def may_name_files(path: Path) -> bool:
    """Whether a table's first lines hold something like a picture's or a recording's name. It is quick to tell."""
    if suffix_of(path) not in ("csv", "tsv", "json", "jsonl"):
        return False
    return any(map(medium_of, re.findall(r"\w\.\w+", "\n".join(islice(read_lines(path), _CELLS_TRIED)))))


def has_files(tables: Tables) -> bool:
    first = next(iter(tables.values()))[0]
    return any(_holds_files(first, heading) and _is_at_hand(first, heading) for heading in first.columns)


def write_with_files(rows: list[dict[str, Any]], path: Path) -> None:
    """Write Parquet with each file's content, as Hugging Face does. A recording with many spans is in it once."""
    import pyarrow as pa  # noqa: PLC0415 (slow to import)
    from pyarrow import parquet  # noqa: PLC0415

    def stored(cell: Any, above: Any) -> Any:
        if not isinstance(cell, MediaFile):
            return as_text(cell)
        with suppress(OSError, ValueError):  # The reader then counts the file as unreadable.
            return {"bytes": _AS_ABOVE if cell == above else cell.read(), "path": cell.name}
        return {"bytes": b"", "path": cell.name}

    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    parquet.write_table(
        pa.table({name: list(map(stored, cells, [None, *cells])) for name, cells in columns.items()}), path
    )


def _first_cells(table: Table, heading: str) -> list[Any]:
    return list(islice((cell for cell in table.columns[heading] if cell not in (None, "")), _CELLS_TRIED))


def _holds_files(table: Table, heading: str) -> bool:
    def is_file(cell: Any) -> bool:
        if isinstance(cell, str | os.PathLike):
            return medium_of(os.fspath(cell)) is not None
        return isinstance(cell, MediaFile | Image.Image | bytes) or (
            isinstance(cell, dict) and "bytes" in cell
        )

    cells = _first_cells(table, heading)
    return heading in table.unread or 2 * sum(map(is_file, cells)) > len(cells)


def _is_at_hand(table: Table, heading: str) -> bool:
    """False for names of files that are not here, which may only stand for vectors that were computed elsewhere."""
    names = [cell for cell in _first_cells(table, heading) if isinstance(cell, str)]
    return not names or any((path := _path_of(table, name)) and os.path.isfile(path) for name in names)  # noqa: PTH113


def _path_of(table: Table, name: str) -> Path | None:
    """None if it leads out of the folder of the table's file, by any link or otherwise."""
    if table.folder is None:
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    path = Path(os.path.realpath(table.folder / name.replace("\\", "/").replace("\0", "")))
    return path if path.is_relative_to(table.folder) else None


def _with_files(table: Table, heading: str, dropped: set[str]) -> Table:
    def file_in(row: int, cell: Any) -> MediaFile:
        name, content = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, None)
        if isinstance(cell, MediaFile):
            return cell
        if isinstance(cell, Image.Image):
            cell.save(saved := io.BytesIO(), "TIFF", exif=cell.getexif())
            cell = saved.getvalue()
        if isinstance(cell, bytes):
            name, content = None, cell
        if content is not None or not name:
            return MediaFile(str(name or f"{table.counted_in} {table.numbers[row]}"), content or b"")
        if not (path := _path_of(table, str(name))):
            cause = f"{str(name)[:200]!r} leads out of the table's folder."
            raise table.fault(row, f"{cause} Put the file inside it, and give its path from there.")
        return MediaFile(str(name), path)

    cells = table.unread[heading]() if heading in table.unread else Rows([table])[heading]
    columns = {name: column for name, column in table.columns.items() if name not in dropped}
    files: list[MediaFile] = []
    for own in starmap(file_in, enumerate(cells)):
        files.append(files[-1] if files and own.source == _AS_ABOVE else own)
    return replace(table, columns=columns | {heading: files}, unread={})
