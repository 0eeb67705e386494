"""Which column is what. Where two readings are plausible, the user is asked."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from probing.data.inputs import holds_messages
from probing.data.media import MediaFile, medium_of
from probing.data.sources import SPLIT_CODES, SPLIT_WORDS
from probing.data.tables.table import (
    LABEL_HEADINGS,
    MODEL_LABELLED_COLUMN,
    TEXT_HEADINGS,
    WORD_HEADINGS,
    Rows,
    are_sequences,
    as_text,
    heading_key,
    holds_numbers,
    is_numeric,
    is_prose,
    sample_of,
)
from probing.data.values import are_tags
from probing.schema.fields import LabelType, Unit

Shape = Literal["word", "tokens", "text", "span", "spans", "file"]
"""What a row holds: a word, a list of words, a text, a text with one span or a list of spans, or a file."""

STARTS = ("start", "start_offset", "start_char", "char_start", "span_start", "begin")
ENDS = ("end", "end_offset", "end_char", "char_end", "span_end")
_START_TIMES = ("start", "start_time", "start_s", "begin", "onset", "tmin")
_END_TIMES = ("end", "end_time", "end_s", "stop", "offset", "tmax")
_FEW_CLASSES = 10
_MOSTLY = 0.8  # A column of numbers may have n/a here and there.
_COUNT = re.compile(r"(?:.*_)?(?:len|length|count|words|tokens|chars)")
_LENGTH = re.compile(r"(?:.*_)?(?:len|length|words|tokens|chars)")
_SPLIT_HEADING = re.compile(r".*split.*|partition|(?:is_)?(?:train|test)")
_FLAGGED_SPLITS = {"is_test": ("train", "test"), "is_train": ("test", "train")}
_FLAGS = {"0": 0, "false": 0, "1": 1, "true": 1}
_SENTENCE_HEADINGS = ("sentence_id", "sent_id", "sentence_#", "sentence_idx", "sentence_number")
_IDENTIFIER = re.compile(r"(?:.*[_ ])?(?:id|idx|index|uid|guid)|unnamed:.*|__index_level.*")


TextColumns = str | Sequence[str] | None
"""The heading of the texts, or those of the columns that are joined to make them."""


@dataclass(frozen=True)
class Choices:
    """What the request says about reading a table."""

    text_column: TextColumns = None
    label_columns: Sequence[str] = ()
    group_column: str | None = None
    split_column: str | None = None
    entities: bool = False
    spans: bool = True
    attributes: Sequence[str] = ()
    values: Sequence[str] = ()
    label_type: LabelType | None = None
    prefers_text: Callable[[], bool] = field(default=lambda: True)
    """Whether to read the text of a table that also has pictures or sound. Finding that out may load the model."""

    @property
    def text_columns(self) -> Sequence[str]:
        return [self.text_column] if isinstance(self.text_column, str) else self.text_column or []

    def headings(self) -> list[str]:
        named = *self.text_columns, *self.label_columns, self.group_column, self.split_column
        return list(filter(None, named))


@dataclass(frozen=True)
class Roles:
    shape: Shape
    text: str
    places: list[str]
    """The columns that place an example: a word's sentence, a span's start and end, or a list of spans."""
    labels: list[str]
    spare: list[str]
    """Other columns that could be labels."""
    group: str | None
    split: str | None

    @property
    def unit(self) -> Unit:
        """For files this says only whether they are whole, as "text", or have spans."""
        return "word" if self.shape in ("word", "tokens") else "span" if self.places else "text"


def find_roles(rows: Rows, choices: Choices, *, labelled: bool) -> Roles:
    group = rows.find(choices.group_column, "group_column") if choices.group_column else None
    split = rows.find(choices.split_column, "split_column") if choices.split_column else None
    named = list(dict.fromkeys(rows.find(name, "label_columns") for name in choices.label_columns))
    if not split and len(rows.headings) > 2:
        split = next((each for each in rows.headings if _holds_splits(rows, each)), None)
    split = None if split in named else split
    group = group or _group_column(rows, {*named, *rows.headed(map(heading_key, choices.attributes))})
    free = [heading for heading in rows.headings if heading not in (group, split, *named)]
    text = (
        rows.find(choices.text_columns[0], "text_column") if choices.text_column else _text_column(rows, free)
    )
    if text in named:
        raise rows.asking(f"cannot have {text} as both its text and its label", "label_columns")
    shape, places = _shape(rows, text, named, choices.spans)
    if not labelled or shape == "spans":
        return Roles(shape, text, places, [], [], group, split)
    others = [heading for heading in free if heading not in (text, *places)]
    labels, spare = _label_columns(rows, shape, text, others, named, choices)
    return Roles(shape, text, places, labels, spare, group, split)


def other_readings(rows: Rows, roles: Roles, choices: Choices) -> Iterator[str]:
    """Warnings of unread columns that could be the text, the label or the splits."""
    if MODEL_LABELLED_COLUMN in rows.headings:  # Its other columns hold the replies.
        return
    label = (roles.labels or roles.places)[0]
    guessed = not (choices.label_columns or choices.attributes or "label" in heading_key(label))
    for heading in rows.headings:
        if heading in (roles.text, roles.split, roles.group, *roles.labels, *roles.places, "tools"):
            continue
        key, cells = heading_key(heading), sample_of(rows.wherever(heading))
        splits = sum(str(cell).strip().lower() in SPLIT_WORDS for cell in cells)
        is_count = is_numeric(cells, _MOSTLY) and (_COUNT.fullmatch(key) or _distinct(cells) > _FEW_CLASSES)
        if 2 * splits > len(cells) or _SPLIT_HEADING.fullmatch(key):
            if not roles.split and len(rows.tables) == 1:
                yield f"{heading} seems to hold splits, and was not used. Write train, dev or test in its cells."
        elif holds_messages(rows.first(heading)):
            if not choices.text_column:
                yield f"{roles.text} is read, and not the conversations in {heading}. Choose with --text-column."
        elif is_prose(cells) and 2 * _distinct(cells) > len(cells):
            if not choices.text_column and roles.shape != "tokens":
                yield f"{heading} could be the text, and is not embedded. To join it, repeat --text-column."
        elif guessed and heading in roles.spare and not is_count and not heading.startswith(label):
            yield f"{label} is probed, but {heading} could be the label. Choose with --label-column."


def _group_column(rows: Rows, labels: set[str]) -> str | None:
    """The column headed `group`, unless it is a label, another spelling of one, or has too few groups to split."""
    labels = labels or set(rows.headed(LABEL_HEADINGS))
    for heading in rows.headed(["group", "group_id"]):
        groups = list(map(as_text, rows.wherever(heading)))
        repeats_a_label = any(
            len(set(zip(groups, map(as_text, cells), strict=False)))
            == len(set(groups))
            == len(_hashable(cells))
            and 2 * len(set(groups)) < len(groups)
            for cells in map(rows.wherever, labels)
        )
        if len(rows.headings) > 2 and len(set(groups)) >= _FEW_CLASSES and not repeats_a_label:
            return heading
    return None


def split_cells(rows: Rows, heading: str) -> list[str]:
    """Each row's split as it is written. A column such as `is_test` gives test for 1 or true, and otherwise train."""
    cells = [as_text(cell).strip() for cell in rows.wherever(heading)]
    sides = _FLAGGED_SPLITS.get(heading_key(heading))
    flags = [_FLAGS.get(cell.lower()) for cell in cells] if sides else []
    return [sides[flag] for flag in flags if flag is not None] if sides and None not in flags else cells


