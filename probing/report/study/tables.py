"""A study's CSV files, as rows."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from probing.report.rows import (
    Row,
    estimate_columns,
    identity_columns,
    origin_columns,
    probed_at,
    summary_rows,
    tidy_rows,
)
from probing.stats.overlap import overlap
from probing.stats.replicates import estimate
from probing.studies.layer_choice import paired_with_last_step
from probing.studies.summary import StudyResult, Transfer

if TYPE_CHECKING:
    from probing.outcomes.study import StudyOutcome


def study_tables(outcome: "StudyOutcome") -> dict[str, list[Row]]:
    return {
        "curves": tidy_rows(outcome.results),
        "results": summary_rows(outcome.results),
        "overlap": list(_overlap_rows(outcome)),
        "transfer": [_transfer_row(each, outcome) for each in outcome.summary.transfers],
        "training": [_training_row(*pair) for pair in paired_with_last_step(outcome.results)],
    }


def _overlap_rows(outcome: "StudyOutcome") -> Iterator[Row]:
    values = {(r.series, r.attribute, r.dataset_name): " ".join(r.values) for r in reversed(outcome.results)}
    for family in outcome.summary.overlaps:
        layer = probed_at(outcome.results, family.series, family.layer).layer_label
        for pair in family.pairs:
            cells = {
                name: " ".join(map(str, cell)) if isinstance(cell, list | tuple) else cell
                for name, cell in pair
            }
            yield {
                **family.model_dump(exclude={"pairs"}),
                "layer": layer,
                **cells,
                "first_values": values[family.series, family.attribute, pair.first],
                "second_values": values[family.series, family.attribute, pair.second],
            }


def _transfer_row(transfer: Transfer, outcome: "StudyOutcome") -> Row:
    ways = ("unchanged", "refitted", "own", "random")
    row = transfer.model_dump(exclude={*ways, "further"}) | {"values": " ".join(transfer.values)}
    row["layer"] = probed_at(outcome.results, transfer.series, transfer.layer).layer_label
    for way in ways:
        row |= estimate_columns(way, getattr(transfer, way))
    for score, way in product(transfer.further, ways):
        row |= estimate_columns(f"{way}_{score}", transfer.scored(way, score))
    return row


def _training_row(result: StudyResult, last: StudyResult) -> Row:
    kept, lead = overlap("", "", result, last), result.curves.lead.name
    return {
        **identity_columns(result),
        **origin_columns(result),
        **estimate_columns(lead, estimate(result.curves, result.intervals, lead)),
        "shared_with_last_step": kept.shared,
        "chance": kept.expected,
    }
