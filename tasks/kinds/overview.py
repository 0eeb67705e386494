"""The description of a probe's or a study's run."""

import re
from collections.abc import Sequence

from probing.schema.results import Result
from tasks.kinds.kind import result_name
from tasks.pages import MOST_CURVES, curves_page

_MOST_ROWS = 20


def overview(results: Sequence[Result], experiment_id: str) -> str:
    """A link to the curves and a table, in Markdown."""
    link = curves_page([experiment_id], [result.run_id or "" for result in results])
    which = f"the first {MOST_CURVES} results" if len(results) > MOST_CURVES else "every result"
    lines = [f"[LBNMI curves of {which}]({link})", ""]
    lines += [
        _row("Result", "Dimensions", "LBNMI", "LBA", "Majority", "First dimensions"),
        "| --- " * 6 + "|",
    ]
    for result in results[:_MOST_ROWS]:
        scores = (result.curves.lbnmi[-1], result.curves.lba[-1], result.majority_accuracy)
        cells = [result_name(result), str(len(result.dimensions)), *(f"{score:.3f}" for score in scores)]
        lines.append(_row(*cells, ", ".join(result.names[:3])))
    if len(results) > _MOST_ROWS:
        lines += ["", f"The report has the other {len(results) - _MOST_ROWS}."]
    return "\n".join(lines)


def _row(*cells: str) -> str:
    """Users' words stay text. MLflow leaves no room between columns."""
    texts = (re.sub(r"[][<>&|*_`~\\!:@#]", lambda mark: f"&#{ord(mark[0])};", cell) for cell in cells)
    return "| " + "".join(f"{text}&emsp; | " for text in texts).rstrip()
