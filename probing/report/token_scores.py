"""`test_scores.csv`: how every test token fared at every step, which is all that a paired test needs."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from probing.errors import DimprobeError
from probing.report.rows import as_text
from probing.stats.paired import TokenScores

if TYPE_CHECKING:
    from probing.checks.probed import Probed

_TOKEN_COLUMNS = ["sentence", "sentence_id", "position", "word", "value"]


def write_token_scores(probed: "Probed", path: Path) -> None:
    corpus, test, selection = probed.corpus, probed.task.test, probed.selection
    steps = len(selection.dimensions)
    sentences = corpus.sentence_of(test.words)
    positions = test.words - corpus.sentence_starts[sentences] + 1
    correct = selection.test_predictions == test.labels
    # One format for a whole row is several times as fast as the csv module's cell by cell.
    numbers = ",%.7g" * steps + ",%d" * steps + "\n"
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(_header(steps)) + "\n")
        writer = csv.writer(file, lineterminator="", quoting=csv.QUOTE_NONNUMERIC)
        for i, (word, sentence) in enumerate(zip(test.words.tolist(), sentences.tolist(), strict=True)):
            form, value = as_text(corpus.forms[word]), as_text(probed.task.values[test.labels[i]])
            writer.writerow([sentence, as_text(corpus.sentence_ids[sentence]), positions[i], form, value])
            file.write(numbers % (*selection.test_log_probabilities[:, i].tolist(), *correct[:, i].tolist()))


def read_token_scores(text: str) -> TokenScores:
    header, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    first = len(_TOKEN_COLUMNS)
    steps = (len(header) - first) // 2
    if not rows or header != _header(steps) or any(len(row) != len(header) for row in rows):
        raise DimprobeError(
            "This is not a whole test_scores.csv. Fetch the file again, or run the probe again."
        )
    numbers = np.array([row[first:] for row in rows], dtype=np.float64).T
    return TokenScores(
        tokens=[tuple(row[1:first]) for row in rows],
        sentences=np.array([row[0] for row in rows], dtype=np.int64),
        log_probabilities=numbers[:steps],
        correct=numbers[steps:] == 1,
    )


def _header(steps: int) -> list[str]:
    return _TOKEN_COLUMNS + [
        f"{name}_{step}" for name in ("log_p", "correct") for step in range(1, steps + 1)
    ]
