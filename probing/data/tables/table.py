"""Columns of cells as people lay them out: finding the header, and reading numbers as they are written."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import accumulate, chain
from pathlib import Path, PurePath
from typing import Any, Self

import regex

from probing.data.media import medium_of
from probing.errors import DimprobeError, dataset_error
from probing.schema.fields import LabelType

MAX_COLUMNS = 1000

WORD_HEADINGS = frozenset({"word", "words", "form", "forms", "token", "tokens", "wordform"})
TEXT_HEADINGS = WORD_HEADINGS | {"text", "texts", "sentence", "sentences", "utterance"}
MODEL_LABELLED_COLUMN = "model_labelled"
"""A table with this column has labels from what a model did, as one that `answer` wrote has."""
LABEL_HEADINGS = frozenset({"label", "labels", "class", "category", "target", "gold_label"})

_SAMPLED_CELLS = 2000
_SEQUENCE = re.compile(r"[A-Z*-]{20,}")
_NUMBER = re.compile(r"\s*[-+]?\d+(?:[.,]\d*)?\s*")
# In scripts that put no spaces between words, only its length tells a sentence from a word.
_UNSPACED = regex.compile(
    r"(?:[\p{Han}\p{Hiragana}\p{Katakana}].*?){6}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{16}"
)


@dataclass(frozen=True)
class Table:
    source: str
    """The file, or what messages call data in memory."""
    columns: dict[str, list[Any]]
    numbers: Sequence[int]  # (rows,) where each is in the source
    counted_in: str = "row"
    has_header: bool = True
    breaks: list[int] | None = None
    """The rows that follow an empty one. None in a format that has no empty rows."""
    short_rows: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    folder: Path | None = None
    """The real folder of its file, which paths in its cells start from and may not leave."""
    unread: Mapping[str, Callable[[], list[Any]]] = field(default_factory=dict)
    """For each column of pictures or sound that was left empty, a function that reads its cells."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __post_init__(self) -> None:
        check_width(self.source, len(self.columns))
        if not self.columns or not self.numbers:
            raise dataset_error(f"{self.source} is empty. Check that it was saved whole.")

    def fault(self, row: int, cause: str) -> DimprobeError:
        return dataset_error(f"{self.source}, {self.counted_in} {self.numbers[row]}: {cause}")

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True)]


class Rows:
    """The tables of all the splits, concatenated under the headings of the first that has a header."""

    def __init__(self, tables: Sequence[Table]) -> None:
        model = next((table for table in tables if table.has_header), tables[0])
        self.tables = [_headed_like(model, table) for table in tables]
        self.source, self.has_header, self.headings = model.source, model.has_header, list(model.columns)
        self.starts = [0, *accumulate(map(len, tables))]
        self.is_grid = all(table.breaks is not None for table in tables)

    @classmethod
    def of(cls, by_split: Mapping[str, Sequence[Table]]) -> Self:
        return cls([table for parts in by_split.values() for table in parts])

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, heading: str) -> list[Any]:
        for table in self.tables:
            if heading not in table.columns:
                raise dataset_error(
                    f"{table.source} has no column {heading}, as {self.source} has. It has "
                    f"{', '.join(table.columns)}. Give every split the same header."
                )
        return self.wherever(heading)

    def wherever(self, heading: str) -> list[Any]:
        """The column's cells, from the tables that have it."""
        return list(chain.from_iterable(table.columns.get(heading, ()) for table in self.tables))

    def first(self, heading: str) -> Any:
        cells = chain.from_iterable(table.columns.get(heading, ()) for table in self.tables)
        return next((cell for cell in cells if cell not in (None, []) and str(cell).strip()), None)

    def fault(self, row: int, cause: str) -> DimprobeError:
        part = bisect_right(self.starts, row) - 1
        return self.tables[part].fault(row - self.starts[part], cause)

    def headed(self, keys: Iterable[str]) -> list[str]:
        wanted = set(keys)
        return [heading for heading in self.headings if heading_key(heading) in wanted]

    def find(self, name: str, field: str) -> str:
        """By its heading, or by its number from 1."""
        found = [name] if name in self.headings else self.headed([heading_key(name), f"column_{name}"])
        if not found and name.isdecimal() and 0 < int(name) <= len(self.headings):
            return self.headings[int(name) - 1]
        if not found:
            raise self.asking(f"has no column {name}", field)
        return found[0]

    def asking(self, trouble: str, field: str) -> DimprobeError:
        firsts = {heading: as_text(self.first(heading)) for heading in self.headings[:20]}
        listed = ", ".join(f"{heading} ({cell[:30]!r})" for heading, cell in firsts.items())
        option = f"--{field.removesuffix('s').replace('_', '-')}"
        return DimprobeError(
            f"{self.source} {trouble}. Its columns are: {listed}. Choose with {option}, by heading or number.",
            field=field,
        )


