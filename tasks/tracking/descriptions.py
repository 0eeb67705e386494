"""The Markdown that describes a run on its page in MLflow."""

import re
from collections.abc import Iterable, Sequence

from probing.report.rows import result_name
from probing.report.tables import score_cells
from probing.report.view import Cell, Link, Table, as_text
from probing.schema.results import Result
from probing.stats.aggregates import most_steps
from tasks.pages import MOST_CURVES, curves_page, run_page

_MOST_ROWS = 20


def overview(results: Sequence[Result], experiment_id: str, report_page: str) -> str:
    """Links to the report and the curves, and a table whose rows link to their runs, in Markdown."""
    score = results[0].headlines[0]
    curves = curves_page([experiment_id], [result.run_id or "" for result in results], score.name)
    which = f"the first {MOST_CURVES} results" if len(results) > MOST_CURVES else "every result"
    has_seeds = len({result.seed for result in results}) > 1
    table = Table(
        [
            {
                "Result": Link(
                    result_name(result, with_seed=has_seeds), run_page(experiment_id, result.run_id or "")
                )
            }
            | {"First": result.dimension_names[0]}
            | score_cells(result, most_steps(results))
            for result in results[:_MOST_ROWS]
        ]
    )
    lines = [
        f"[Report]({report_page}) · [{score.label} curves of {which}]({curves})",
        "",
    ]
    lines += [_row(table.labels), "| --- " * len(table.labels) + "|"]
    lines += [_row(map(row.get, table.headings)) for row in table.rows]
    if len(results) > _MOST_ROWS:
        lines += ["", f"The report has the other {len(results) - _MOST_ROWS}."]
    return "\n".join(lines)


def as_markdown(cell: Cell) -> str:
    text = re.sub(r"[][<>&|*_`~\\!:@#]", lambda mark: f"&#{ord(mark[0])};", as_text(cell))
    return f"[{text}]({cell.address})" if isinstance(cell, Link) else text


def _row(cells: Iterable[Cell]) -> str:
    """MLflow leaves no room between columns."""
    return "| " + "".join(f"{as_markdown(cell)}&emsp; | " for cell in cells).rstrip()