def holds_text(rows: Rows, heading: str) -> bool:
    """Whether a model could read this column: it holds words, and is no identifier."""
    cells = rows.wherever(heading)
    is_whole = len(cells) == len(rows) and isinstance(rows.first(heading), str)
    return is_whole and is_prose(cells) and not _IDENTIFIER.fullmatch(heading_key(heading))


def _holds_splits(rows: Rows, heading: str) -> bool:
    """Whether this column names splits.

    A blank cell is an error beside "train", but beside only "test" it means train.
    """
    names = SPLIT_WORDS | SPLIT_CODES
    if heading_key(heading) in _FLAGGED_SPLITS:
        return set(split_cells(rows, heading)) <= {"train", "test"}
    if str(rows.first(heading)).strip().lower() not in names or heading_key(heading) == "split":
        return heading_key(heading) == "split"
    words = {as_text(cell).strip().lower() for cell in _hashable(rows.wherever(heading))}
    return words <= {*SPLIT_WORDS} or {"train"} < set(map(names.get, words - {""})) <= {*names.values()}


def _is_nested(rows: Rows, heading: str) -> bool:
    return isinstance(rows.first(heading), list | tuple | dict)


def _holds_spans(rows: Rows, heading: str) -> bool:
    cell = rows.first(heading)
    span = cell[0] if isinstance(cell, list | tuple) and cell else cell
    if isinstance(span, dict):
        return any(key in span for key in STARTS) and any(key in span for key in ENDS)
    return isinstance(span, list | tuple) and len(span) == 3 and isinstance(span[0], int)