def _headed_like(model: Table, table: Table) -> Table:
    if table.has_header:
        spelling = {heading_key(heading): heading for heading in model.columns}
        texts = [heading for key, heading in spelling.items() if key in TEXT_HEADINGS]
        spelling |= dict.fromkeys(TEXT_HEADINGS, texts[0]) if len(texts) == 1 else {}
        headings = list(table.columns)
        for place, heading in enumerate(table.columns):
            respelt = spelling.get(heading_key(heading), heading)
            # Never over a column that has that heading already.
            if heading not in model.columns and respelt not in headings:
                headings[place] = respelt
    elif len(table.columns) == len(model.columns):
        headings = list(model.columns)
    else:
        raise dataset_error(
            f"{table.source} has {len(table.columns)} columns, and {model.source} has {len(model.columns)}. "
            "Give every split the same columns."
        )
    return replace(table, columns=dict(zip(headings, table.columns.values(), strict=True)))


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise dataset_error(
            f"{source} is over the limit of {MAX_COLUMNS:,} columns. Keep only texts and labels."
        )


def heading_key(heading: str) -> str:
    """Headings match whatever their letter case and spacing."""
    return "_".join(heading.casefold().split())


def as_text(cell: Any) -> str:
    """As a spreadsheet shows it: 1 and not 1.0, and nothing for a missing value."""
    if isinstance(cell, float):
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell)


def sample_of(cells: Sequence[Any]) -> list[Any]:
    """Filled cells from all along a column."""
    filled = cells if all(cells) else [cell for cell in cells if cell not in (None, "", [])]
    return list(filled[:: len(filled) // _SAMPLED_CELLS + 1])


def is_prose(cells: Sequence[Any]) -> bool:
    """Whether most cells hold several words."""
    sample = sample_of(cells)
    texts = [cell[:200].strip() for cell in sample if isinstance(cell, str)]
    return 2 * sum(" " in text or bool(_UNSPACED.search(text)) for text in texts) > len(sample)


def are_sequences(cells: Sequence[Any]) -> bool:
    """Whether most cells are long runs of capitals, as proteins and DNA are written."""
    sample = sample_of(cells)
    return 2 * sum(isinstance(cell, str) and bool(_SEQUENCE.fullmatch(cell)) for cell in sample) > len(sample)


def is_numeric(cells: Sequence[Any], share: float = 1) -> bool:
    sample = sample_of(cells)
    return sum(bool(_NUMBER.fullmatch(str(cell))) for cell in sample) >= share * len(sample) > 0


Fault = Callable[[int, str], DimprobeError]
"""A function from a cell's row and a cause to the error that names that row."""

MANY = 20
"""A column with more distinct numbers than this is unlikely to hold classes."""
_MOSTLY, _LARGEST = 0.8, 1e100
# Up to this many integers, such as 0 and 4, or 200, 404 and 500, are codes for classes.
_FEW_CODES = 5
_MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "–", "—", "?", ".", "_"}
)
_DATE = re.compile(r"(\d{4})-(\d\d)(?:-(\d\d)(?:[t ]\d\d:\d\d.*)?)?")
# A number's pattern, for each decimal mark. The other mark, a space or an apostrophe may separate the thousands.
_NUMERALS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


@dataclass
class Numerals:
    """A table's label columns that are numbers, each cell a plain numeral or empty."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Whether most filled cells are numbers or dates."""
    filled = [cell for cell in map(_tidy, sample_of(cells)) if cell not in _MISSING]
    return sum(bool(_readings(cell) or _year(cell)) for cell in filled) >= _MOSTLY * len(filled) > 0


