"""CoNLL-U, a sentence at a time: read exactly, or refused with the line at fault."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from probing.corpus.text import MAX_SENTENCE_LINES, fault, read_paragraphs

ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)
COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")

Row = list[str]
"""The ten columns of one line, as written."""

_PLAIN_IDS = tuple(map(str, range(1, MAX_SENTENCE_LINES + 1)))
_RANGE = re.compile(r"([1-9][0-9]{0,5})-([1-9][0-9]{0,5})")
_EMPTY_NODE = re.compile(r"(?:0|[1-9][0-9]*)\.[1-9][0-9]*")
_SENTENCE_ID = re.compile(r"#\s*sent_id\s*=\s*(.+)")
_FEATURE = r'[^\s|="]+=[^\s|="]+'
_FEATS = re.compile(rf'{_FEATURE}(?:\|{_FEATURE})*|[^\s|="]+')  # UD's pairs, or UniMorph's tags, or _


@dataclass(frozen=True)
class Token:
    """A word of the text. A multiword token has its range line as `surface`, and several parts."""

    surface: Row
    parts: list[Row]


@dataclass(frozen=True)
class Sentence:
    line: int
    """The number of the line that holds its first row."""
    comments: list[str]
    rows: list[Row]
    """Every line but the comments: words, multiword ranges and empty nodes."""
    columns: list[tuple[str, ...]]
    """`rows`, transposed."""

    @property
    def id(self) -> str | None:
        return next((found[1] for found in map(_SENTENCE_ID.match, self.comments) if found), None)

    @property
    def is_plain(self) -> bool:
        """Whether each row is one token: no ranges and no empty nodes."""
        return self.columns[ID] == _PLAIN_IDS[: len(self.rows)]

    def tokens(self) -> list[Token]:
        """The words as the text has them. Empty nodes are left out."""
        tokens: list[Token] = []
        awaited = 0
        for row in self.rows:
            if "." in row[ID]:
                continue
            if "-" in row[ID]:
                first, last = map(int, row[ID].split("-"))
                awaited = last - first + 1
                tokens.append(Token(row, []))
            elif awaited:
                tokens[-1].parts.append(row)
                awaited -= 1
            else:
                tokens.append(Token(row, [row]))
        return tokens


def read_sentences(path: Path) -> Iterator[Sentence]:
    """The sentences of a CoNLL-U file, plain or gzip. Comments that stand apart go to the next sentence."""
    comments: list[str] = []
    first_line, has_text = 0, False
    for line, lines in read_paragraphs(path):
        start = 0
        while start < len(lines) and lines[start][0] == "#":
            comments.append(lines[start].rstrip(" \t"))
            start += 1
        if start == len(lines):
            del comments[:-MAX_SENTENCE_LINES]
            continue
        sentence = _parse(path, line + start, comments, lines[start:])
        first_line = first_line or sentence.line
        has_text = has_text or set(sentence.columns[FORM]) != {"_"}
        yield sentence
        comments = []
    if not first_line:
        raise fault(path, 1, "the file is empty: it holds no words. Check that it was copied whole.")
    if not has_text:
        raise fault(
            path,
            first_line,
            "every form is _, so this treebank's text is withheld. Its README says how to obtain the text "
            "and merge it in.",
        )


def _parse(path: Path, line: int, comments: list[str], lines: list[str]) -> Sentence:
    rows = [text.rstrip(" \t").split("\t") for text in lines]
    columns = list(zip(*rows, strict=False))
    # Whole-sentence checks run at C speed; only a sentence that fails one is gone through row by row.
    if not (
        set(map(len, rows)) == {len(COLUMNS)}
        and all(map(all, columns))
        and all(map(_is_feats, columns[FEATS]))
        and " " not in "".join(columns[UPOS] + columns[DEPREL])
    ):
        for number, row in enumerate(rows, line):
            if cause := _row_fault(row):
                raise fault(path, number, cause)
    sentence = Sentence(line, comments, rows, columns)
    if not sentence.is_plain:
        _check_ids(path, line, columns[ID])
    return sentence


@lru_cache(maxsize=1 << 14)
def _is_feats(text: str) -> bool:
    return _FEATS.fullmatch(text) is not None


def _row_fault(row: Row) -> str | None:
    if row[0].startswith("#"):
        return "a comment inside a sentence. Move it above the sentence, or put a blank line before it."
    if len(row) < len(COLUMNS) <= len(" ".join(row).split()) and row[0][:1].isdigit():
        return (
            f"spaces stand where tabs should ({len(row)} of 10 columns found). Separate the columns with "
            "one tab each."
        )
    if len(row) != len(COLUMNS):
        return (
            f"expected 10 tab-separated columns but found {len(row)}, in a line that begins "
            f"{row[0][:30]!r}. Give each word all ten, with _ for an empty one."
        )
    if "" in row:
        return f"the {COLUMNS[row.index('')]} column is empty. Write _ for no value."
    for column in (UPOS, DEPREL):
        if " " in row[column]:
            return f"{COLUMNS[column]} {row[column][:30]!r} holds a space. Remove it."
    if not _is_feats(row[FEATS]):
        return f"FEATS {row[FEATS][:80]!r} is malformed. Write Case=Nom|Number=Sing, or N;NOM;SG, or _."
    return None


def _check_ids(path: Path, line: int, ids: tuple[str, ...]) -> None:
    words = range_end = range_line = 0
    for number, text in enumerate(ids, line):
        if text == _PLAIN_IDS[words]:
            words += 1
        elif span := _RANGE.fullmatch(text):
            first, last = int(span[1]), int(span[2])
            if first != words + 1 or last < first or first <= range_end:
                raise fault(
                    path,
                    number,
                    f"the multiword range {text} is out of place. A range runs upward, overlaps no other, "
                    "and stands just before its first word.",
                )
            range_end, range_line = last, number
        elif not _EMPTY_NODE.fullmatch(text):
            raise fault(
                path,
                number,
                f"expected word ID {words + 1} but found {text[:30]!r}. Number each sentence's words from 1, "
                "and put a blank line between sentences.",
            )
    if range_end > words:
        cause = f"the multiword range ends at {range_end} but the sentence at {words}. Correct the range."
        raise fault(path, range_line, cause)
    if not words:
        raise fault(path, line, "the sentence has only empty nodes. Give it a word, or remove it.")
