"""What a model answered, as a table that `run` reads."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from probing.data.lines import read_lines
from probing.data.tables.table import MODEL_LABELLED_COLUMN
from probing.errors import DimprobeError
from probing.io.disk import replacing, write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, to_csv, write_csv
from probing.report.view import Cell, Table, View
from probing.schema.answers import AnswerSettings
from probing.schema.fields import Record
from probing.stats.aggregates import group_by
from probing.wording import counted_as, excerpt

ANSWERS_FILE = "answers.json"
_SHOWN_OF_EACH, _SHOWN_CHARACTERS = 2, 50


class Answered(Record):
    row: int
    """The question's place in its file, from 1."""
    question: str
    messages: list[dict[str, Any]] | None
    """For a chat model, the conversation that it was given."""
    accepted: list[str]
    replies: list[str]
    labels: list[str]
    """One for each reply."""

    @property
    def label(self) -> str | None:
        """None if the replies disagree."""
        return self.labels[0] if len(set(self.labels)) == 1 else None


class AnswerOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: AnswerSettings
    dataset: str
    model: str
    model_revision: str
    answers: list[Answered]
    """Every question that was asked, with all its replies."""

    def view(self) -> View:
        by_label = group_by((each for each in self.answers if each.label), lambda each: str(each.label))
        counts = " and ".join(f"{len(own):,} {label}" for label, own in sorted(by_label.items()))
        verdict = f"Of {counted_as(len(self.answers), 'question')}, {counts or 'none'} are model-labelled."
        if mixed := sum(each.label is None for each in self.answers):
            verdict += f" Left out, since their {self.settings.samples} replies disagree: {mixed:,}."
        rows: list[dict[str, Cell]] = [
            {"Label": label, "Question": _short(each.question), "Reply": _short(each.replies[0])}
            for label, own in sorted(by_label.items())
            for each in own[:_SHOWN_OF_EACH]
        ]
        return View(
            [verdict], f"{self.dataset} · {self.model}", [Table(rows)] if rows else [], remarks=self.notes
        )

    def rows(self) -> list[Row]:
        """One for each question whose replies agree. `text` is the question, and `messages` adds its first reply."""
        return [_row(each) for each in self.answers if each.label]

    def write(self, folder: Path) -> None:
        write_record(folder / ANSWERS_FILE, self)
        write_csv(folder / "answers.csv", self.rows())
        self._write_report("plain.html", folder, f"Answers to {self.dataset}", table="answers.csv")

    def save_table(self, file: str | os.PathLike[str]) -> Path:
        """Write its rows as .csv or .jsonl. Only an earlier table of answers is replaced."""
        check_table_file(path := Path(file).expanduser())
        lines = (_as_json(row) + "\n" for row in self.rows())
        with replacing(path) as draft:
            draft.write_bytes((to_csv(self.rows()) if path.suffix == ".csv" else "".join(lines)).encode())
        return path

    def metrics(self) -> Metrics:
        return {
            ("questions", label or "left out"): count
            for label, count in Counter(each.label for each in self.answers).items()
        }

    def tags(self) -> dict[str, Any]:
        return {"model_labelled": True, "model_revision": self.model_revision}


def _row(answered: Answered) -> Row:
    row: Row = {"text": answered.question, "label": answered.label, "reply": answered.replies[0]}
    if answered.messages:
        row["messages"] = _as_json([*answered.messages, {"role": "assistant", "content": row["reply"]}])
    return row | {"replies": _as_json(answered.replies), MODEL_LABELLED_COLUMN: True}


def check_table_file(path: Path) -> None:
    if path.suffix not in (".csv", ".jsonl"):
        raise DimprobeError(f"Cannot tell a format from {path.name}. End it in .csv or .jsonl.", field="out")
    if (
        path.exists()
        and path.stat().st_size
        and not re.search(f"replies.*{MODEL_LABELLED_COLUMN}", next(read_lines(path), ""))
    ):
        raise DimprobeError(
            f"{path} exists, and is not a table of answers. Choose another name.", field="out"
        )


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short(text: str) -> str:
    return excerpt(" ".join(text.split()), _SHOWN_CHARACTERS)