def _distinct(cells: list[Any]) -> int:
    return len({as_text(cell).strip().casefold() for cell in _hashable(cells)} - {"", "_", "-"})


def _hashable(cells: list[Any]) -> set[Any]:
    try:
        return set(cells)
    except TypeError:
        return set(map(str, cells))


def _text_column(rows: Rows, free: list[str]) -> str:
    if conversations := [heading for heading in free if holds_messages(rows.first(heading))]:
        if texts := rows.headed(TEXT_HEADINGS):  # They may be the conversations, already templated.
            return _only(rows, texts)
        return _only(rows, conversations)
    plain = [each for each in free if isinstance(rows.first(each), str)]
    plain = [heading for heading in plain if not is_numeric(rows.wherever(heading))]
    plain = [heading for heading in plain if heading_key(heading) not in LABEL_HEADINGS]
    headed = [heading for heading in rows.headed(TEXT_HEADINGS) if heading in free]
    # A count of words, or a sentence's number, is the text only if nothing else could be.
    counts = [heading for heading in headed if is_numeric(rows[heading], _MOSTLY)]
    rivals = (each for each in plain if each not in counts and not _IDENTIFIER.fullmatch(heading_key(each)))
    rivals = (each for each in rivals if is_prose(rows.wherever(each)) or not _labels_texts(rows, each))
    if counts and (len(headed) > 1 or any(rivals)):
        headed, plain = ([each for each in some if each not in counts] for some in (headed, plain))
    if len(headed) > 1:  # Words go with a list of tags, and a text with anything else.
        lists = [each for each in rows.headings if _is_nested(rows, each) and each not in headed]
        tagged = bool(lists) and not any(_holds_spans(rows, heading) for heading in lists)
        headed = [heading for heading in headed if _is_nested(rows, heading) == tagged] or headed
    if headed:
        return _only(rows, headed)
    plain = [heading for heading in plain if not _varied_numbers(rows, heading)] or plain
    variety = {heading: len(_hashable(rows.wherever(heading))) for heading in plain}
    varied = [heading for heading in plain if 2 * variety[heading] > max(variety.values())]
    prose = [heading for heading in varied if is_prose(rows.wherever(heading))]
    first = rows.headings[0]
    if prose and not (first in varied and len(rows.headings) == 2 and rows.tables[0].breaks):
        return _only(rows, prose)
    if rows.is_grid and not rows.has_header and len(rows.headings) == 2 and first in free:
        # A word and then its label, unless the second column is plainly the words.
        second = rows[rows.headings[1]]
        swapped = (
            first not in varied and all(second) and _distinct(second) > max(3, 2 * _distinct(rows[first]))
        )
        return varied[0] if swapped and varied else first
    if rows.is_grid and varied and (rows.tables[0].breaks or len(varied) == 1):
        return varied[0]
    raise rows.asking("has no column that is plainly the text", "text_column")


def _varied_numbers(rows: Rows, heading: str) -> bool:
    cells = rows.wherever(heading)
    return heading != rows.headings[0] and holds_numbers(cells) and _distinct(cells) > _FEW_CLASSES


def _only(rows: Rows, candidates: list[str]) -> str:
    if len(candidates) > 1:
        raise rows.asking(f"could have its text in {' or '.join(candidates)}", "text_column")
    return candidates[0]


