"""Results as tidy rows, CSV and DataFrames. Light: no torch and no matplotlib."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.io.disk import replacing
from probing.schema.applications import Prediction
from probing.schema.patches import Interval, PatchOutcome
from probing.schema.results import Control, Curves, Ranking, Result
from probing.stats.aggregates import PERCENTAGES
from probing.stats.overlap import overlap
from probing.stats.replicates import Estimate, estimate
from probing.study.layer_choice import paired_with_last_step
from probing.study.summary import StudyOutcome, StudyResult, Transfer

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]
STUDY_FILE = "study.json"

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
            **_origin(result),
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
            **_origin(result),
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


def _origin(result: Result) -> Row:
    in_study = [name for name in ("training_step",) if getattr(result, name, None) is not None]
    names = ("dataset", "seed", "split_by", "train_share", "model_revision", "job_id", "dev_nmi", *in_study)
    return {name: getattr(result, name) for name in names} | {"values": " ".join(result.values)}


def estimate_columns(name: str, score: Estimate | None) -> Row:
    ends = (score.mean, score.low, score.high) if score else (None,) * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))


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
    tables = {
        "curves": tidy_rows(outcome.results),
        "results": summary_rows(outcome.results),
        "overlap": list(_overlap_rows(outcome)),
        "transfer": list(map(_transfer_row, outcome.summary.transfers)),
        "training": [_training_row(*pair) for pair in paired_with_last_step(outcome.results)],
    }
    texts = {f"{name}.csv": to_csv(rows) for name, rows in tables.items() if rows}
    texts |= {
        "summary.json": outcome.summary.model_dump_json(indent=1),
        STUDY_FILE: outcome.model_dump_json(),
    }
    for name, text in texts.items():
        with replacing(folder / name, alone=True) as draft:
            draft.write_text(text, encoding="utf-8", newline="")


def _overlap_rows(outcome: StudyOutcome) -> Iterator[Row]:
    values = {(r.series, r.attribute, r.treebank_name): " ".join(r.values) for r in reversed(outcome.results)}
    for family in outcome.summary.overlaps:
        for pair in family.pairs:
            cells = {
                name: " ".join(map(str, cell)) if isinstance(cell, list | tuple) else cell
                for name, cell in pair
            }
            yield {
                **family.model_dump(exclude={"pairs"}),
                **cells,
                "first_values": values[family.series, family.attribute, pair.first],
                "second_values": values[family.series, family.attribute, pair.second],
            }


def _transfer_row(transfer: Transfer) -> Row:
    ways = ("unchanged", "refitted", "own", "random")
    row = transfer.model_dump(exclude=set(ways)) | {"values": " ".join(transfer.values)}
    for way in ways:
        row |= estimate_columns(way, getattr(transfer, way))
    return row


def _training_row(result: StudyResult, last: StudyResult) -> Row:
    kept = overlap("", "", result, last)
    return {
        **_identity(result),
        **_origin(result),
        **estimate_columns("nmi", estimate(result.curves, result.intervals)),
        "shared_with_last_step": kept.shared,
        "chance": kept.expected,
    }
