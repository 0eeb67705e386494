"""Reading CoNLL-U and CoNLL-U Plus: exactly, or not at all and with the line at fault.

A file is read in blocks of whole sentences. A block is split and checked a column at a time, with no Python code run
per word. Only a block that fails a check is gone through line by line, to find the place.
"""

import hashlib
import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress, count, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from probing.data.lines import (
    MAX_SENTENCE_CHARACTERS,
    MAX_SENTENCE_LINES,
    fault,
    long_sentence,
    read_lines,
    read_pieces,
)
from probing.data.values import entity_type

ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)
COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
"""The first line of CoNLL-U Plus."""

Row = list[str]
"""The ten columns of one line, as written."""

_NUMBERS = [str(number) for number in range(1, MAX_SENTENCE_LINES + 1)]
_RANGE = re.compile(r"([1-9][0-9]{0,5})-([1-9][0-9]{0,5})")
_EMPTY_NODE = re.compile(r"(?:0|[1-9][0-9]*)\.[1-9][0-9]*")
_FEATURE = r'[^\s|="]++=[^\s|="]++'
_FEATS = re.compile(rf'{_FEATURE}(?:\|{_FEATURE})*+|[^\s|="]+')  # UD's pairs, or UniMorph's tags, or _


def is_feats(text: str) -> bool:
    return _FEATS.fullmatch(text) is not None


def row_fault(row: Row) -> str | None:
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
    if not is_feats(row[FEATS]):
        return f"FEATS {row[FEATS][:80]!r} is malformed. Write Case=Nom|Number=Sing, or N;NOM;SG, or _."
    return None


def find_ranges(
    path: Path, line: int, ids: Sequence[str], first_row: int
) -> tuple[dict[int, list[int]], list[int]]:
    """Check one sentence's IDs. Returns the rows of each multiword range's parts, and of the empty nodes."""
    line -= first_row
    ranges: dict[int, list[int]] = {}
    empty_nodes = []
    words = range_end = range_row = 0
    for row, text in enumerate(ids, first_row):
        if text == _NUMBERS[words]:
            words += 1
            if words <= range_end:
                ranges[range_row].append(row)
        elif span := _RANGE.fullmatch(text):
            first, last = int(span[1]), int(span[2])
            if first != words + 1 or last < first or first <= range_end:
                raise fault(
                    path,
                    line + row,
                    f"the multiword range {text} is out of place. A range runs upward, overlaps no other, "
                    "and stands just before its first word.",
                )
            range_end, range_row = last, row
            ranges[row] = []
        elif _EMPTY_NODE.fullmatch(text):
            empty_nodes.append(row)
        else:
            raise fault(
                path,
                line + row,
                f"expected word ID {words + 1} but found {text[:30]!r}. Number each sentence's words from 1, "
                "and put a blank line between sentences.",
            )
    if range_end > words:
        cause = f"the multiword range ends at {range_end} but the sentence at {words}. Correct the range."
        raise fault(path, line + range_row, cause)
    if not words:
        raise fault(
            path, line + first_row, "the sentence has only empty nodes. Give it a word, or remove it."
        )
    return ranges, empty_nodes


_LINES_TO_SNIFF = 20
_FIRST_ID = re.compile(r"(?:1|1-\d+|0\.1)\s")


def is_conllu(path: Path) -> bool:
    """Whether to read the file as CoNLL-U.

    An empty or damaged one counts, so that it is refused for the right reason.
    """
    if ".conllu" in path.name.lower() or DECLARATION.match(next(read_lines(path), "")):
        return True
    rows = _first_rows(path)
    fitting = sum(
        len(COLUMNS) == (len(row.split()) if "\t" not in row else row.rstrip().count("\t") + 1)
        for row in rows
    )
    return not rows or (bool(_FIRST_ID.match(rows[0])) and 2 * fitting > len(rows))


