"""From the tables of each split to a dataset: their labelled spans, and an account of how they were read."""

import hashlib
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, compress, pairwise, repeat
from pathlib import PurePath
from typing import Any
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu import NO_VALUE
from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.inputs import Conversation, Inputs, Spans, Text, conversation_in, holds_messages
from probing.data.lines import MAX_LINE_CHARACTERS, MAX_SENTENCE_LINES
from probing.data.media import UNREADABLE, Media
from probing.data.sources import SPLIT_CODES, split_named
from probing.data.tables.files import with_files
from probing.data.tables.formats import Tables
from probing.data.tables.layouts import with_one_text
from probing.data.tables.roles import (
    ENDS,
    STARTS,
    Choices,
    Roles,
    find_roles,
    holds_text,
    other_readings,
    split_cells,
)
from probing.data.tables.table import MODEL_LABELLED_COLUMN, Rows, as_text, is_numeric, read_numerals
from probing.data.values import (
    OFTEN,
    are_tags,
    as_lists,
    conflicting,
    entities_in,
    groups_of,
    numbered,
    text_numbers,
    unescaped,
    values_of,
    without_missing,
)
from probing.errors import DimprobeError, dataset_error
from probing.wording import excerpt, listing

_LABEL_KEYS = ("label", "labels", "type", "tag", "entity", "entity_group", "entity_type", "category", "class")
_SPAN_KEYS = STARTS, ENDS, _LABEL_KEYS, ("text", "word", "mention")
_HOW_TO_TIME = "Give the start and the end in seconds. To read whole files, add --no-spans."
_LATE_BY_ROUNDING = 0.05  # seconds
_HOW_TO_COUNT = "Count characters from 0, and end after the last one."


@dataclass(frozen=True)
class Found:
    spans: Inputs
    labels: dict[str, list[str]]  # by column, (spans,) empty for none
    rows: NDArray[np.int64]  # (texts,) the row that gives each its split and its group
    notes: list[str] = field(default_factory=list)


def examples_in(rows: Rows, roles: Roles) -> Found:
    _check_short_rows(rows, roles)
    read = {"word": _words, "tokens": _token_lists, "text": _texts, "span": _span_rows, "spans": _span_lists}
    return (_files if roles.shape == "file" else read[roles.shape])(rows, roles)


def _check_short_rows(rows: Rows, roles: Roles) -> None:
    """Refuse rows with too few cells. Only in a table of words and labels may a word stand alone."""
    for table in rows.tables:
        for row in table.short_rows:
            cells = [str(column[row]) for column in table.columns.values()]
            if roles.shape != "word" or len(cells) > 2 or " " in cells[0].strip():
                raise table.fault(
                    row,
                    f"expected {len(cells)} columns but found fewer, in a row that begins {cells[0][:40]!r}. "
                    "Separate its cells as in the other rows, and put quotation marks around a cell with a line break.",
                )


def _labels(cells: list[Any]) -> list[str]:
    """The cells as labels. A list of one label becomes that label, and a no-break space becomes a space."""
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
    if (
        set(map(type, rows[heading])) == {str}
        and not holds_messages(rows.first(heading))
        and max(map(len, rows[heading])) <= MAX_LINE_CHARACTERS
    ):
        return rows[heading]
    texts: list[Any] = [cell if isinstance(cell, Sized) else as_text(cell) for cell in rows[heading]]
    if holds_messages(rows.first(heading)):
        tools = next((rows[each] for each in rows.headed(["tools"])), [None] * len(texts))
        texts = [_conversation(rows, row, cell, tools[row]) for row, cell in enumerate(texts)]
    for row, text in enumerate(texts):
        if not isinstance(text, Text):
            raise rows.fault(row, f"{heading} is {text!r:.40}. Give a text.")
        if len(str(text)) > MAX_LINE_CHARACTERS:
            raise rows.fault(row, f"over the limit of {MAX_LINE_CHARACTERS:,} characters. Split this text.")
    return texts


def _conversation(rows: Rows, row: int, cell: Any, tools: Any) -> Conversation:
    try:
        return conversation_in(cell if len(cell) else [], tools)
    except DimprobeError as error:
        raise rows.fault(row, str(error)) from None


def _texts(rows: Rows, roles: Roles) -> Found:
    columns = {heading: as_lists(rows[heading]) for heading in roles.labels}
    notes = [
        f"{heading}: rows that list several labels, and so have none: {several:,}."
        for heading, cells in columns.items()
        if (several := sum(isinstance(cell, list) and len(cell) > 1 for cell in cells))
    ]
    written = _written(rows, roles.text)
    if MODEL_LABELLED_COLUMN in rows.headings:  # The probe must read the very questions that were asked.
        written = [unescaped(each) if isinstance(each, str) else each for each in written]
    spans = Spans.of_whole_texts(written)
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


