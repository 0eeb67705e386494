"""Minimal pairs: reading them from tables, their splits, and the classes that a probe can learn from them."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from probing.data.sources import find_files
from probing.data.tables.formats import Tables, read_table
from probing.data.tables.table import Table, as_text, heading_key
from probing.errors import DimprobeError
from probing.schema.edits import Method
from probing.wording import excerpt

_ANSWERS = ("answer", "clean_answer", "one_prefix_word_good", "base_label", "correct", "correct_answer")
_OTHER_ANSWERS = (
    *("other_answer", "patch_answer", "corrupted_answer", "one_prefix_word_bad", "src_label"),
    *("incorrect", "incorrect_answer", "wrong_answer"),
)
_ID_ENDINGS = ("_idx", "_id", "_ids", "_token_id")
HEADINGS = {
    "prefix": ("prefix", "clean_prefix", "one_prefix_prefix", "prompt", "clean", "clean_prompt", "base"),
    "other_prefix": (
        *("other_prefix", "patch_prefix", "corrupted_prefix", "other_prompt"),
        *("corrupted", "corrupt", "corrupted_prompt", "src"),
    ),
    "answer": tuple(name + ending for ending in ("", *_ID_ENDINGS) for name in _ANSWERS),
    "other_answer": tuple(name + ending for ending in ("", *_ID_ENDINGS) for name in _OTHER_ANSWERS),
    "good": ("good", "sentence_good"),
    "bad": ("bad", "sentence_bad"),
    "label": ("label", "case", "base_type"),
}
_INTERCHANGE = ("prefix", "answer", "other_answer", "other_prefix")
_ONE_PREFIX, _SENTENCES = _INTERCHANGE[:3], ("good", "bad")
_PRINTED_LIST = re.compile(r"""\[\s*(['"].*['"]|\d+\s*,[\d\s,]*)\s*\]""")
_IDS = re.compile(r"\s*\[?\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]?\s*")

Answer = str | tuple[str, ...] | tuple[int, ...]
"""A text, or a set of answers of one sub-token each, as texts or as ids."""


@dataclass(frozen=True)
class Pair:
    prefix: str
    """Empty where the answers are whole sentences."""
    answer: Answer
    other_answer: Answer
    other_prefix: str | None = None
    """It calls for the other answer, or for neither."""
    label: str | None = None

    @property
    def group(self) -> frozenset[str]:
        """The texts that the model is shown. Pairs with the same ones stay in one split."""
        texts = (self.prefix, self.other_prefix) if self.prefix else (self.answer, self.other_answer)
        return frozenset(map(str, filter(None, texts)))


@dataclass(frozen=True)
class Columns:
    """Which column of a table of pairs plays which role."""

    named: Mapping[str, str] = field(default_factory=dict)
    """The headings that the request names, by their roles in `HEADINGS`."""
    answer_ids: bool = False

    def read_tables(self, location: str, test_file: str | None = None) -> Tables:
        wanted = [*chain.from_iterable(HEADINGS.values()), *self.named.values()]
        return {
            split: [read_table(path, wanted) for path in paths]
            for split, paths in find_files(location, None, test_file).items()
        }

    def roles(self, table: Table, *, masked: bool) -> Sequence[str]:
        """The roles that this table's columns fill.

        A masked model prefers whole sentences, since it reads their ends.
        """
        layouts = (
            (_INTERCHANGE, _SENTENCES, _ONE_PREFIX) if masked else (_INTERCHANGE, _ONE_PREFIX, _SENTENCES)
        )
        possible = (roles for roles in layouts if {*self.named} <= {*roles, "label"})
        return next(
            (roles for roles in possible if all(self.heading(table, role) for role in roles)), _INTERCHANGE
        )

    def heading(self, table: Table, role: str) -> str | None:
        own = {heading_key(heading): heading for heading in table.columns}
        if role not in self.named:
            free = own.keys() - {heading_key(name) for its, name in self.named.items() if its != "label"}
            if "base" not in own:
                free.discard("src")  # Outside CausalGym, src is the source of a row.
            return next((own[key] for key in HEADINGS[role] if key in free), None)
        if heading_key(self.named[role]) not in own:
            raise DimprobeError(f"{_found(table)} None is {self.named[role]}.", field=f"{role}_column")
        return own[heading_key(self.named[role])]

    def pairs(self, table: Table, roles: Sequence[str], skipped: Counter[str]) -> list[Pair]:
        headings = {role: heading for role in (*roles, "label") if (heading := self.heading(table, role))}
        if absent := [role for role in roles if role not in headings]:
            raise DimprobeError(
                f"{_found(table)} None is known as {' or '.join(absent)}. Pairs need prefix, answer and other_answer, "
                "with other_prefix for interchange; or good and bad, for two sentences. Name yours with options such "
                f"as {absent[0]}_column. An answer may be a list of several. All files need the same columns.",
                field="pairs",
            )
        pairs, labels = [], table.columns[headings["label"]] if "label" in headings else [None] * len(table)
        for row, label in enumerate(labels):
            cells: list[Any] = [self._cell(table, row, role, headings[role]) for role in roles]
            if all(cell.strip() if isinstance(cell, str) else cell for cell in cells):
                texts = ["", *cells] if roles == _SENTENCES else cells
                pairs.append(Pair(*texts, label=as_text(label).strip() or None))  # type: ignore[misc]
            else:
                skipped["a cell is empty"] += 1
        return pairs

    def _cell(self, table: Table, row: int, role: str, heading: str) -> Answer:
        cell, is_answer = table.columns[heading][row], role.endswith("answer")
        if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell):  # A list, as Python prints it.
            with suppress(ValueError, SyntaxError):
                cell = ast.literal_eval(cell)
        parts = cell if isinstance(cell, list | tuple) else [cell]
        if any(isinstance(part, list | tuple | dict) for part in parts):
            raise table.fault(row, f"{heading} holds an object or nested lists. Give a text or one list.")
        texts = [text for text in map(as_text, parts) if text]
        if is_answer and (self.answer_ids or heading_key(heading).endswith(_ID_ENDINGS)):
            # A column with an empty cell is saved as floats.
            if (written := ",".join(text.removesuffix(".0") for text in texts)) and not _IDS.fullmatch(
                written
            ):
                raise table.fault(
                    row, f"{excerpt(written, 40)!r} in {heading} is no token id. Give whole numbers."
                )
            return tuple(map(int, re.findall(r"\d+", written)))
        if is_answer and len(texts) > 1:
            return tuple(texts)
        # Parts that bring their own spaces are joined as they are. Bare words are joined with spaces.
        return ("" if any(text != text.strip() for text in texts) else " ").join(texts)


def _found(table: Table) -> str:
    return f"{table.source} has the columns {excerpt(', '.join(table.columns), 300)}."


MAX_PAIRS = 100_000
FEWEST_PAIRS = 10
_TEST_ONE_IN = 5
_MOST_CLASSES = 10


@dataclass(frozen=True)
class Pairs:
    train: list[Pair]
    test: list[Pair]
    classes: list[str]
    """Empty if the pairs have none. Under interchange there are two, and a pair has a prefix of each."""
    skipped: Counter[str]
    notes: list[str]

    @property
    def method(self) -> Method:
        return "interchange" if self.train[0].other_prefix else "ablation"

    @property
    def are_sentences(self) -> bool:
        return not self.train[0].prefix


def pairs_in(tables: Tables, columns: Columns, seed: int, *, masked: bool) -> Pairs:
    first = next(iter(tables.values()))[0]
    roles = columns.roles(first, masked=masked)
    if sum(len(table) for part in tables.values() for table in part) > MAX_PAIRS:
        raise DimprobeError(
            f"There are over {MAX_PAIRS:,} pairs, which is the limit. Use a sample.", field="pairs"
        )
    skipped: Counter[str] = Counter()
    train: list[Pair] = []
    test: list[Pair] = []
    notes = []
    for split, part in tables.items():
        for table in part:
            (test if split == "test" else train).extend(columns.pairs(table, roles, skipped))
            notes += table.notes
    notes.append(f"Columns read: {', '.join(str(columns.heading(first, role)) for role in roles)}.")
    if not train or not test:
        train, test = _split(train + test, seed)
        notes.append(
            f"One in {_TEST_ONE_IN} pairs was set aside for test, keeping those with the same text together."
        )
    elif leaked := {pair.group for pair in train} & {pair.group for pair in test}:
        seen = sum(pair.group in leaked for pair in test)
        notes.append(f"Test pairs whose text is also among the training pairs: {seen:,} of {len(test):,}.")
    check_enough(train, test, skipped)
    labels, classes, note = _labels(train + test, columns.named.get("label"))
    labelled = [replace(pair, label=label) for pair, label in zip(train + test, labels, strict=True)]
    return Pairs(labelled[: len(train)], labelled[len(train) :], classes, skipped, [*notes, note])


def check_enough(train: Sequence[object], test: Sequence[object], skipped: Counter[str]) -> None:
    if len(train) + len(test) < FEWEST_PAIRS or not train or not test:
        left_out = "".join(f" Left out ({reason}): {count:,}." for reason, count in skipped.items())
        raise DimprobeError(
            f"There are {len(train)} training and {len(test)} test pairs.{left_out} Give at least {FEWEST_PAIRS} "
            "usable pairs, with different texts.",
            field="pairs",
        )


def _split(pairs: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    groups = sorted({pair.group for pair in pairs}, key=sorted)
    held_out = {groups[at] for at in np.random.default_rng(seed).permutation(len(groups))[::_TEST_ONE_IN]}
    train = [pair for pair in pairs if pair.group not in held_out]
    return train, [pair for pair in pairs if pair.group in held_out]


def _labels(pairs: list[Pair], label_column: str | None) -> tuple[Sequence[str | None], list[str], str]:
    """The class of each pair's first prefix, all the classes, and a note of where they came from."""
    given, most = [pair.label for pair in pairs], 2 if pairs[0].other_prefix else _MOST_CLASSES
    classes = sorted(set(filter(None, given)))
    if all(given) and 2 <= len(classes) <= most:
        return given, classes, "The probe's classes are the pairs' labels."
    if label_column:
        raise DimprobeError(
            f"{label_column} has {len(classes)} values and {given.count(None)} empty cells. Fill every cell, with "
            f"{'one of two values' if most == 2 else f'one of 2 to {most} values'}, or leave the option out.",
            field="label_column",
        )
    answers = [_said(pair.answer) for pair in pairs]
    found, classes = _sides(pairs) if pairs[0].other_prefix else (answers, sorted(set(answers)))
    if 2 <= len(set(classes)) <= most:
        return found, classes, "The probe's classes come from the answers that the prefixes call for."
    note = (
        "The pairs do not fall into a few classes, so there is no NMI, no ranking by mean difference and no probe "
        "fitted on them. Give them a label column, or take a probe from a result."
    )
    return [None] * len(pairs), [], note


def _said(answer: Answer) -> str:
    words = [str(each).strip() for each in ([answer] if isinstance(answer, str) else answer)]
    return "/".join(words if len(words) < 4 else [words[0], "…", words[-1]])


def _sides(pairs: list[Pair]) -> tuple[list[str], list[str]]:
    """Two-colour the graph of prefixes and answers, and return each pair's class and the two classes' names.

    A prefix is on the side of its answer, and opposite its other answer and its other prefix. If that is impossible,
    both lists are empty.
    """
    links: dict[tuple[str, str], list[tuple[tuple[str, str], bool]]] = defaultdict(list)
    for pair in pairs:
        own = ("prefix", pair.prefix)
        for kind, text, opposed in (
            ("answer", _said(pair.answer), False),
            ("answer", _said(pair.other_answer), True),
            ("prefix", str(pair.other_prefix), True),
        ):
            links[own].append(((kind, text), opposed))
            links[kind, text].append((own, opposed))
    side: dict[tuple[str, str], bool] = {}
    for start in links:  # Pairs that nothing connects are taken to be written in the same order.
        pending = [(start, side.get(start, False))]
        while pending:
            node, wanted = pending.pop()
            if node not in side:
                side[node] = wanted
                pending += [(other, wanted != opposed) for other, opposed in links[node]]
            elif side[node] != wanted:
                return [], []
    answers = [
        [text for (kind, text), own in side.items() if kind == "answer" and own == which]
        for which in (False, True)
    ]
    names = [", ".join(texts[:3]) + ("…" if len(texts) > 3 else "") for texts in answers]
    return [names[side["prefix", pair.prefix]] for pair in pairs], names