def looks_like_conllu(path: Path) -> bool:
    """Whether the text has a tab, so that a damaged table is refused instead of being tagged as prose."""
    return ".conll" in path.name.lower() or any("\t" in row.strip() for row in _first_rows(path))


def _first_rows(path: Path) -> list[str]:
    return list(islice((line for line in read_lines(path) if line and line[0] != "#"), _LINES_TO_SNIFF))


_NO_VALUES = ("_", "*", "")
_NUMBERED = re.compile(r"(\d+):([^;]+)")
_BIO_TAG = re.compile(r"[BI]-.")


@dataclass(frozen=True)
class Declaration:
    path: Path
    columns: list[str]

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """The columns that a CoNLL-U Plus file declares. None for a file of the usual ten."""
        declared = DECLARATION.match(next(read_lines(path), ""))
        if not declared or tuple(columns := declared[1].split()) == COLUMNS:
            return None
        if "FORM" not in columns or len(set(columns)) < len(columns):
            raise fault(path, 1, "global.columns must name FORM, and no column twice. Correct it.")
        return cls(path, columns)

    @property
    def own(self) -> list[str]:
        return [name for name in self.columns if name not in COLUMNS]

    def rewrite(self, body: str, line: int) -> str:
        """One sentence. The file's own columns become keys of MISC, with their values percent-encoded."""
        rows: list[dict[str, str]] = []
        for number, text in enumerate(body.split("\n"), line):
            cells = text.split("\t")
            if len(cells) != len(self.columns):
                raise fault(
                    self.path,
                    number,
                    f"expected the {len(self.columns)} tab-separated columns that line 1 declares but found "
                    f"{len(cells)}. Write _ for an empty one.",
                )
            rows.append({"ID": str(len(rows) + 1), **dict(zip(self.columns, cells, strict=True))})
        for name in self.own:
            for row, value in zip(rows, _values(name, [row[name] for row in rows]), strict=True):
                if value not in _NO_VALUES:
                    row["MISC"] = f"{row.get('MISC', '_')}|{name}={quote(value)}"
        return "\n".join("\t".join(row.get(name, "_") for name in COLUMNS) for row in rows)


def _values(name: str, cells: list[str]) -> list[str]:
    if name.startswith("PARSEME:"):
        # An expression's first word has `1:VID`, and the others just `1`. A word in two has no one value.
        category = dict(_NUMBERED.findall(";".join(cells)))
        return [category.get(cell.partition(":")[0], cell) if ";" not in cell else "" for cell in cells]
    if all(cell == "O" or cell in _NO_VALUES or _BIO_TAG.match(cell) for cell in cells):
        return list(map(entity_type, cells))
    return cells


_PREAMBLE = re.compile(r"\n\n((?:\n+|#.*\n)*+)")
_TRAILING_SPACE = re.compile(r"\n(?<=[^\S\n]\n)")  # begins with a literal, which is quick to search for
_SENTENCE_ID = re.compile(r"^#[ \t]*sent_id[ \t]*=[ \t]*(.+)", re.MULTILINE)
_PLAIN_IDS = [f"\n{number}" for number in range(1, MAX_SENTENCE_LINES + 1)]


@dataclass(frozen=True)
class SentenceBlock:
    path: Path
    preambles: list[str]  # (sentences,) the comments and blank lines before each
    bodies: list[str]  # (sentences,) its rows, as text
    lines: list[int]  # (sentences,) the line number of its first row
    starts: list[int]  # (sentences + 1,) its first row in the block
    columns: list[list[str]]  # (10, rows) each ID has a line feed before it
    ranges: dict[int, list[int]]
    """The row of each multiword range → the rows of its parts."""
    empty_nodes: list[int]
    own_columns: Sequence[str] = ()
    """The extra columns of CoNLL-U Plus, which have become keys of MISC."""

    def sentence_ids(self) -> list[str | None]:
        return [found[1] if found else None for found in map(_SENTENCE_ID.search, self.preambles)]

    def line_of(self, row: int) -> int:
        sentence = bisect_right(self.starts, row) - 1
        return self.lines[sentence] + row - self.starts[sentence]

    def token_rows(self) -> list[bool]:
        """For each row, whether it is a word of the text: not a part of one, nor an empty node."""
        is_token = [True] * self.starts[-1]
        for row in chain(self.empty_nodes, *self.ranges.values()):
            is_token[row] = False
        return is_token