def read_numerals(columns: Mapping[str, list[str]], label_type: LabelType | None, fault: Fault) -> Numerals:
    """The label columns that are numbers.

    Without `label_type`, class ids and a handful of codes are classes.
    """
    found = Numerals()
    for name, cells in columns.items():
        if label_type == "class" or not holds_numbers(cells):
            continue
        distinct = set(map(_tidy, set(cells))) - _MISSING
        if label_type or _are_measures(distinct):
            _read_column(name, cells, fault, found)
            if not label_type:
                found.notes.append(
                    f"{name} was read as numbers. If they name classes, add --label-type class."
                )
        elif (count := len(distinct)) > MANY:
            found.notes.append(
                f"{name} counts up, so its {count:,} values were read as class ids. If they are quantities, add "
                "--label-type number."
            )
    if label_type == "number" and not found.columns:
        name, cells = next(iter(columns.items()))
        place = next((at for at, cell in enumerate(cells) if cell and not holds_numbers([cell])), 0)
        raise fault(
            place,
            f"{name} is {cells[place][:40]!r}, which is no number. Write plain numbers or ISO dates, choose another "
            "column with --label-column, or leave out --label-type.",
        )
    return found


def _are_measures(distinct: set[str]) -> bool:
    """Whether numerals or dates are quantities. Integers that count up from 0 or 1 are class ids."""
    readings = [each for each in map(_readings, distinct) if each]
    if any(not any(map(float.is_integer, each.values())) for each in readings):
        return len(distinct) > MANY
    if len(distinct) <= _FEW_CODES or any(re.fullmatch(r"0\d+", text) for text in distinct):
        return False
    integers = {max(each.values()) for each in readings}
    # A rare class may be absent, and -1 may stand for none.
    return not (
        integers and abs(min(integers)) <= 1 and len(integers) > _MOSTLY * (max(integers) - min(integers))
    )


def _read_column(name: str, cells: list[str], fault: Fault, found: Numerals) -> None:
    tidy = {cell: _tidy(cell) for cell in dict.fromkeys(cells)}
    readings = {cell: _readings(text) for cell, text in tidy.items()}
    mark, grouped = _convention((tidy[cell], each) for cell, each in readings.items())
    numbers, kinds = {}, {}
    for cell, text in tidy.items():
        own = readings[cell]
        if len(set(own.values())) > 1 and not (mark in text or grouped):
            raise fault(
                cells.index(cell),
                f"{name} is {cell!r}, which could be {' or '.join(map(as_text, sorted(own.values())))}. Write the "
                "column with a decimal point, and nothing between the thousands.",
            )
        if own:
            used = mark if mark in own else next(iter(own))
            numbers[cell], kinds[cell] = own[used], "comma" if used == "," and used in text else "plain"
        elif year := _year(text):
            numbers[cell], kinds[cell] = year, "date"
        else:
            kinds[cell] = "missing" if text in _MISSING else "stray"
    counts = Counter(map(kinds.__getitem__, cells))
    remarks = {
        "comma": "numbers with a decimal comma",
        "date": "dates, read as years with the fraction that had passed",
        "missing": "cells that are blank or marked as missing, left out",
    }
    found.notes += [f"{name}: {what}: {counts[kind]:,}." for kind, what in remarks.items() if counts[kind]]
    if stray := next((cell for cell, kind in kinds.items() if kind == "stray"), None):
        cause = (
            f"{name} is {stray[:40]!r}, which is no number. Such cells were left out: {counts['stray']:,}."
        )
        found.warnings.append(str(fault(cells.index(stray), cause)))
    numerals = {cell: as_text(numbers.get(cell)) for cell in tidy}
    found.columns[name] = list(map(numerals.__getitem__, cells))


def _convention(cells: Iterable[tuple[str, dict[str, float]]]) -> tuple[str, bool]:
    """The decimal mark of most cells that allow only one, and whether any of those parts its thousands."""
    telling = [(text, *own) for text, own in cells if len(own) == 1]
    votes = Counter(mark for _, mark in telling)
    mark, other = ",." if votes[","] > votes["."] else ".,"
    return mark, any(own == mark and other in text for text, own in telling)


