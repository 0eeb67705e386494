"""CoNLL-U a sentence at a time, with every line as written, for code that writes it back."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from probing.corpus.blocks import read_blocks
from probing.corpus.rows import COLUMNS, DEPREL, FEATS, FORM, ID, MISC, UPOS, Row

__all__ = ["COLUMNS", "DEPREL", "FEATS", "FORM", "ID", "MISC", "UPOS", "Row", "Sentence", "read_sentences"]


@dataclass(frozen=True)
class Sentence:
    line: int
    """The number of the line that holds its first row."""
    comments: list[str]
    rows: list[Row]
    """Every line but the comments: words, multiword ranges and empty nodes."""


def read_sentences(path: Path) -> Iterator[Sentence]:
    """The sentences of a CoNLL-U file, plain or gzip."""
    for block in read_blocks(path):
        for line, preamble, body in zip(block.lines, block.preambles, block.bodies, strict=True):
            comments = [text for text in preamble.split("\n") if text]
            yield Sentence(line, comments, [text.split("\t") for text in body.split("\n")])
