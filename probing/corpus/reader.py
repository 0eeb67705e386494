"""CoNLL-U a sentence at a time, with every line as written, for code that writes it back."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from probing.corpus.blocks import read_blocks
from probing.corpus.rows import DEPREL, DEPS, FEATS, FORM, HEAD, ID, LEMMA, MISC, UPOS, XPOS, Row

__all__ = [
    "DEPREL", "DEPS", "FEATS", "FORM", "HEAD", "ID", "LEMMA", "MISC", "UPOS", "XPOS",
    "Row", "Sentence", "Token", "read_sentences",
]  # fmt: skip


@dataclass(frozen=True)
class Token:
    """A word of the text. A multiword token has its range line as `surface`, and several parts."""

    surface: Row
    parts: list[Row]


@dataclass(frozen=True)
class Sentence:
    id: str | None
    line: int
    """The number of the line that holds its first row."""
    comments: list[str]
    rows: list[Row]
    """Every line but the comments: words, multiword ranges and empty nodes."""
    _tokens: list[Token]

    def tokens(self) -> list[Token]:
        """The words as the text has them, one for each word of a corpus. Empty nodes are left out."""
        return self._tokens


def read_sentences(path: Path) -> Iterator[Sentence]:
    """The sentences of a CoNLL-U file, plain or gzip."""
    for block in read_blocks(path):
        is_token = block.token_rows()
        rows = [line.split("\t") for body in block.bodies for line in body.split("\n")]
        for number, name in enumerate(block.sentence_ids()):
            start, stop = block.starts[number : number + 2]
            tokens = [
                Token(rows[row], [rows[part] for part in block.ranges.get(row, [row])])
                for row in range(start, stop)
                if is_token[row]
            ]
            comments = [line for line in block.preambles[number].split("\n") if line]
            yield Sentence(name, block.lines[number], comments, rows[start:stop], tokens)
