"""Two columns, a word and its label, with a blank line after each sentence."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from probing.data.conllu.words import NO_VALUE
from probing.data.lines import MAX_SENTENCE_LINES, fault, long_sentence, read_lines

DEFAULT_ATTRIBUTE = "Label"

_LINES_TO_SNIFF = 20

_WORD_HEADINGS = frozenset({"word", "words", "form", "forms", "token", "tokens", "wordform", "text"})
_TITLE_ROWS = 4
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_CONLLU_ROW = re.compile(r"[0-9][0-9.-]*(?:\s+\S+){5}")


class _Row(NamedTuple):
    line: int
    sentence_line: int
    form: str
    label: str


@dataclass(frozen=True)
class LabelledText:
    attribute: str | None
    """The heading of the label column, if there is one."""
    sentences: list[tuple[list[str], list[str]]]
    """The forms and the labels of each."""
    notes: list[str]


def is_tsv(path: Path) -> bool:
    """By content unless the name says CoNLL-U, since a .tsv or .txt file may be either."""
    if ".conllu" in path.name.lower():
        return False
    rows = list(islice((line for line in read_lines(path) if line and line[0] != "#"), 20))
    return bool(rows) and not any(map(_CONLLU_ROW.match, rows))


def read_tsv(path: Path) -> LabelledText:
    rows, notes = _read_rows(path), []
    attribute = rows.pop(0).label if _has_header(path, rows) else None
    if attribute:
        notes.append(f"{path.name}: the first row was read as a header that names the attribute {attribute}.")
    if all(row.label == NO_VALUE for row in rows):
        cause = "no word has a label. Write a word, a tab (not a comma or a semicolon) and its label."
        raise fault(path, rows[0].line if rows else 1, cause)
    if rows[0].sentence_line == rows[-1].sentence_line:
        notes.append(
            f"{path.name} has no blank line between sentences, so it was read as a list of words, each "
            "without context."
        )
        return LabelledText(attribute, [([row.form], [row.label]) for row in rows], notes)
    sentences = []
    for line, group in groupby(rows, attrgetter("sentence_line")):
        words = list(group)
        if len(words) > MAX_SENTENCE_LINES:
            raise long_sentence(path, line)
        sentences.append(([row.form for row in words], [row.label for row in words]))
    return LabelledText(attribute, sentences, notes)


def _read_rows(path: Path) -> list[_Row]:
    rows = []
    sentence_line = 0
    for number, line in enumerate(read_lines(path), 1):
        if line.startswith("# ") and "\t" not in line.rstrip() and line[1:].strip():
            continue
        cells = [_unquote(cell.strip(" ")) for cell in line.split("\t")]
        if not any(cells):
            sentence_line = 0
            continue
        if cause := _row_fault(cells):
            raise fault(path, number, cause)
        sentence_line = sentence_line or number
        label = " ".join("".join(cells[1:]).split())  # a no-break space must not make another value
        rows.append(_Row(number, sentence_line, cells[0], label or NO_VALUE))
    return rows


def _unquote(cell: str) -> str:
    """Undo a spreadsheet's quoting. The csv module would let a lone quotation mark swallow later lines."""
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _row_fault(cells: list[str]) -> str | None:
    if any(cells[2:]):
        return (
            f"expected 2 tab-separated columns, a word and its label, but found {len(cells)}. Remove the "
            "others, or write CoNLL-U's ten."
        )
    if not cells[0]:
        return "a label with no word. Put the word in the first column."
    if len(cells) == 1 and " " in cells[0]:
        return (
            f"{cells[0][:40]!r} has spaces but no tab. Put a tab (not a comma or a semicolon) before the "
            "label, or end the line with a tab if this is one word with no label."
        )
    return None


def _has_header(path: Path, rows: list[_Row]) -> bool:
    """A row such as `word, Animacy` is a header, unless some other word has that label too."""
    uses = Counter(row.label for row in rows)
    for row in rows[: _TITLE_ROWS + 1]:
        if row.label == NO_VALUE:
            continue
        if uses[row.label] > 1:
            break
        if row.form.casefold() in _WORD_HEADINGS:
            if row is not rows[0]:
                raise fault(path, row.line, "a header must be the first row. Remove the rows above it.")
            return True
        if row.label.casefold() in _WORD_HEADINGS:
            raise fault(
                path, row.line, "the header puts the word second. Put the word first, then its label."
            )
    return False


def looks_like_conllu(path: Path) -> bool:
    """Any tab counts, so that a damaged table is refused and not tagged as prose."""
    lines = (line for line in read_lines(path) if line and not line.startswith("#"))
    return ".conll" in path.name.lower() or any(
        "\t" in line.strip() for line in islice(lines, _LINES_TO_SNIFF)
    )
