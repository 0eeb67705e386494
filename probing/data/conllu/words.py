"""The words of a treebank's files, gathered in columns before any schema is applied."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, count, repeat
from typing import Any, NamedTuple

from probing.data.conllu.blocks import Block
from probing.data.conllu.syntax import DEPREL, FEATS, FORM, HEAD, ID, LEMMA, MISC, UPOS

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
    """A column that few requests read. As one text for each block it costs far less time and memory."""

    def __init__(self) -> None:
        self._blocks: list[str] = []

    def extend(self, cells: list[str]) -> None:
        self._blocks.append("\t".join(cells))

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(block.split("\t") for block in self._blocks)


class Words:
    """Grows as files are read. Each distinct annotation is stored once, and so is labelled once.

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

    def add_block(self, block: Block) -> None:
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
        """Of the rows, sentences and splits. Comments, encoding and compression do not change it."""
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

    def _note_oddities(self, block: Block) -> None:
        self._empty_nodes += len(block.empty_nodes)
        for row in [row for row, parts in block.ranges.items() if len(parts) == 1]:
            self._lone_ranges.append(
                f"{block.path.name}, line {block.line_of(row)}: the multiword range {block.columns[ID][row][1:]}"
            )


def _head(block: Block, parts: list[int]) -> int:
    """The part on which the others depend: a verb, not its clitic."""
    inside = [block.columns[ID][part][1:] for part in parts]
    for part in parts:
        if block.columns[HEAD][part] not in inside:
            return part
    return parts[0]
