"""Results as tidy rows, CSV and DataFrames, and each test example's scores in test_scores.csv."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probing.data.values import not_a_formula
from probing.errors import DimprobeError
from probing.schema import migrations
from probing.schema.curves import Score
from probing.schema.results import Control, Ranking, Result, TokenScores
from probing.stats.aggregates import PERCENTAGES, Estimate
from probing.studies.summary import StudyResult

if TYPE_CHECKING:
    import pandas


Row = dict[str, Any]

_IDENTITY = ("dataset", "language", "model", "layer", "attribute", "estimator", "model_labelled", "run_id")
_STUDY_IDENTITY = ("series", "dataset_name")


def tidy_rows(results: Iterable[Result]) -> list[Row]:
    """One row per result and step. `step` counts the dimensions so far; `dimension` is the one just added.

    In a joint search `layer` is that dimension's own, and a column `layers` has those that were searched.
    """
    return [
        {
            **identity_columns(result),
            "layer": layer,
            "step": index + 1,
            "dimension": dimension,
            **_scores(result, index),
            "site": result.site,
            "dimension_name": result.dimension_names[index],
            **origin_columns(result),
        }
        for result in results
        for index, (dimension, layer) in enumerate(
            zip(result.dimensions, result.dimension_layers, strict=True)
        )
    ]


def summary_rows(results: Iterable[Result]) -> list[Row]:
    """One row per result, with the scores of its last step."""
    return [
        {
            **identity_columns(result),
            "values": " ".join(result.values),
            "steps": len(result.dimensions),
            **_scores(result, -1),
            "full_accuracy": result.full_accuracy,
            **{f"dimensions_to_{share}": result.dimensions_to_reach.get(str(share)) for share in PERCENTAGES},
            "dimensions": " ".join(map(str, result.dimensions)),
            "site": result.site,
            **origin_columns(result),
            "dimension_names": " ".join(result.dimension_names),
        }
        for result in results
    ]


def to_csv(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {column: not_a_formula(cell) if isinstance(cell, str) else cell for column, cell in row.items()}
        )
    return text.getvalue()


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    path.write_text(to_csv(rows), encoding="utf-8", newline="")


def to_dataframe(rows: Sequence[Row]) -> "pandas.DataFrame":
    import pandas  # noqa: PLC0415 (slow to import)

    return pandas.DataFrame(rows)


def identity_columns(result: Result) -> Row:
    in_study = (name for name in _STUDY_IDENTITY if hasattr(result, name))
    columns = {name: getattr(result, name) for name in (*in_study, *_IDENTITY)} | {
        "layer": result.layer_label
    }
    return columns | ({"layers": result.layer_label} if result.layer_widths else {})


def origin_columns(result: Result) -> Row:
    in_study = ["training_step"] if getattr(result, "training_step", None) is not None else []
    names = ("seed", "split_by", "train_share", "model_revision", "job_id")
    row = {name: getattr(result, name) for name in names} | {f"dev_{result.curves.lead.name}": result.on_dev}
    return row | {name: getattr(result, name) for name in in_study} | {"values": " ".join(result.values)}


def estimate_columns(name: str, score: Estimate | None) -> Row:
    return (
        with_interval(name, score.mean, (score.low, score.high)) if score else with_interval(name, None, None)
    )


def with_interval(name: str, score: float | None, interval: Sequence[float | None] | None) -> Row:
    low, high = interval or (None, None)
    return {name: score, f"{name}_low": low, f"{name}_high": high}


def probed_at(results: Iterable[StudyResult], series: str, layer: int) -> StudyResult:
    """A result of this series and layer, to name the layers by. A study's summary has only a joint search's deepest."""
    return next(each for each in results if (each.series, each.layer) == (series, layer))


def checks_of(result: Result) -> dict[str, Control | Ranking]:
    return {**result.controls, **result.rankings}


def linear_curves(ranking: Ranking) -> dict[Score, list[float]]:
    """The scores that the linear probe has, each at the ranking's `linear_steps`."""
    found = {score: getattr(ranking, f"linear_{score.name}", []) for score in ranking.curves.headlines}
    return {score: curve for score, curve in found.items() if curve}


def _scores(result: Result, index: int) -> Row:
    curves = result.curves.named()
    row: Row = {name: curve[index] for name, curve in curves.items()}
    for name in curves:
        for end in ("low", "high"):
            bound = result.intervals and getattr(result.intervals, end)
            row[f"{name}_{end}"] = getattr(bound, name)[index] if bound else None
    row |= {"entropy": result.entropy, "majority_accuracy": result.majority_accuracy}
    return row | _checks(result, index % len(result.dimensions))


def _checks(result: Result, index: int) -> Row:
    """Columns such as `random_labels_nmi`. A control or a ranking may have fewer steps than the result."""
    curves = {f"{name}_selectivity": control.selectivity for name, control in result.controls.items()}
    for name, check in checks_of(result).items():
        curves |= {
            f"{name}_{score.name}": getattr(check.curves, score.name) for score in check.curves.headlines
        }
    level = len(result.dimensions)
    for name, baseline in result.baselines.items():
        curves |= {f"{name}_{score}": [figure] * level for score, figure in baseline.scores.items()}
    curves |= {"recurrence": result.folds.recurrence} if result.folds else {}
    return {column: curve[index] if index < len(curve) else None for column, curve in curves.items()}


def result_name(result: Result, *, with_seed: bool = False) -> str:
    in_study = [getattr(result, name) for name in ("dataset_name", "series") if hasattr(result, name)]
    in_study += [f"seed {result.seed}"] if with_seed else []
    return " · ".join([*in_study, result.attribute, result.place])


_TOKEN_COLUMNS = ["sentence", "sentence_id", "position", "word", "value"]


def write_token_scores(scores: TokenScores, path: Path) -> None:
    # One format for a whole row is several times as fast as the csv module's cell by cell.
    formats = (",%d" if each.dtype == bool else ",%.7g" for each in scores.columns.values())
    numbers = "".join(each * scores.steps for each in formats) + "\n"
    table = np.vstack([*scores.columns.values()])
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
