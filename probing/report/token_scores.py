"""test_scores.csv: each test example's scores at every step, from which two results are compared."""

import csv
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from probing.errors import DimprobeError
from probing.report.rows import not_a_formula
from probing.schema import migrations
from probing.schema.results import TokenScores

_TOKEN_COLUMNS = ["sentence", "sentence_id", "position", "word", "value"]


def write_token_scores(scores: TokenScores, path: Path) -> None:
    # One format for a whole row is several times as fast as the csv module's cell by cell.
    formats = (",%d" if each.dtype == bool else ",%.7g" for each in scores.columns.values())
    numbers, table = (
        "".join(each * scores.steps for each in formats) + "\n",
        np.vstack([*scores.columns.values()]),
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(_header(scores.columns, scores.steps)) + "\n")
        writer = csv.writer(file, lineterminator="", quoting=csv.QUOTE_NONNUMERIC)
        for i, (name, position, form, value) in enumerate(scores.tokens):
            name, form, value = map(not_a_formula, (name, form, value))
            writer.writerow([scores.sentences[i], name, int(position), form, value])
            file.write(numbers % tuple(table[:, i].tolist()))


def read_token_scores(text: str) -> TokenScores:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # An example may be a whole long text.
    header, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    first = len(_TOKEN_COLUMNS)
    names = list(dict.fromkeys(heading.rpartition("_")[0] for heading in header[first:]))
    steps = (len(header) - first) // max(len(names), 1)
    if rows and names and header == _header(names, steps) and all(len(row) == len(header) for row in rows):
        with suppress(ValueError):
            numbers = np.array([row[first:] for row in rows], dtype=np.float64).T
            return TokenScores(
                tokens=[tuple(map(migrations.token_cell, row[1:first])) for row in rows],
                sentences=np.array([row[0] for row in rows], dtype=np.int64),
                columns=dict(zip(names, np.split(numbers, len(names)), strict=True)),
            )
    raise DimprobeError("This is not a whole test_scores.csv. Fetch the file again, or run the probe again.")


def _header(names: Iterable[str], steps: int) -> list[str]:
    scores = [f"{name}_{step}" for name in names for step in range(1, steps + 1)]
    return _TOKEN_COLUMNS + scores
