"""Results as tidy rows, CSV and DataFrames. Light: no torch and no matplotlib."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.io.disk import replacing
from probing.schema.applications import Prediction
from probing.schema.patches import Interval, PatchOutcome
from probing.schema.results import Control, Curves, Ranking, Result
from probing.stats.aggregates import PERCENTAGES
from probing.study.summary import StudyOutcome

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]

_IDENTITY = ("treebank", "language", "model", "layer", "attribute", "estimator", "model_labelled", "run_id")
_STUDY_IDENTITY = ("series", "treebank_name")
_METRICS = tuple(field.name for field in fields(Curves))
_FORMULA_STARTS = ("=", "+", "-", "@")


def tidy_rows(results: Iterable[Result]) -> list[Row]:
    """One row per result and step. `step` counts the dimensions so far; `dimension` is the one just added."""
    return [
        {
            **_identity(result),
            "step": index + 1,
            "dimension": dimension,
            **_scores(result, index),
            "site": result.site,
            "dimension_name": result.names[index],
            "dataset": result.dataset,
        }
        for result in results
        for index, dimension in enumerate(result.dimensions)
    ]


def summary_rows(results: Iterable[Result]) -> list[Row]:
    """One row per result, with the scores of its last step."""
    return [
        {
            **_identity(result),
            "values": " ".join(result.values),
            "steps": len(result.dimensions),
            **_scores(result, -1),
            "full_accuracy": result.full_accuracy,
            **{f"dimensions_to_{share}": result.dimensions_to_reach.get(str(share)) for share in PERCENTAGES},
            "dimensions": " ".join(map(str, result.dimensions)),
            "site": result.site,
            "dataset": result.dataset,
        }
        for result in results
    ]


def patch_rows(outcome: PatchOutcome) -> list[Row]:
    """For each layer: the whole site, and then each step of each ranking."""

    def scores(name: str, value: float, interval: Interval | None) -> Row:
        return dict(
            zip((name, f"{name}_low", f"{name}_high"), (value, *(interval or (None, None))), strict=True)
        )

    rows = []
    for result in outcome.results:
        place, whole = {"layer": result.layer, "site": result.site}, result.whole
        rows.append(
            {
                **place,
                "ranking": "whole",
                "step": result.width,
                "dimension": None,
                "dimension_name": None,
                "nmi": None,
            }
            | scores("recovery", whole.recovery, whole.recovery_interval)
            | scores("flipped", whole.flipped, whole.flipped_interval)
        )
        for name, each in result.rankings.items():
            rows += [
                {
                    **place,
                    "ranking": name,
                    "step": at + 1,
                    "dimension": dimension,
                    "dimension_name": each.dimension_names[at],
                    "nmi": each.nmi[at] if each.nmi else None,
                }
                | scores(
                    "recovery",
                    each.recovery[at],
                    each.recovery_intervals[at] if each.recovery_intervals else None,
                )
                | scores(
                    "flipped",
                    each.flipped[at],
                    each.flipped_intervals[at] if each.flipped_intervals else None,
                )
                for at, dimension in enumerate(each.dimensions)
            ]
    return rows


def prediction_rows(predictions: Iterable[Prediction]) -> list[Row]:
    """One row per result and word, with the probability of its value, and a column `p_VALUE` for each."""
    return [
        {
            **{name: cell for name, cell in vars(each).items() if name != "probabilities"},
            "probability": max(each.probabilities.values(), default=None),
            **{f"p_{value}": probability for value, probability in each.probabilities.items()},
        }
        for each in predictions
    ]


def to_csv(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {column: as_text(cell) if isinstance(cell, str) else cell for column, cell in row.items()}
        )
    return text.getvalue()


def to_dataframe(rows: Sequence[Row]) -> "pandas.DataFrame":
    import pandas  # noqa: PLC0415 (slow to import)

    return pandas.DataFrame(rows)


def as_text(cell: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run as a formula."""
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky else cell


def _identity(result: Result) -> Row:
    in_study = (name for name in _STUDY_IDENTITY if hasattr(result, name))
    return {name: getattr(result, name) for name in (*in_study, *_IDENTITY)}


def _scores(result: Result, index: int) -> Row:
    row: Row = {metric: getattr(result.curves, metric)[index] for metric in _METRICS}
    for metric in _METRICS:
        for end in ("low", "high"):
            bound = result.intervals and getattr(result.intervals, end)
            row[f"{metric}_{end}"] = getattr(bound, metric)[index] if bound else None
    row |= {"entropy": result.entropy, "majority_accuracy": result.majority_accuracy}
    return row | _checks(result, index % len(result.dimensions))


def _checks(result: Result, index: int) -> Row:
    """Columns such as `random_labels_nmi`. A control or a ranking may have fewer steps than the result."""
    curves = {f"{name}_selectivity": control.selectivity for name, control in result.controls.items()}
    checks: dict[str, Control | Ranking] = {**result.controls, **result.rankings}
    for name, check in checks.items():
        curves |= {f"{name}_nmi": check.curves.nmi, f"{name}_accuracy": check.curves.accuracy}
    return {column: curve[index] if index < len(curve) else None for column, curve in curves.items()}


def write_study_tables(outcome: StudyOutcome, folder: Path) -> None:
    """Each is replaced in one step, since somebody may be reading the one before."""
    overlaps = [
        {
            **family.model_dump(exclude={"pairs"}),
            **dict(pair),
            "dimensions": " ".join(map(str, pair.dimensions)),
        }
        for family in outcome.summary.overlaps
        for pair in family.pairs
    ]
    tables = {
        "curves": tidy_rows(outcome.results),
        "results": summary_rows(outcome.results),
        "overlap": overlaps,
    }
    texts = {f"{name}.csv": to_csv(rows) for name, rows in tables.items() if rows}
    for name, text in (texts | {"summary.json": outcome.summary.model_dump_json(indent=1)}).items():
        with replacing(folder / name, alone=True) as draft:
            draft.write_text(text, encoding="utf-8", newline="")