def _files(rows: Rows, roles: Roles) -> Found:
    """Rows with times that follow each other in one recording, split and group share one pass of the model."""
    files, firsts, times = rows[roles.text], np.arange(len(rows)), None
    if roles.places:
        keys = [files, *(rows[each] for each in (roles.split, roles.group) if each)]
        tables = np.searchsorted(rows.starts, firsts, side="right")
        firsts = np.array([0, *_changes(list(zip(tables, *keys, strict=True)))])
        cells = zip(*(rows[each] for each in roles.places), strict=True)
        times = np.array([[_seconds(rows, row, cell) for cell in pair] for row, pair in enumerate(cells)])
    media = Media.of([files[row] for row in firsts], np.append(firsts, len(rows)), times)
    if 2 * media.is_readable.sum() < len(media):
        raise dataset_error(
            f"Most files of {rows.source} are of no use. {media.notes()[0]} Mend or remove them."
        )
    if times is not None:
        lengths = media.spread(np.array([each.seconds for each in media.examined]))
        fits = (times[:, 0] < np.minimum(times[:, 1], lengths)) & (times[:, 1] <= lengths + _LATE_BY_ROUNDING)
        for row in np.flatnonzero(media.is_readable & ~fits)[:1].tolist():
            cause = f"{media.preview(row)} is empty, or not within its recording of {lengths[row]:.2f} s."
            raise rows.fault(row, f"{cause} {_HOW_TO_TIME}")
    return Found(media, {heading: _labels(rows[heading]) for heading in roles.labels}, firsts, media.notes())


def _seconds(rows: Rows, row: int, cell: Any) -> float:
    if not is_numeric([written := as_text(cell).strip()]) or written.startswith("-"):
        raise rows.fault(row, f"{written[:40]!r} is not a time. {_HOW_TO_TIME}")
    return float(written.replace(",", "."))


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


DEFAULT_ATTRIBUTE = "Label"
_FEW_WORDS, _MOST_LISTED = 20, 5


def dataset_of_tables(name: str, tables: Tables, choices: Choices, *, labelled: bool = True) -> Dataset:
    """A dataset from the tables of each split. New text for a fitted probe need not be `labelled`."""
    tables, choices = with_one_text(*with_files(tables, choices))
    rows = Rows.of(tables)
    roles = find_roles(rows, choices, labelled=labelled)
    if len(tables) > 1:  # Files that are named for their splits win over a column.
        roles = replace(roles, split=None)
    found = examples_in(rows, roles)
    unit = found.spans.unit if isinstance(found.spans, Media) else roles.unit
    if not rows.has_header and len(found.labels) == 1 and not roles.spare:
        found = replace(found, labels={DEFAULT_ATTRIBUTE: next(iter(found.labels.values()))})
    if labelled and not any(map(any, found.labels.values())):
        remedy = f"Write each {unit}, a tab or a comma, and its label."
        if roles.shape == "file":
            remedy = "Put each class in a folder of its own, or add a metadata.csv with file_name and label."
        raise rows.fault(0, f"no {unit} has a label. {remedy}")
    tags = {name: labels for name, labels in found.labels.items() if unit == "word" and are_tags(labels)}
    # Values are classes, so naming some says what a column of decimals holds.
    label_type = choices.label_type or ("class" if choices.values else None)
    numerals = read_numerals(found.labels, label_type, partial(_fault_at, rows, roles, found))
    classes = {
        name: labels if unit == "word" else without_missing(labels, choices.values)
        for name, labels in found.labels.items()
        if name not in numerals.columns
    }
    values, merged, warnings = values_of(classes, tags, choices.values)
    notes = [note for table in rows.tables for note in table.notes]
    if labelled:
        notes.append(_reading_note(rows, roles, found))
        warnings += [*other_readings(rows, roles, choices), *_doubts(rows, roles, found.spans)]
    notes += found.notes + merged + numerals.notes
    found = replace(found, labels=found.labels | values | numerals.columns)
    if labelled and unit == "text":
        notes += _check_copies(rows, roles, found)
    if choices.entities and unit != "span":
        found, unit = _whole_entities(rows, found, tags), "span"

    split = _splits(rows, roles, tables)[found.rows]
    groups, regrouped = _groups(rows, roles, found)
    dataset = Dataset(
        name=name,
        language=None,
        digest=_digest(found, split, groups if roles.group else None),
        spans=found.spans,
        packed_lemmas=[NO_VALUE] * len(found.spans),
        labels=_mappings(found),
        split=found.spans.spread(split.clip(0)),
        text_ids=list(map(str, range(1, found.spans.input_count + 1))),
        notes=(*notes, *regrouped),
        warnings=(*warnings, *numerals.warnings),
        numeric=tuple(name for name in numerals.columns if name in found.labels),
        on_request=tuple(roles.spare),
        model_labelled=MODEL_LABELLED_COLUMN in rows.headings,
        unit=unit,
        groups=groups,
        group_column=roles.group,
        text_column=roles.text if rows.has_header else None,
    )
    dataset = dataset.without_spans(found.spans.spread(split == UNUSED), "no split")
    if unit == "word" or not labelled:
        return dataset
    if isinstance(found.spans, Media):
        dataset = dataset.without_spans(~found.spans.is_readable, UNREADABLE)
    dataset = dataset.without_spans(np.array([not form.strip() for form in found.spans.forms]), "no text")
    return dataset.without_spans(np.array([not labels for labels in dataset.labels]), "no label")


