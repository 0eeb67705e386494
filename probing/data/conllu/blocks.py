"""CoNLL-U in blocks of whole sentences: read exactly, or refused with the line at fault.

A block is split and checked a column at a time, with no Python code run per word. Only one that fails a
check is gone through line by line, to find the place.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

from probing.data.conllu.plus import Declaration
from probing.data.conllu.syntax import (
    COLUMNS,
    DECLARATION,
    DEPREL,
    FEATS,
    FORM,
    ID,
    UPOS,
    Row,
    find_ranges,
    is_feats,
    row_fault,
)
from probing.data.lines import MAX_SENTENCE_CHARACTERS, MAX_SENTENCE_LINES, fault, long_sentence, read_pieces

_PREAMBLE = re.compile(r"\n\n((?:\n+|#.*\n)*+)")
_TRAILING_SPACE = re.compile(r"\n(?<=[^\S\n]\n)")  # begins with a literal, which is quick to search for
_SENTENCE_ID = re.compile(r"^#[ \t]*sent_id[ \t]*=[ \t]*(.+)", re.MULTILINE)
_PLAIN_IDS = [f"\n{number}" for number in range(1, MAX_SENTENCE_LINES + 1)]


@dataclass(frozen=True)
class Block:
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
    """Those of CoNLL-U Plus, which are now keys of MISC."""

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


def read_blocks(path: Path) -> Iterator[Block]:
    """Comments that stand apart go to the next sentence."""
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


def block_of(name: str, sentences: Sequence[list[Row]]) -> Block:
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


def _parse(path: Path, preambles: list[str], bodies: list[str], lines: list[int], sizes: list[int]) -> Block:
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

    block = Block(path, preambles, bodies, lines, starts, columns, {}, [])
    for line, start, size in zip(lines, starts, sizes, strict=False):
        ids = columns[ID][start : start + size]
        if ids != _PLAIN_IDS[:size]:
            ranges, empty_nodes = find_ranges(path, line, "".join(ids).split("\n")[1:], start)
            block.ranges.update(ranges)
            block.empty_nodes.extend(empty_nodes)
    return block


def _check_feats(block: Block, new_feats: set[str], styles: dict[bool, tuple[int, str]]) -> None:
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
