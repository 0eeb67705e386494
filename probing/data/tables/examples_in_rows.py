"""The spans that a table's rows hold, each with its labels as written."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import PurePath
from typing import Any
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu.words import NO_VALUE
from probing.data.conversations import Conversation, Text, conversation_in, holds_messages
from probing.data.inputs import Spans
from probing.data.lines import MAX_LINE_CHARACTERS, MAX_SENTENCE_LINES
from probing.data.tables.roles import ENDS, STARTS, Roles
from probing.data.tables.table import Rows, as_text
from probing.errors import DimprobeError

_LABEL_KEYS = ("label", "labels", "type", "tag", "entity", "entity_group", "entity_type", "category", "class")
_SPAN_KEYS = STARTS, ENDS, _LABEL_KEYS, ("text", "word", "mention")
_HOW_TO_COUNT = "Count characters from 0, and end after the last one."


@dataclass(frozen=True)
class Found:
    spans: Spans
    labels: dict[str, list[str]]  # by column, (spans,) empty for none
    rows: NDArray[np.int64]  # (texts,) the row that gives each its split and its group
    notes: list[str] = field(default_factory=list)


def examples_in(rows: Rows, roles: Roles) -> Found:
    _check_short_rows(rows, roles)
    read = {"word": _words, "tokens": _token_lists, "text": _texts, "span": _span_rows, "spans": _span_lists}
    return read[roles.shape](rows, roles)


def _check_short_rows(rows: Rows, roles: Roles) -> None:
    """Only a word, in a table of two columns, may stand without its label."""
    for table in rows.tables:
        for row in table.short_rows:
            cells = [column[row] for column in table.columns.values()]
            if roles.shape != "word" or len(cells) > 2 or " " in cells[0].strip():
                raise table.fault(
                    row,
                    f"expected {len(cells)} columns but found fewer, in a row that begins {cells[0][:40]!r}. "
                    "Separate its cells as in the other rows, and put quotation marks around a cell with a line break.",
                )


def _labels(cells: list[Any]) -> list[str]:
    """A list of one label is that label. A no-break space must not make another value."""
    cells = [(cell[0] if len(cell) == 1 else None) if isinstance(cell, list) else cell for cell in cells]
    written = [cell if isinstance(cell, str) else as_text(cell) for cell in cells]
    tidy = {label: " ".join(label.split()) for label in set(written)}
    tidy = {label: "" if short == NO_VALUE else short for label, short in tidy.items()}
    return list(map(tidy.__getitem__, written))


def _words(rows: Rows, roles: Roles) -> Found:
    forms = [as_text(cell).strip(" ") for cell in rows[roles.text]]
    if "" in forms:
        raise rows.fault(forms.index(""), f"a label with no word: {roles.text} is empty. Fill it in.")
    starts, notes = [], []
    for table, first in zip(rows.tables, rows.starts, strict=False):
        breaks = _changes(table.columns[roles.places[0]]) if roles.places else table.breaks
        if not breaks and not roles.places:
            notes.append(
                f"{PurePath(table.source).name} has no blank line between sentences, so it was read as a list of "
                "words, each without context."
            )
            breaks = list(range(1, len(table)))
        starts += [first + row for row in (0, *(breaks or ()))]
    for start, stop in pairwise([*starts, len(forms)]):
        if stop - start > MAX_SENTENCE_LINES:
            cause = f"this sentence is over the limit of {MAX_SENTENCE_LINES:,} lines."
            raise rows.fault(start, f"{cause} Put a blank line after each sentence.")
    labels = {heading: _labels(rows[heading]) for heading in roles.labels}
    return Found(Spans(forms, np.array([*starts, len(forms)])), labels, np.array(starts), notes)


def _changes(cells: list[Any]) -> list[int]:
    """Where a new sentence begins. Its number may stand on its first row alone."""
    filled = [(row, cell) for row, cell in enumerate(cells) if cell not in (None, "")]
    return [row for (_, before), (row, cell) in pairwise(filled) if cell != before]


def _token_lists(rows: Rows, roles: Roles) -> Found:
    sentences = [cell or [] for cell in rows[roles.text]]
    columns = {heading: rows[heading] for heading in roles.labels}
    for row, words in enumerate(sentences):
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise rows.fault(row, f"{roles.text} is {words!r:.40}. Give a list of words.")
        if len(words) > MAX_SENTENCE_LINES:
            raise rows.fault(row, f"this text is over the limit of {MAX_SENTENCE_LINES:,} words. Split it.")
        for heading, cells in columns.items():
            if not isinstance(cells[row] or [], list) or len(cells[row] or []) != len(words):
                cause = f"there are {len(words)} words, and {heading} is {cells[row]!r:.60}."
                raise rows.fault(row, f"{cause} Give a label for each.")
    kept = [row for row, words in enumerate(sentences) if words]
    labels = {name: _labels([tag for row in kept for tag in cells[row]]) for name, cells in columns.items()}
    notes = [f"Rows with no words, passed over: {len(rows) - len(kept):,}."] if len(kept) < len(rows) else []
    return Found(Spans.of_words(sentences[row] for row in kept), labels, np.array(kept, np.int64), notes)


def _written(rows: Rows, heading: str) -> list[Text]:
    texts: list[Any] = [cell if isinstance(cell, Sized) else as_text(cell) for cell in rows[heading]]
    if holds_messages(rows.first(heading)):
        texts = [_conversation(rows, row, cell) for row, cell in enumerate(texts)]
    for row, text in enumerate(texts):
        if not isinstance(text, Text):
            raise rows.fault(row, f"{heading} is {text!r:.40}. Give a text.")
        if len(str(text)) > MAX_LINE_CHARACTERS:
            raise rows.fault(row, f"over the limit of {MAX_LINE_CHARACTERS:,} characters. Split this text.")
    return texts


def _conversation(rows: Rows, row: int, cell: Any) -> Conversation:
    try:
        return conversation_in(cell or [])
    except DimprobeError as error:
        raise rows.fault(row, str(error)) from None


def _texts(rows: Rows, roles: Roles) -> Found:
    columns = {heading: rows[heading] for heading in roles.labels}
    notes = [
        f"{heading}: rows that list several labels, and so have none: {several:,}."
        for heading, cells in columns.items()
        if (several := sum(isinstance(cell, list) and len(cell) > 1 for cell in cells))
    ]
    spans = Spans.of_whole_texts(_written(rows, roles.text))
    texts = spans.forms
    oddities = {
        "begin or end with white space": sum(text != text.strip() for text in texts),
        "are not in Unicode's composed form (NFC)": sum(not is_normalized("NFC", text) for text in texts),
    }
    notes += [
        f"Texts that {odd}, and are read as written: {count:,}." for odd, count in oddities.items() if count
    ]
    labels = {heading: _labels(cells) for heading, cells in columns.items()}
    return Found(spans, labels, np.arange(len(rows)), notes)


def _offsets(rows: Rows, row: int, text: str, start: Any, end: Any) -> tuple[int, int]:
    numbers = [as_text(cell).strip().removesuffix(".0") for cell in (start, end)]
    if all(number.isdecimal() and len(number) < 10 for number in numbers):
        first, after = map(int, numbers)
        if after <= len(text) and text[first:after].strip():
            return first, after
    cause = f"the span from {start!r:.20} to {end!r:.20} is empty or not within its text of {len(text):,}"
    raise rows.fault(row, f"{cause} characters. {_HOW_TO_COUNT} If these are not offsets, add --no-spans.")


def _span_rows(rows: Rows, roles: Roles) -> Found:
    """Each row stays a text of its own, since it has its own split and group."""
    texts = _written(rows, roles.text)
    places = zip(map(str, texts), rows[roles.places[0]], rows[roles.places[1]], strict=True)
    offsets = [[_offsets(rows, row, *place)] for row, place in enumerate(places)]
    labels = {heading: _labels(rows[heading]) for heading in roles.labels}
    return Found(Spans.within(texts, offsets), labels, np.arange(len(rows)))


def _span_lists(rows: Rows, roles: Roles) -> Found:
    texts, offsets, labels = _written(rows, roles.text), [], []
    for row, (text, cell) in enumerate(zip(texts, rows[roles.places[0]], strict=True)):
        spans = sorted(_listed_spans(rows, row, str(text), cell), key=lambda span: span[0])
        offsets.append([place for place, _ in spans])
        labels.append([label for _, label in spans])
    kept = [row for row, places in enumerate(offsets) if places]
    notes = [f"Texts with no spans, passed over: {len(rows) - len(kept):,}."] if len(kept) < len(rows) else []
    return Found(
        Spans.within([texts[row] for row in kept], [offsets[row] for row in kept]),
        {roles.places[0]: _labels(list(chain.from_iterable(labels)))},
        np.array(kept, np.int64),
        notes,
    )


def _listed_spans(rows: Rows, row: int, text: str, cell: Any) -> Iterator[tuple[tuple[int, int], Any]]:
    """A list of objects or of [start, end, label], one object, or Hugging Face's object of lists."""
    if isinstance(cell, dict) and all(isinstance(each, list) for each in cell.values()):
        # A list that nothing reads, such as one of comments, may be empty.
        lists = {key: cell[key] for key in chain(*_SPAN_KEYS) if key in cell} or cell
        if len(set(map(len, lists.values()))) > 1:
            lengths = ", ".join(f"{key} has {len(each)}" for key, each in lists.items())
            raise rows.fault(row, f"the spans' lists differ in length: {lengths}. Correct them.")
        cell = [dict(zip(lists, span, strict=True)) for span in zip(*lists.values(), strict=True)]
    for span in cell if isinstance(cell, list) else [cell] if cell else []:
        if isinstance(span, list | tuple) and len(span) == 3:
            span = dict(zip(("start", "end", "label"), span, strict=True))
        if not isinstance(span, dict):
            raise rows.fault(row, f"a span is {span!r:.40}. Give its start, end and label.")
        start, end, label, quoted = (
            next((span[key] for key in keys if key in span), None) for keys in _SPAN_KEYS
        )
        first, after = _offsets(rows, row, text, start, end)
        if isinstance(quoted, str) and quoted.strip() != text[first:after].strip():
            cause = f"characters {first} to {after} are {text[first:after]!r:.40}, and the span says"
            raise rows.fault(row, f"{cause} {quoted!r:.40}. {_HOW_TO_COUNT}")
        yield (first, after), label