def _fault_at(rows: Rows, roles: Roles, found: Found, span: int, cause: str) -> DimprobeError:
    return rows.fault(
        span if roles.shape in ("word", "file") else int(found.spans.spread(found.rows)[span]), cause
    )


def _reading_note(rows: Rows, roles: Roles, found: Found) -> str:
    """A note that says which columns were read as what, with the first labelled example."""
    span = next(at for at, labels in enumerate(zip(*found.labels.values(), strict=True)) if any(labels))
    header = "the first row was read as a header" if rows.has_header else "there is no header"
    labels = ", ".join(f"{name} {excerpt(column[span], 40)!r}" for name, column in found.labels.items())
    inputs = "files" if roles.shape == "file" else "words" if roles.unit == "word" else "texts"
    sentences = [
        f"{PurePath(rows.source).name}: {f'{header}. The' if rows.is_grid else 'the'} "
        f"{inputs} are in {roles.text}, and their labels in "
        f"{', '.join(roles.labels or roles.places)}.",
        (
            f"The examples are spans, with offsets in {' and '.join(roles.places)}."
            if roles.unit == "span"
            else ""
        ),
        roles.split and f"The splits are in {roles.split}.",
        f"Not read as labels: {listing(roles.spare, _MOST_LISTED)}." if roles.spare else "",
        f"The first example is {excerpt(found.spans.preview(span), 60)!r}, with {labels}.",
    ]
    return " ".join(filter(None, sentences))


def _doubts(rows: Rows, roles: Roles, spans: Inputs) -> Iterator[str]:
    if roles.unit == "span" and isinstance(spans, Spans) and spans.offsets is not None:
        places = zip(spans.spread(np.array(spans.written, object)), spans.offsets.tolist(), strict=True)
        edges = ([text[at - 1 : at + 1] for at in ends] for text, ends in places if " " in text)
        if 10 * (cut := sum(any(edge[1:] and edge.isalnum() for edge in two) for two in edges)) > len(spans):
            yield f"Spans that cut through a word: {cut:,}. If these are not character offsets, add --no-spans."
    if roles.shape == "word" and not rows.has_header and rows.headings[1:] == roles.labels[:1]:
        word, labels = spans.forms[0], rows[roles.labels[0]]
        if len(labels) > _FEW_WORDS and labels.count(labels[0]) == 1:
            yield f"Only the first word, {word!r}, has its label. If that row is a header, begin it with word."


def _check_copies(rows: Rows, roles: Roles, found: Found) -> Iterator[str]:
    """Refuse identical texts that often differ in label if an unread column explains it, and otherwise note them."""
    texts = numbered(found.spans.forms)
    if texts.max() + 1 > (1 - OFTEN / 2) * len(texts):
        return
    for attribute, cells in found.labels.items():
        labels, labelled = numbered(cells), np.array(list(map(bool, cells)))
        if not labelled.any() or (share := conflicting(texts[labelled], labels[labelled]).mean()) < OFTEN:
            continue
        trouble = f"{share:.0%} of the rows have the same {roles.text} as one with another {attribute}"
        for heading in (each for each in rows.headings if each != roles.text and holds_text(rows, each)):
            both = numbered(zip(texts.tolist(), map(str, rows[heading]), strict=True))
            if (
                heading not in roles.labels
                and conflicting(both[labelled], labels[labelled]).mean() < share / 2
            ):
                raise DimprobeError(
                    f"{rows.source}: {trouble}, and {heading} tells them apart. Read both: --text-column "
                    f"{shlex.quote(roles.text)} --text-column {shlex.quote(heading)}.",
                    field="text_column",
                )
        yield f"{trouble}, so no probe can be right on all."