def read_blocks(path: Path) -> Iterator[SentenceBlock]:
    """The file in blocks of whole sentences. A comment that stands alone goes with the next sentence."""
    first_line, has_text = 0, False
    known_feats = {"_"}
    styles: dict[bool, tuple[int, str]] = {}
    declared = Declaration.of(path)
    for preambles, bodies, lines, sizes in _split_sentences(path):
        if declared:
            preambles = [DECLARATION.sub("", preamble) for preamble in preambles]
            block = _parse(path, preambles, list(map(declared.rewrite, bodies, lines)), lines, sizes)
            block = replace(block, own_columns=declared.own)
        else:
            block = _parse(path, preambles, bodies, lines, sizes)
        new_feats = set(block.columns[FEATS]) - known_feats
        _check_feats(block, new_feats, styles)
        known_feats |= new_feats
        first_line = first_line or block.lines[0]
        has_text = has_text or set(block.columns[FORM]) != {"_"}
        yield block
    if not first_line:
        raise fault(path, 1, "the file is empty: it holds no words. Check that it was copied whole.")
    if not has_text:
        raise fault(
            path,
            first_line,
            "every form is _, so this treebank's text is withheld. Its README says how to obtain the text "
            "and merge it in.",
        )


def block_of(name: str, sentences: Sequence[list[Row]]) -> SentenceBlock:
    """Sentences that are already in memory. `name` stands for the file in an error."""
    bodies = ["\n".join(map("\t".join, rows)) for rows in sentences]
    sizes = list(map(len, sentences))
    lines = [*accumulate((size + 1 for size in sizes[:-1]), initial=1)]
    return _parse(Path(name), [""] * len(bodies), bodies, lines, sizes)


def _split_sentences(path: Path) -> Iterator[tuple[list[str], list[str], list[int], list[int]]]:
    line, pending = 1, ""
    for text in chain(map(_trim_lines, read_pieces(path)), ["\n"]):
        _, *parts, last_preamble, unfinished = _PREAMBLE.split(f"\n\n{pending}{text}")
        preambles, bodies = parts[::2], parts[1::2]
        sizes = [body.count("\n") + 1 for body in bodies]
        lines = []
        for preamble, size in zip(preambles, sizes, strict=True):
            line += preamble.count("\n")
            if size > MAX_SENTENCE_LINES:
                raise long_sentence(path, line)
            lines.append(line)
            line += size + 1
        if bodies:
            yield preambles, bodies, lines, sizes
        comments = last_preamble.lstrip("\n")
        line += len(last_preamble) - len(comments)
        pending = comments + unfinished
        if unfinished.count("\n") > MAX_SENTENCE_LINES or len(pending) > MAX_SENTENCE_CHARACTERS:
            raise long_sentence(path, line + (comments.count("\n") if unfinished else 0))


def _trim_lines(text: str) -> str:
    # Files that were joined keep their byte order marks.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    if not _TRAILING_SPACE.search(text):
        return text
    return "\n".join("" if line.isspace() else line.rstrip(" \t") for line in text.split("\n"))


