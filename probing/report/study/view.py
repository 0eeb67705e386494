"""A study's outcome as tables and remarks."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from probing.report.rows import probed_at
from probing.report.study.main_table import MainTable
from probing.report.tables import explained, listed_values, score_cells, with_values
from probing.report.verdict import sufficient
from probing.report.view import Cell, Link, Table
from probing.schema.curves import HEADLINES, Score, with_maxima
from probing.stats.aggregates import group_by, most_steps, steps_up_to
from probing.studies.summary import Omission, SeriesMeans, StudyResult, mean_transfer

if TYPE_CHECKING:
    from probing.outcomes.study import StudyOutcome


EARLY_STEPS = (2, 10)


def transfer_tables(main: MainTable) -> Iterator[Table]:
    """For each attribute and model, every pair by the score that shows an inversion."""
    for block in main.blocks:
        score = block[0].results[0].curves.against_chance[-1]
        rows: dict[str, dict[str, Cell]] = {}
        names = dict.fromkeys(each.target for line in block for each in line.transfers)
        for line in block:
            for source, seeds in group_by(line.transfers, lambda each: each.source).items():
                target, further = seeds[0].target, score.name if score.name in seeds[0].further else None
                for name, way in ((source, "unchanged"), (target, "own")):
                    row = rows.setdefault(name, {"From": name} | {f"To\n{each}": None for each in names})
                    row[f"To\n{target}"] = mean_transfer(seeds, way, further)
        if rows and not block[0].results[0].lineage:
            yield Table(
                [rows[name] for name in names if name in rows],
                title=f"{main.heading(block)}: {score.label} of each dataset's probe, unchanged, on each dataset",
                caption=f"At the target's chosen layer. Well under {score.chance or 0:g}, the label inverts.",
            )


def means_table(outcome: "StudyOutcome", *, wide: bool = False) -> Table:
    """The leading score of each series and layer. A wide table has every mean."""
    rows = []
    for means in outcome.summary.means:
        marks = " (model-labelled)" * means.model_labelled + " (values differ)" * (means.same_values is False)
        row: dict[str, Cell] = {
            "Mean of": means.series + marks,
            "Layer": probed_at(outcome.results, means.series, means.layer).layer_label,
            "Results": means.results,
        }
        curves = mean_curves(means)
        shown = next(
            each for each in outcome.results if each.series == means.series and each.curves.lead in curves
        )
        lead = shown.headlines[0]
        last = max(curves[lead])
        row |= {f"{lead.label}@{step}": curves[lead].get(step) for step in steps_up_to(last, EARLY_STEPS)}
        if (zeros := getattr(means, f"zero_{lead.name}", None)) is not None:
            row[f"With {lead.label} 0"] = zeros
        if wide:
            row |= {f"{score.label}@{last}": curve[last] for score, curve in curves.items()}
            references = (
                score.reference for score in HEADLINES if score.reference and (score.best in curves)
            )
            row |= {each.label: getattr(means, each.name) for each in references}
            reached = ", ".join(str(count) for count in means.dimensions_to_reach.values() if count)
            row["Dimensions for 50, 90, 95% of the best"] = reached or None
        rows.append(row)
    return Table(
        rows, caption="\n".join(map(explained, dict.fromkeys(r.headlines[0] for r in outcome.results)))
    )


def results_tables(outcome: "StudyOutcome", reports: dict[int, str]) -> dict[str, Table]:
    """Every result, by series. `reports` has the address of each member's own."""
    steps = most_steps(outcome.results)

    def row(result: StudyResult) -> dict[str, Cell]:
        return {
            "Dataset": Link(result.dataset_name, reports[result.member]),
            "Attribute": with_values(result.attribute, listed_values(result))
            + ", model-labelled" * result.model_labelled,
            "Seed": result.seed,
            "Layer": result.layer_label,
            "First": result.dimension_names[0],
            "Suffice": sufficient(result),
            **score_cells(result, steps),
        }

    by_series = group_by(outcome.results, lambda result: result.series)
    return {series: Table(list(map(row, results))) for series, results in by_series.items()}


def mean_curves(means: SeriesMeans) -> dict[Score, dict[int, float]]:
    """Each score that was averaged, by number of dimensions."""
    return {score: curve for score in with_maxima(HEADLINES) if (curve := getattr(means, score.name, None))}


def omitted(title: str, omissions: Iterable[Omission]) -> list[str]:
    return [
        f"{title}: {' · '.join(filter(None, (each.dataset, each.series)))}: {each.reason}"
        for each in omissions
    ]