def _whole_entities(rows: Rows, found: Found, tags: dict[str, list[str]]) -> Found:
    """A sentence becomes its words with a space between them."""
    if not tags:
        raise DimprobeError(f"{rows.source} has no BIO tags. Leave out --entities.", field="entities")
    texts, offsets, kept, entities = [], [], [], []
    for text, (first, stop) in enumerate(pairwise(found.spans.starts.tolist())):
        by_place: defaultdict[tuple[int, int], dict[str, str]] = defaultdict(dict)
        for attribute, column in tags.items():
            types = found.labels[attribute][first:stop]
            for start, end in entities_in(column[first:stop], types):
                by_place[start, end][attribute] = types[start]
        if by_place:
            words = found.spans.forms[first:stop]
            begins = [0, *accumulate(len(word) + 1 for word in words)]
            texts.append(" ".join(words))
            offsets.append([(begins[start], begins[end] - 1) for start, end in sorted(by_place)])
            entities += [by_place[place] for place in sorted(by_place)]
            kept.append(text)
    labels = {attribute: [entity.get(attribute, "") for entity in entities] for attribute in tags}
    return Found(Spans.within(texts, offsets), labels, found.rows[kept])


def _splits(rows: Rows, roles: Roles, tables: Tables) -> NDArray[np.int8]:
    """Each row's split, or UNUSED where its cell is blank."""
    if roles.split is None:
        sizes = [sum(map(len, parts)) for parts in tables.values()]
        return np.repeat(np.array(list(map(SPLITS.index, tables)), np.int8), sizes)
    cells = split_cells(rows, roles.split)
    split_of = {cell: split_named(cell) or SPLIT_CODES.get(cell.lower()) for cell in dict.fromkeys(cells)}
    for cell, split in split_of.items():
        if not split and (cell or "train" not in split_of.values()):
            cause = f"{roles.split} is {cell[:40]!r}. Write train, dev or test, or rename the column."
            raise rows.fault(cells.index(cell), cause)
    # As with a lone file, a lone split is all that there is to train on.
    several = len(set(split_of.values())) > 1
    number = {cell: SPLITS.index(split) * several if split else UNUSED for cell, split in split_of.items()}
    return np.array([number[cell] for cell in cells], np.int8)


def _groups(rows: Rows, roles: Roles, found: Found) -> tuple[NDArray[np.int64] | None, list[str]]:
    """Each text's group. Without a column of groups, equal texts form one. Running words have none."""
    if roles.group is None:
        is_running = roles.shape == "word" and not found.spans.as_texts().written
        return None if is_running else text_numbers(found.spans), []
    cells = rows[roles.group]
    names = [as_text(cells[row]).strip() for row in found.rows.tolist()]
    if "" in names:
        raise rows.fault(found.rows[names.index("")], f"{roles.group} is empty. Give every row a group.")
    return groups_of(roles.group, names)


def _mappings(found: Found) -> list[Mapping[str, str]]:
    """Spans with the same labels share one mapping."""
    keys = list(zip(*found.labels.values(), strict=True)) if found.labels else [()] * len(found.spans)
    shared = {key: dict(compress(zip(found.labels, key, strict=True), key)) for key in set(keys)}
    return list(map(shared.__getitem__, keys))


def _digest(found: Found, split: NDArray[np.int8], groups: NDArray[np.int64] | None) -> str:
    """A hash of the spans, labels, splits and groups, but not of the format, the headings or the columns' order."""
    spans, digest = found.spans, hashlib.sha256()
    labels = [[label or NO_VALUE for label in found.labels[name]] for name in sorted(found.labels)]
    columns: list[Iterable[str]] = [spans.forms, *labels]
    if (np.diff(spans.starts) != 1).any():  # A text's cells of one column come together.
        bounds = list(pairwise(spans.starts.tolist()))
        columns = [
            ["\t".join(column[start:stop]) for start, stop in bounds] for column in (spans.forms, *labels)
        ]
    for number in np.unique(split):
        in_split = (split == number).tolist()
        lines = compress(zip(*columns, repeat("\n"), strict=False), in_split)
        digest.update("".join(map("\t".join, lines)).encode(errors="replace"))
        digest.update(f"{SPLITS[number]}\n\n".encode())
    if isinstance(spans, Spans) and spans.written is not None:
        digest.update(spans.digest.encode())
    if groups is not None:
        digest.update(groups.tobytes())
    return digest.hexdigest()
