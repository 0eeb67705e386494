"""From the tables of each split to a dataset, with an account of what was read as what."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress, pairwise
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu.words import NO_VALUE
from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.folders import SPLIT_CODES, split_named
from probing.data.inputs import Spans
from probing.data.tables.examples_in_rows import Found, examples_in
from probing.data.tables.formats import Tables
from probing.data.tables.numerals import read_numerals
from probing.data.tables.roles import Choices, Roles, find_roles, other_readings
from probing.data.tables.table import Rows, as_text
from probing.data.tally import text_numbers
from probing.data.values import are_tags, entities_in, groups_of, values_of
from probing.errors import DimprobeError
from probing.wording import excerpt, listing

DEFAULT_ATTRIBUTE = "Label"
_FEW_WORDS, _MOST_LISTED = 20, 5


def dataset_of_tables(name: str, tables: Tables, choices: Choices, *, labelled: bool = True) -> Dataset:
    """With the splits that the tables give. New text need not be `labelled`."""
    rows = Rows([table for parts in tables.values() for table in parts])
    roles = find_roles(rows, choices, labelled=labelled)
    if len(tables) > 1:  # Files that are named for their splits win over a column.
        roles = replace(roles, split=None)
    found, unit = examples_in(rows, roles), roles.unit
    if not rows.has_header and len(found.labels) == 1 and not roles.spare:
        found = replace(found, labels={DEFAULT_ATTRIBUTE: next(iter(found.labels.values()))})
    if labelled and not any(map(any, found.labels.values())):
        raise rows.fault(0, f"no {unit} has a label. Write each {unit}, a tab or a comma, and its label.")
    tags = {name: labels for name, labels in found.labels.items() if unit == "word" and are_tags(labels)}
    # Values are classes, so naming some says what a column of decimals holds.
    label_type = choices.label_type or ("class" if choices.values else None)
    numerals = read_numerals(found.labels, label_type, partial(_fault_at, rows, roles, found))
    classes = {name: labels for name, labels in found.labels.items() if name not in numerals.columns}
    values, merged, warnings = values_of(classes, tags, choices.values)
    notes = [note for table in rows.tables for note in table.notes]
    if labelled:
        notes.append(_reading_note(rows, roles, found))
        warnings += [*other_readings(rows, roles, choices), *_doubts(rows, roles, found.spans)]
    notes += found.notes + merged + numerals.notes
    found = replace(found, labels=found.labels | values | numerals.columns)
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
        text_ids=[str(number) for number in range(1, found.spans.input_count + 1)],
        notes=(*notes, *regrouped),
        warnings=(*warnings, *numerals.warnings),
        numeric=tuple(name for name in numerals.columns if name in found.labels),
        on_request=tuple(roles.spare),
        unit=unit,
        groups=groups,
        group_column=roles.group,
        text_column=roles.text if rows.has_header else None,
    )
    dataset = dataset.without_spans(found.spans.spread(split == UNUSED), "no split")
    if unit == "word" or not labelled:
        return dataset
    dataset = dataset.without_spans(np.array([not form.strip() for form in found.spans.forms]), "no text")
    return dataset.without_spans(np.array([not labels for labels in dataset.labels]), "no label")


def _fault_at(rows: Rows, roles: Roles, found: Found, span: int, cause: str) -> DimprobeError:
    return rows.fault(span if roles.shape == "word" else int(found.spans.spread(found.rows)[span]), cause)


def _reading_note(rows: Rows, roles: Roles, found: Found) -> str:
    """With the first example that has a label."""
    span = next(at for at, labels in enumerate(zip(*found.labels.values(), strict=True)) if any(labels))
    header = "the first row was read as a header" if rows.has_header else "there is no header"
    labels = ", ".join(f"{name} {excerpt(column[span], 40)!r}" for name, column in found.labels.items())
    sentences = [
        f"{PurePath(rows.source).name}: {f'{header}. The' if rows.is_grid else 'the'} "
        f"{'words' if roles.unit == 'word' else 'texts'} are in {roles.text}, and their labels in "
        f"{', '.join(roles.labels or roles.places)}.",
        f"The examples are spans, with offsets in {' and '.join(roles.places)}." * (roles.unit == "span"),
        roles.split and f"The splits are in {roles.split}.",
        f"Not read as labels: {listing(roles.spare, _MOST_LISTED)}." if roles.spare else "",
        f"The first example is {excerpt(found.spans.forms[span], 60)!r}, with {labels}.",
    ]
    return " ".join(filter(None, sentences))


def _doubts(rows: Rows, roles: Roles, spans: Spans) -> Iterator[str]:
    if roles.unit == "span" and spans.offsets is not None:
        places = zip(spans.spread(np.array(spans.written, object)), spans.offsets.tolist(), strict=True)
        edges = ([text[at - 1 : at + 1] for at in ends] for text, ends in places if " " in text)
        if 10 * (cut := sum(any(edge[1:] and edge.isalnum() for edge in two) for two in edges)) > len(spans):
            yield f"Spans that cut through a word: {cut:,}. If these are not character offsets, add --no-spans."
    if roles.shape == "word" and not rows.has_header and rows.headings[1:] == roles.labels[:1]:
        word, labels = spans.forms[0], rows[roles.labels[0]]
        if len(labels) > _FEW_WORDS and labels.count(labels[0]) == 1:
            yield f"Only the first word, {word!r}, has its label. If that row is a header, begin it with word."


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
    """Of each row, and UNUSED where its cell is blank."""
    if roles.split is None:
        sizes = [sum(map(len, parts)) for parts in tables.values()]
        return np.repeat(np.array(list(map(SPLITS.index, tables)), np.int8), sizes)
    cells = [as_text(cell).strip() for cell in rows[roles.split]]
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
    """Rows may be sorted, so even without a column each distinct text is a group. Running words have none."""
    if roles.group is None:
        return None if roles.shape == "word" and not found.spans.written else text_numbers(found.spans), []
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
    """Of the spans, labels, splits and groups: not of the format, the headings or the order of the columns."""
    spans, digest = found.spans, hashlib.sha256()
    labels = [[label or NO_VALUE for label in found.labels[name]] for name in sorted(found.labels)]
    columns, starts = [spans.forms, *labels], spans.starts.tolist()
    for number in np.unique(split):
        for text in np.flatnonzero(split == number).tolist():
            cells = [cell for column in columns for cell in column[starts[text] : starts[text + 1]]]
            digest.update("\t".join([*cells, "\n"]).encode(errors="replace"))
        digest.update(f"{SPLITS[number]}\n\n".encode())
    if spans.written is not None:
        digest.update(spans.digest.encode())
    if groups is not None:
        digest.update(groups.tobytes())
    return digest.hexdigest()
