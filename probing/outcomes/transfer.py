"""How a stored probe does on a second dataset."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, write_csv
from probing.report.view import Cell, Table, View
from probing.schema.applications import TransferSettings
from probing.schema.curves import HEADLINES, Score
from probing.schema.fields import Medium
from probing.wording import SURFACES

TRANSFER_FILE = "transfer.json"


class TransferOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: TransferSettings
    dataset: str
    model: str
    medium: Medium = "text"

    own: list[dict[str, Any]]
    """Each probe's scores on the dataset that it was fitted on."""
    results: list[dict[str, Any]]
    """Its scores on this one, and the baselines' AUROC or Spearman's ρ as `dense_auroc` and the like."""
    examples: list[dict[str, Any]]

    def view(self) -> View:
        rows = [_line(row) for pair in zip(self.own, self.results, strict=True) for row in pair]
        verdicts = list(map(partial(_verdict, SURFACES[self.medium]), self.own, self.results))
        return View(verdicts, self.model, [Table(rows)], remarks=self.notes)

    def rows(self) -> list[Row]:
        """One for each probe and example."""
        return self.examples

    def write(self, folder: Path) -> None:
        write_record(folder / TRANSFER_FILE, self)
        write_csv(folder / "predictions.csv", self.rows())
        self._write_report("plain.html", folder, f"Transfer to {self.dataset}", table="predictions.csv")

    def metrics(self) -> Metrics:
        return {
            (name, row["attribute"], f"layer {row['layer']}".replace("–", "-").replace(",", "")): score
            for row in self.results
            for name, score in row.items()
            if isinstance(score, float)
        }


def _by_rank(row: Row) -> Score:
    return [score for score in HEADLINES if score.name in row and score.chance is not None][-1]


def _verdict(surface: str, own: Row, row: Row) -> str:
    score = _by_rank(row)
    low, high = row.get(f"{score.name}_low"), row.get(f"{score.name}_high")
    interval = "" if low is None else f" (95% interval {low:z.2f} to {high:z.2f})"
    doubt = ", which is not clearly above chance" if low is not None and low <= (score.chance or 0) else ""
    rivals = [
        f"{words} {row[column]:z.2f}"
        for name, words in (("dense", "the dense probe"), ("text", surface))
        if (column := f"{name}_{score.name}") in row
    ]
    at_home = f", against {own[score.name]:z.2f} on {own['target']}" if score.name in own else ""
    beside = f" The baselines give: {', and '.join(rivals)}." if rivals else ""
    figure = f"{score.label} {row[score.name]:z.2f}{interval}"
    return f"{row['attribute']}: on {row['target']} the probe gives {figure}{doubt}{at_home}.{beside}"


def _line(row: Row) -> dict[str, Cell]:
    cells: dict[str, Cell] = {
        "Attribute": row["attribute"],
        "Scored on": row["target"],
        "Examples": row["examples"],
    }
    cells |= {score.label: row[score.name] for score in HEADLINES if score.name in row}
    score = _by_rank(row)
    return cells | {
        f"{heading}\n{score.label}": row.get(f"{name}_{score.name}")
        for name, heading in (("dense", "Dense"), ("text", "No model"))
    }
