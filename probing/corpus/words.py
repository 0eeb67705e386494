"""The words of a treebank's files, gathered in columns before any schema is applied."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, repeat
from pathlib import Path
from sys import intern
from typing import NamedTuple

from probing.corpus.reader import DEPREL, FEATS, FORM, HEAD, ID, LEMMA, MISC, UPOS, Sentence, Token

NO_VALUE = "_"
_ENDING_LETTERS = 3


class Part(NamedTuple):
    """What a schema may look at in one syntactic word."""

    upos: str
    feats: str
    deprel: str
    ending: str
    """The form's last letters, for languages whose conventions need them. Otherwise empty."""


class Words:
    """Grows as files are read. Each distinct annotation is stored once, and so is labelled once."""

    def __init__(self, *, with_endings: bool = False) -> None:
        self.forms: list[str] = []
        self.lemmas: list[str] = []
        self.misc: list[str] = []
        self.codes = array("i")  # (words,) an index into `annotations()`
        self.sentence_starts = [0]
        self.sentence_ids: list[str] = []
        self.empty_nodes = 0
        self._with_endings = with_endings
        # A key is the fields of each part, end to end: plain tuples are the quickest to build and hash.
        self._code_of: defaultdict[tuple[str, ...], int] = defaultdict(count().__next__)
        self._hash = hashlib.sha256()
        self._lone_ranges: list[str] = []

    def add_conllu(self, path: Path, sentences: Iterable[Sentence]) -> None:
        for sentence in sentences:
            if sentence.is_plain:
                self._add_plain(sentence.columns)
            else:
                self._add_tokens(path, sentence)
            self._end_sentence(sentence.id, "\t".join(map("\t".join, sentence.columns)))

    def add_labelled(self, sentences: Iterable[tuple[list[str], list[str]]]) -> None:
        """Sentences of forms and their labels, each label standing as the word's FEATS."""
        for forms, labels in sentences:
            blank = [NO_VALUE] * len(forms)
            self._extend(forms, blank, blank, zip(blank, labels, blank, repeat("")))
            self._end_sentence(None, "\t".join(forms + labels))

    def end_split(self, split: str) -> None:
        self._hash.update(f"{split}\n\n".encode())

    def annotations(self) -> list[list[Part]]:
        """The parts of each distinct annotation, by code."""
        size = len(Part._fields)
        return [[Part(*key[at : at + size]) for at in range(0, len(key), size)] for key in self._code_of]

    def digest(self) -> str:
        return self._hash.hexdigest()

    def notes(self) -> list[str]:
        notes = []
        if self._lone_ranges:
            notes.append(
                f"{self._lone_ranges[0]} covers one word, and was read as that word (ranges like this: "
                f"{len(self._lone_ranges):,})."
            )
        if self.empty_nodes:
            notes.append(f"Empty nodes are not words of the text, and were dropped: {self.empty_nodes:,}.")
        return notes

    def _add_plain(self, columns: list[tuple[str, ...]]) -> None:
        endings = map(self._ending, columns[FORM]) if self._with_endings else repeat("")
        keys = zip(columns[UPOS], columns[FEATS], columns[DEPREL], endings, strict=False)
        self._extend(columns[FORM], columns[LEMMA], columns[MISC], keys)

    def _add_tokens(self, path: Path, sentence: Sentence) -> None:
        self.empty_nodes += "".join(sentence.columns[ID]).count(".")
        forms, lemmas, misc, keys = [], [], [], []
        for token in sentence.tokens():
            surface, parts = token.surface, token.parts
            forms.append(surface[FORM])
            if surface is parts[0]:
                lemmas.append(surface[LEMMA])
                misc.append(surface[MISC])
                keys.append(self._key(surface))
                continue
            lemmas.append(_head_lemma(token))
            misc.append("|".join(row[MISC] for row in (surface, *parts)))
            keys.append(tuple(field for row in parts for field in self._key(row)))
            if len(parts) == 1:
                line = sentence.line + sentence.columns[ID].index(surface[ID])
                self._lone_ranges.append(f"{path.name}, line {line}: the multiword range {surface[ID]}")
        self._extend(forms, lemmas, misc, keys)

    def _key(self, row: list[str]) -> tuple[str, ...]:
        return row[UPOS], row[FEATS], row[DEPREL], self._ending(row[FORM]) if self._with_endings else ""

    @staticmethod
    def _ending(form: str) -> str:
        return form[-_ENDING_LETTERS:]

    def _extend(
        self,
        forms: Sequence[str],
        lemmas: Sequence[str],
        misc: Sequence[str],
        keys: Iterable[tuple[str, ...]],
    ) -> None:
        self.forms += map(intern, forms)
        self.lemmas += map(intern, lemmas)
        self.misc += map(intern, misc)
        self.codes.extend(map(self._code_of.__getitem__, keys))

    def _end_sentence(self, name: str | None, content: str) -> None:
        self.sentence_ids.append(name or str(len(self.sentence_starts)))
        self.sentence_starts.append(len(self.forms))
        self._hash.update(f"{content}\n".encode())


def _head_lemma(token: Token) -> str:
    """The lemma of the part on which the others depend: a verb's, not its clitic's."""
    inside = {row[ID] for row in token.parts}
    return next((row for row in token.parts if row[HEAD] not in inside), token.parts[0])[LEMMA]
