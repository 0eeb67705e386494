"""Two columns, a word and its label, with a blank line after each sentence."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from probing.corpus.text import MAX_SENTENCE_LINES, fault, long_sentence, read_lines
from probing.corpus.words import NO_VALUE

DEFAULT_ATTRIBUTE = "Label"

_WORD_HEADINGS = frozenset({"word", "words", "form", "forms", "token", "tokens", "wordform", "text"})
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_CONLLU_ROW = re.compile(r"[0-9][0-9.-]*(?:\s+\S+){5}")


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
    sentences, starts = _read_pairs(path)
    attribute = _take_heading(sentences)
    notes = []
    if attribute:
        notes.append(f"{path.name}: the first row was read as a header that names the attribute {attribute}.")
        if not sentences[0][0]:
            del sentences[0], starts[0]
    if all(label == NO_VALUE for _, labels in sentences for label in labels):
        cause = "no word has a label. Write a word, a tab (not a comma or a semicolon) and its label."
        raise fault(path, starts[0] if starts else 1, cause)
    if len(sentences) == 1:
        notes.append(
            f"{path.name} has no blank line between sentences, so it was read as a list of words, each "
            "without context."
        )
        words = [([form], [label]) for form, label in zip(*sentences[0], strict=True)]
        return LabelledText(attribute, words, notes)
    for start, (forms, _) in zip(starts, sentences, strict=True):
        if len(forms) > MAX_SENTENCE_LINES:
            raise long_sentence(path, start)
    return LabelledText(attribute, sentences, notes)


def _read_pairs(path: Path) -> tuple[list[tuple[list[str], list[str]]], list[int]]:
    sentences: list[tuple[list[str], list[str]]] = []
    starts = []
    after_blank = True
    for number, line in enumerate(read_lines(path), 1):
        if line.startswith("# ") and "\t" not in line.rstrip():
            continue
        cells = [_unquote(cell.strip(" ")) for cell in line.split("\t")]
        if not any(cells):
            after_blank = True
            continue
        if cause := _row_fault(cells):
            raise fault(path, number, cause)
        if after_blank:
            sentences.append(([], []))
            starts.append(number)
            after_blank = False
        forms, labels = sentences[-1]
        forms.append(cells[0])
        labels.append((cells[1].strip() if len(cells) > 1 else "") or NO_VALUE)
    return sentences, starts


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
            f"{cells[0][:40]!r} has spaces but no tab. Put a tab before the label, or end the line with a "
            "tab if this is one word with no label."
        )
    return None


def _take_heading(sentences: list[tuple[list[str], list[str]]]) -> str | None:
    """A first row such as `word, Animacy` is a header, unless some other word has that label too."""
    if not sentences:
        return None
    forms, labels = sentences[0]
    if forms[0].casefold() not in _WORD_HEADINGS or labels[0] == NO_VALUE:
        return None
    if sum(others.count(labels[0]) for _, others in sentences) > 1:
        return None
    del forms[0]
    return labels.pop(0)