def _parse(
    path: Path, preambles: list[str], bodies: list[str], lines: list[int], sizes: list[int]
) -> SentenceBlock:
    starts = [0, *accumulate(sizes)]
    # Each line's first cell keeps the line feed, so a line of nine cells cannot borrow from one of eleven.
    cells = "\n".join(["", *bodies]).replace("\n", "\t\n").split("\t")
    columns = [cells[1 + column :: len(COLUMNS)] for column in range(len(COLUMNS))]
    if not (
        len(cells) == 1 + len(COLUMNS) * starts[-1]
        and "".join(columns[ID]).count("\n") == starts[-1]
        and all(map(all, columns))
        and " " not in "".join(columns[UPOS] + columns[DEPREL])
    ):
        _raise_first_fault(path, bodies, lines)

    block = SentenceBlock(path, preambles, bodies, lines, starts, columns, {}, [])
    for line, start, size in zip(lines, starts, sizes, strict=False):
        ids = columns[ID][start : start + size]
        if ids != _PLAIN_IDS[:size]:
            ranges, empty_nodes = find_ranges(path, line, "".join(ids).split("\n")[1:], start)
            block.ranges.update(ranges)
            block.empty_nodes.extend(empty_nodes)
    return block


def _check_feats(block: SentenceBlock, new_feats: set[str], styles: dict[bool, tuple[int, str]]) -> None:
    """`styles` gathers the first line and text of UD's pairs and of UniMorph's tags: a file has one kind."""
    if not all(map(is_feats, new_feats)):
        _raise_first_fault(block.path, block.bodies, block.lines)
    for style in {"=" in text for text in new_feats} - styles.keys():
        row = min(block.columns[FEATS].index(text) for text in new_feats if ("=" in text) == style)
        styles[style] = block.line_of(row), block.columns[FEATS][row]
    if len(styles) > 1:
        raise fault(
            block.path,
            styles[False][0],
            f"FEATS {styles[False][1][:80]!r} is not in UD's Name=Value form, as line {styles[True][0]} is. "
            "Write every word's features the same way.",
        )


def _raise_first_fault(path: Path, bodies: list[str], lines: list[int]) -> None:
    for first_line, body in zip(lines, bodies, strict=True):
        rows = [text.split("\t") for text in body.split("\n")]
        for line, row in enumerate(rows, first_line):
            if cause := row_fault(row):
                raise fault(path, line, cause)
        find_ranges(path, first_line, [row[ID] for row in rows], 0)


@dataclass(frozen=True)
class ConlluSentence:
    line: int
    """The number of the line that holds its first row."""
    comments: list[str]
    rows: list[Row]
    """Every line but the comments: words, multiword ranges and empty nodes."""


def read_sentences(path: Path) -> Iterator[ConlluSentence]:
    """The sentences of a CoNLL-U file, plain or gzip."""
    for block in read_blocks(path):
        for line, preamble, body in zip(block.lines, block.preambles, block.bodies, strict=True):
            comments = [text for text in preamble.split("\n") if text]
            yield ConlluSentence(line, comments, [text.split("\t") for text in body.split("\n")])


NO_VALUE = "_"
_ENDING_LETTERS = 3


class Part(NamedTuple):
    """What a schema may look at in one syntactic word."""

    upos: str
    feats: str
    deprel: str
    ending: str
    """The form's last letters."""


class PackedColumn:
    """A column that few requests read. It is kept as one string for each block, which saves much time and memory."""

    def __init__(self) -> None:
        self._blocks: list[str] = []

    def extend(self, cells: list[str]) -> None:
        self._blocks.append("\t".join(cells))

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(block.split("\t") for block in self._blocks)


