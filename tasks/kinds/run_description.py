"""The description of a probe's or a study's run."""

import re
from collections.abc import Sequence

from probing.schema.results import Result
from tasks.kinds.kind import result_name
from tasks.pages import MOST_CURVES, curves_page, run_page

_HEADINGS = ("Result", "Dimensions", "LBNMI", "LBA", "Majority", "First dimensions")
_MOST_ROWS = 20


def overview(results: Sequence[Result], experiment_id: str, report_page: str) -> str:
    """Links to the report and the curves, and a table whose rows link to their runs, in Markdown."""
    curves = curves_page([experiment_id], [result.run_id or "" for result in results])
    which = f"the first {MOST_CURVES} results" if len(results) > MOST_CURVES else "every result"
    lines = [f"[Report]({report_page}) · [LBNMI curves of {which}]({curves})", ""]
    lines += [_row(*_HEADINGS), "| --- " * len(_HEADINGS) + "|"]
    for result in results[:_MOST_ROWS]:
        name = f"[{_as_text(result_name(result))}]({run_page(experiment_id, result.run_id or '')})"
        scores = (result.curves.lbnmi[-1], result.curves.lba[-1], result.majority_accuracy)
        figures = [str(len(result.dimensions)), *(f"{score:.3f}" for score in scores)]
        lines.append(_row(name, *figures, _as_text(", ".join(result.names[:3]))))
    if len(results) > _MOST_ROWS:
        lines += ["", f"The report has the other {len(results) - _MOST_ROWS}."]
    return "\n".join(lines)


def _as_text(words: str) -> str:
    return re.sub(r"[][<>&|*_`~\\!:@#]", lambda mark: f"&#{ord(mark[0])};", words)


def _row(*cells: str) -> str:
    """MLflow leaves no room between columns."""
    return "| " + "".join(f"{cell}&emsp; | " for cell in cells).rstrip()
