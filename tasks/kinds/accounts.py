"""Outcomes in words: a summary for a run's page, and what a rerun found changed."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from probing.schema.results import Result
from tasks.pages import MOST_CURVES, curves_page

_MOST_ROWS = 20
_SAME_SCORE = 1e-6
_ORIGINS = {
    "data_hash": "The data",
    "model_revision": "The model's weights",
    "encoder_revision": "The encoder",
}


def probe_results(outcome: BaseModel) -> list[Result]:
    """Its probes' results, if its kind has any."""
    return [each for each in getattr(outcome, "results", ()) if isinstance(each, Result)]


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
        cells = [_called(result), str(len(result.dimensions)), *(f"{score:.3f}" for score in scores)]
        lines.append(_row(*cells, ", ".join(result.names[:3])))
    if len(results) > _MOST_ROWS:
        lines += ["", f"The report has the other {len(results) - _MOST_ROWS}."]
    return "\n".join(lines)


def changes(before: BaseModel, after: BaseModel) -> list[str]:
    """How a repeat differs from the original: in what it was made from, then in what it found."""
    old, new = (
        {(getattr(each, "member", 0), each.folder): each for each in probe_results(one)}
        for one in (before, after)
    )
    if not (old or new):
        first, second = (one.model_dump(exclude={"run_id", "settings", "notes"}) for one in (before, after))
        found = [f"{name} differs." for name in first if first[name] != second[name] and name not in _ORIGINS]
        return [*_origins(first, second), *found]
    pairs = [(old[key], new[key]) for key in old if key in new]
    lines = [line for first, second in pairs for line in _origins(first.model_dump(), second.model_dump())]
    lines += [line for first, second in pairs for line in _findings(first, second)]
    lines += [f"{_called(result)}: no longer a result." for key, result in old.items() if key not in new]
    lines += [f"{_called(result)}: a new result." for key, result in new.items() if key not in old]
    return list(dict.fromkeys(lines))


def _origins(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for field, what in _ORIGINS.items():
        if before.get(field) != after.get(field):
            yield f"{what} changed: {field} was {str(before[field])[:12]}, and is {str(after[field])[:12]}."
    if before.get("sae") and before["sae"]["revision"] != after["sae"]["revision"]:
        yield "The SAE's weights changed."
    if after.get("software") and not before["software"]:
        yield "The original did not record its software."
    for name, was in (before.get("software") or {}).items():
        if was != after["software"][name]:
            yield f"{name} was {was}, and is {after['software'][name]}."


def _findings(before: Result, after: Result) -> Iterator[str]:
    if before.values != after.values:
        yield f"{_called(after)}: the values were {', '.join(before.values)}, and are {', '.join(after.values)}."
    if before.dimensions != after.dimensions:
        shared = len(set(before.dimensions) & set(after.dimensions))
        yield f"{_called(after)}: the selection differs, and keeps {shared} of {len(before.dimensions)} dimensions."
    was, now = before.curves.nmi[-1], after.curves.nmi[-1]
    if abs(was - now) > _SAME_SCORE:
        yield f"{_called(after)}: the last NMI was {was:.6f}, and is {now:.6f}."


def _called(result: Result) -> str:
    in_study = [getattr(result, name) for name in ("treebank_name", "series") if hasattr(result, name)]
    return " · ".join([*in_study, result.attribute, result.place])


def _row(*cells: str) -> str:
    """Users' words stay text. MLflow leaves no room between columns."""
    texts = (re.sub(r"[][<>&|*_`~\\!:@#]", lambda mark: f"&#{ord(mark[0])};", cell) for cell in cells)
    return "| " + "".join(f"{text}&emsp; | " for text in texts).rstrip()