class Words:
    """The words of a treebank's files, in columns. Each distinct annotation is stored once, and so is labelled once.

    Relations and endings multiply the distinct annotations, so they are kept only where they are needed.
    """

    def __init__(self, *, with_deprels: bool, with_endings: bool) -> None:
        self.forms: list[str] = []
        self.lemmas, self.misc = PackedColumn(), PackedColumn()
        self.distinct_misc: set[str] = set()
        self.own_columns: set[str] = set()
        self.codes = array("i")  # (words,) an index into `annotations()`
        self.sentence_starts = [0]
        self.sentence_ids: list[str] = []
        self._with_deprels, self._with_endings = with_deprels, with_endings
        # A key is a part's fields, or the codes of a multiword token's parts.
        self._code_of: defaultdict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self._strings: dict[str, str] = {}
        self._hash = hashlib.sha256()
        self._empty_nodes = 0
        self._lone_ranges: list[str] = []

    def add_block(self, block: SentenceBlock) -> None:
        columns = block.columns
        self.own_columns.update(block.own_columns)
        forms, lemmas, misc = columns[FORM], columns[LEMMA], columns[MISC]
        deprels = columns[DEPREL] if self._with_deprels else repeat(NO_VALUE)
        endings = [form[-_ENDING_LETTERS:] for form in forms] if self._with_endings else repeat("")
        codes = self._encode(zip(columns[UPOS], columns[FEATS], deprels, endings, strict=False))
        words_before: Sequence[int] = range(len(self.forms), len(self.forms) + len(forms) + 1)  # by row
        if block.ranges or block.empty_nodes:
            lemmas, misc = lemmas.copy(), misc.copy()
            for row, parts in block.ranges.items():
                codes[row] = self._code_of[tuple(map(codes.__getitem__, parts))]
                lemmas[row] = lemmas[_head(block, parts)]
                misc[row] = "|".join(map(misc.__getitem__, [row, *parts]))
            is_token = block.token_rows()
            forms, lemmas, misc = (list(compress(column, is_token)) for column in (forms, lemmas, misc))
            codes = list(compress(codes, is_token))
            words_before = list(accumulate(is_token, initial=len(self.forms)))
            self._note_oddities(block)
        self._extend(forms, lemmas, misc, codes)
        self.sentence_starts += map(words_before.__getitem__, block.starts[1:])
        names = enumerate(block.sentence_ids(), len(self.sentence_ids) + 1)
        self.sentence_ids += [name or str(number) for number, name in names]
        self._hash.update("\n\n".join([*block.bodies, ""]).encode())

    def end_split(self, split: str) -> None:
        self._hash.update(f"{split}\n\n".encode())

    def annotations(self) -> list[list[Part]]:
        """The parts of each distinct annotation, by code."""
        found: list[list[Part]] = []
        for key in self._code_of:
            found.append([Part(*key)] if isinstance(key[0], str) else [found[code][0] for code in key])
        return found

    def digest(self) -> str:
        """A hash of the rows, sentences and splits. Comments, encoding and compression do not change it."""
        return self._hash.hexdigest()

    def notes(self) -> list[str]:
        notes = []
        if self._lone_ranges:
            notes.append(
                f"{self._lone_ranges[0]} covers one word, and was read as that word (ranges like this: "
                f"{len(self._lone_ranges):,})."
            )
        if self._empty_nodes:
            notes.append(f"Empty nodes are not words of the text, and were dropped: {self._empty_nodes:,}.")
        return notes

    def _encode(self, parts: Iterable[tuple[str, ...]]) -> list[int]:
        return list(map(self._code_of.__getitem__, parts))

    def _extend(self, forms: list[str], lemmas: list[str], misc: list[str], codes: list[int]) -> None:
        shared = self._strings.setdefault  # equal strings become one object
        self.forms += map(shared, forms, forms)
        self.lemmas.extend(lemmas)
        self.misc.extend(misc)
        self.distinct_misc.update(misc)
        self.codes.fromlist(codes)

    def _note_oddities(self, block: SentenceBlock) -> None:
        self._empty_nodes += len(block.empty_nodes)
        for row in [row for row, parts in block.ranges.items() if len(parts) == 1]:
            self._lone_ranges.append(
                f"{block.path.name}, line {block.line_of(row)}: the multiword range {block.columns[ID][row][1:]}"
            )


def _head(block: SentenceBlock, parts: list[int]) -> int:
    """The part on which the others depend: a verb, not its clitic."""
    inside = [block.columns[ID][part][1:] for part in parts]
    for part in parts:
        if block.columns[HEAD][part] not in inside:
            return part
    return parts[0]