def _shape(rows: Rows, text: str, named: list[str], spans: bool) -> tuple[Shape, list[str]]:
    if isinstance(rows.first(text), MediaFile):
        starts, ends = rows.headed(_START_TIMES), rows.headed(_END_TIMES)
        is_sound = medium_of(rows.first(text).name) != "pictures"
        return "file", [starts[0], ends[0]] if spans and is_sound and starts and ends else []
    if holds_messages(rows.first(text)):
        return "text", []
    if _is_nested(rows, text):
        return "tokens", []
    if lists := [heading for heading in named or rows.headings if spans and _holds_spans(rows, heading)]:
        if len(lists) > 1:
            raise rows.asking(f"has spans in {' and '.join(lists)}", "label_columns")
        return "spans", lists
    key, starts, ends = heading_key(text), rows.headed(STARTS), rows.headed(ENDS)
    if spans and starts and ends and key not in WORD_HEADINGS:
        return "span", [starts[0], ends[0]]
    may_be_words = rows.is_grid and (key == "text" or key not in TEXT_HEADINGS)
    if key in WORD_HEADINGS or (may_be_words and not is_prose(rows[text]) and not are_sequences(rows[text])):
        if key in ("words", "tokens") and is_prose(rows[text]):
            return "text", []
        numbered = [heading for heading in rows.headed(["sentence"]) if is_numeric(rows[heading])]
        return "word", [*rows.headed(_SENTENCE_HEADINGS), *numbered][:1]
    return "text", []


def _label_columns(
    rows: Rows, shape: Shape, text: str, others: list[str], named: list[str], choices: Choices
) -> tuple[list[str], list[str]]:
    """The columns of labels. Words may have several. For texts a second candidate may be an annotator, so we ask."""
    if shape == "tokens":
        candidates = [heading for heading in others if _runs_along(rows, heading, text)]
    elif shape == "word":
        candidates = [heading for heading in others if len(others) == 1 or _labels_words(rows, heading, text)]
    else:
        candidates = [heading for heading in others if _labels_texts(rows, heading)]
    if shape != "tokens" and (choices.label_type == "number" or not candidates):
        candidates = _quantities(rows, others) or candidates
    candidates = [each for each in candidates if not _IDENTIFIER.fullmatch(heading_key(each))] or candidates
    # Beside a column of texts, one that is headed `sentence` numbers them.
    candidates = [each for each in candidates if heading_key(each) not in TEXT_HEADINGS] or candidates
    possible = candidates if shape == "tokens" else others
    headed = [heading for heading in rows.headed(LABEL_HEADINGS) if heading in possible]
    asked = [heading for heading in rows.headed(map(heading_key, choices.attributes)) if heading in others]
    labels = named or asked or headed or candidates
    if not labels:
        raise rows.asking("has no column that is plainly a label", "label_columns")
    if len(labels) > 1 and not (named or asked or shape in ("word", "tokens")):
        raise rows.asking(f"could have its labels in {' or '.join(labels)}, or in several", "label_columns")
    return labels, [heading for heading in candidates if heading not in labels]


def _quantities(rows: Rows, headings: list[str]) -> list[str]:
    """Columns of numbers or dates that do not just number the rows. Lengths count only if there is no other."""
    numeric = [
        each
        for each in headings
        if holds_numbers(rows.wherever(each)) and not _counts_up(rows.wherever(each))
    ]
    numeric = [each for each in numeric if not _IDENTIFIER.fullmatch(heading_key(each))]
    return [each for each in numeric if not _LENGTH.fullmatch(heading_key(each))] or numeric


def _runs_along(rows: Rows, heading: str, text: str) -> bool:
    """Whether this column mostly has one label for each word of the text. The rows where it does not are errors."""
    pairs = list(zip(rows.wherever(heading)[:100], rows[text], strict=False))
    lists = [(tags, words) for tags, words in pairs if isinstance(tags, list) and isinstance(words, list)]
    fitting = sum(len(tags) == len(words) for tags, words in lists)
    return 2 * fitting >= len(pairs) and not _holds_spans(rows, heading)


def _labels_words(rows: Rows, heading: str, text: str) -> bool:
    cells = rows.wherever(heading)
    if is_numeric(cells) and (_counts_up(cells) or rows.headings[:2] == [heading, text]):
        return False
    return are_tags(list(map(str, sample_of(cells)))) or 1 < _distinct(cells) <= 0.7 * _distinct(rows[text])


def _counts_up(cells: list[Any]) -> bool:
    numbers = [int(cell) for cell in map(str, cells[:1000]) if cell.isdecimal()]
    return 3 * sum(after == before + 1 for before, after in pairwise(numbers)) > 2 * len(numbers)


def _labels_texts(rows: Rows, heading: str) -> bool:
    # Of one file, since each may number its rows anew.
    cells = rows.tables[0].columns.get(heading, [])
    repeats = _distinct(cells) <= min(len(cells) - 1, max(_FEW_CLASSES, len(cells) // 2))
    return repeats and _distinct(rows.wherever(heading)) > 1