def _tidy(cell: Any) -> str:
    text = " ".join(as_text(cell).lower().replace("−", "-").split())
    # Accountants write a negative number in brackets.
    is_bracketed = text[:1] + text[-1:] == "()" and text[1].isdigit()
    return f"-{text[1:-1]}" if is_bracketed else text


def _readings(text: str) -> dict[str, float]:
    """The text's numeric value under each decimal mark that makes it a number."""
    marks = (mark for mark, numeral in _NUMERALS.items() if numeral.fullmatch(text))
    numbers = {mark: float(re.sub(rf"[^-+e\d{mark}]", "", text).replace(",", ".")) for mark in marks}
    return {mark: number for mark, number in numbers.items() if math.fabs(number) < _LARGEST}


def _year(text: str) -> float | None:
    if not (parts := _DATE.fullmatch(text)):
        return None
    try:
        day = date(*(int(part or 1) for part in parts.groups()))
    except ValueError:
        return None
    return round(day.year + (day.timetuple().tm_yday - 1) / date(day.year, 12, 31).timetuple().tm_yday, 4)


Cells = tuple[str, ...]
NumberedRow = tuple[int, Cells]

_DOCUMENT_START = "-DOCSTART-"
_MOST_TITLE_ROWS = 20
_ROWS_COMPARED = 20_000


def table_of_grid(source: str, counted_in: str, grid: list[NumberedRow], named: Collection[str]) -> Table:
    widths = Counter(
        len(cells) for _, cells in grid[:_ROWS_COMPARED] if len(cells) > 1 and "".join(cells).strip()
    )
    width = widths.most_common(1)[0][0] if widths else 1
    numbers, rows, after_empty = _filled_rows(grid, width)
    check_width(source, max(map(len, rows), default=0))
    top = rows[:_ROWS_COMPARED]
    at = _header_row(top, width, set(map(heading_key, named)))
    header = () if at is None else rows[at]
    titles = _title_rows(top, after_empty, width) if at is None else at
    name = PurePath(source).name
    notes = [f"{name}: rows above the table were passed over as its title: {titles}."] if titles else []
    # Files that were joined repeat their header.
    again = {header, (f"\ufeff{header[0]}", *header[1:])} if header else set()
    if header and any(cells[1:] == header[1:] and cells not in again for cells in top):
        again = set()  # Such a row could be data.
    kept = [row for row in range(titles + bool(header), len(rows)) if rows[row] not in again]
    if header and not kept:
        raise dataset_error(f"{source} has a header and no rows. Check that it was saved whole.")
    if header and (repeats := len(rows) - titles - len(kept) - 1):
        notes.append(f"{name}: rows that repeat the header were passed over: {repeats:,}.")
    rows = [rows[row] for row in kept]
    if header:
        width = max(_filled_width(header), min(len(header), *map(_filled_width, rows[:_MOST_TITLE_ROWS])))
    table = Table(
        source,
        _columns(source, header, rows, width),
        [numbers[row] for row in kept],
        counted_in,
        has_header=bool(header),
        breaks=[place for place, row in enumerate(kept) if place and after_empty[row]],
        short_rows=[place for place, cells in enumerate(rows) if len(cells) < width],
        notes=notes,
    )
    for place, cells in enumerate(rows):
        if len(cells) > width and _filled_width(cells) > width:
            raise table.fault(
                place,
                f"expected {width} columns but found {_filled_width(cells)}. Put quotation marks around a cell "
                "that holds the separator, and give every column a heading.",
            )
    return table


def _filled_rows(grid: list[NumberedRow], width: int) -> tuple[list[int], list[Cells], list[bool]]:
    rows: list[Cells] = []
    numbers, after_empty, gap = [], [], False
    for number, cells in grid:
        if not "".join(cells).strip() or cells[0] == _DOCUMENT_START:
            gap = True
        elif not _is_comment(cells, width, between_sentences=gap or not rows):
            numbers.append(number)
            rows.append(cells)
            after_empty.append(gap)
            gap = False
    return numbers, rows, after_empty


def _is_comment(cells: Cells, width: int, *, between_sentences: bool) -> bool:
    if not cells[0].startswith("#"):
        return False
    is_remark = cells[0].startswith("# ") and bool(cells[0][1:].strip()) and _filled_width(cells) == 1
    return is_remark or (between_sentences and len(cells) < width and width > 2)


def _filled_width(cells: Cells) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _column(rows: Sequence[Cells], place: int) -> list[str]:
    return [cells[place] if place < len(cells) else "" for cells in rows]


def _columns(source: str, header: Cells, rows: list[Cells], width: int) -> dict[str, list[str]]:
    columns = {}
    for place in range(width):
        heading, cells = " ".join("".join(header[place : place + 1]).split()), _column(rows, place)
        if heading in columns:
            raise dataset_error(f"{source} has two columns headed {heading}. Rename one.")
        if heading or place < 2 or any(map(str.strip, cells)):
            columns[heading or f"Column {place + 1}"] = cells
    return columns


def _header_row(rows: list[Cells], width: int, named: set[str]) -> int | None:
    """Find the header. Labels recur down a column and headings do not, so it is above the first row that recurs."""
    known = TEXT_HEADINGS | LABEL_HEADINGS | {name for name in named if not name.isdigit()}
    columns = [_column(rows, place) for place in range(width)]
    prose = [place for place in range(width) if is_prose(columns[place])]
    # Where the words are, `text` may be one of them.
    wordy = {0, max(range(width), key=lambda place: len(set(columns[place])))}
    quantities = [place for place, cells in enumerate(columns) if _are_quantities(cells)]
    scores: dict[int, int] = {}
    for at, cells in enumerate(rows[:_MOST_TITLE_ROWS]):
        keys = [heading_key(cell) for cell in cells[:width]]
        if sum(map(bool, keys)) < min(2, width):
            continue
        familiar = {place for place, key in enumerate(keys) if key in known}
        if sum(map(bool, keys)) == 2 and not prose and familiar == {0} and keys[0] in LABEL_HEADINGS - named:
            continue  # Just a word.
        unsure = [
            place for place, key in enumerate(keys) if key and not (key in TEXT_HEADINGS and place in wordy)
        ]
        recurs = any(columns[place].count(cells[place]) > rows.count(cells) for place in unsure)
        heads_prose = any(keys[place] in TEXT_HEADINGS for place in familiar.intersection(prose))
        # A heading may be one of its own values, as in `word, animate`. No sentence begins like that.
        heads_words = at == 0 and cells[0] in ("word", "token")
        # Quantities do not recur, so below a header the first of them shows that the rows have begun.
        has_quantity = any(holds_numbers(cells[place : place + 1]) for place in quantities)
        if "_" in keys or (scores and has_quantity) or (recurs and not (heads_prose or heads_words)):
            break
        if familiar or _stands_out(cells, [column[at + 1 :] for column in columns], prose):
            scores[at] = len(familiar)
    return max(reversed(scores), key=scores.__getitem__, default=None)


def _stands_out(cells: Cells, below: list[list[str]], prose: list[int]) -> bool:
    """Whether a row of unfamiliar headings is plainly not like the rows below it."""
    if len(cells) < len(below) or any(is_numeric([cell]) or len(cell.split()) > 3 for cell in cells):
        return False
    if any(len(cells[place].split()) < 3 and _all_differ(below[place]) for place in prose):
        return True
    if any(
        are_sequences(own) and not (cell.isupper() and cell[10:])
        for cell, own in zip(cells, below, strict=False)
    ):
        return True
    if any(
        own and all(map(medium_of, own[:5])) and not medium_of(cell)
        for cell, own in zip(cells, below, strict=False)
    ):
        return True
    if not holds_numbers(cells[-1:]) and cells[-1] and _are_quantities(below[-1]):
        return True
    return len(below) > 2 and any(map(is_numeric, below))


def _are_quantities(cells: list[str]) -> bool:
    return _all_differ(cells) and holds_numbers(cells)


def _all_differ(cells: list[str]) -> bool:
    return 2 * len(set(cells)) > len(cells)


def _title_rows(rows: list[Cells], after_empty: list[bool], width: int) -> int:
    """With no header, a title is a phrase alone in a row at the top."""
    for at, cells in enumerate(rows[: min(len(rows) - 1, _MOST_TITLE_ROWS)]):
        is_phrase = _filled_width(cells) == 1 and (" " in cells[0].strip() or cells[0].startswith("sep="))
        if width == 1 or not (is_phrase and (len(cells) < width or after_empty[at + 1] or width > 2)):
            return at
    return 0
