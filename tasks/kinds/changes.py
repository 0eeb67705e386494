"""What a rerun found changed, in words."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from probing.schema.results import Result
from tasks.kinds.kind import probe_results, result_name

_SAME_SCORE = 1e-6
_ORIGINS = {
    "data_hash": "The data",
    "model_revision": "The model's weights",
    "encoder_revision": "The encoder",
}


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
    lines += [f"{result_name(result)}: no longer a result." for key, result in old.items() if key not in new]
    lines += [f"{result_name(result)}: a new result." for key, result in new.items() if key not in old]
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
        yield f"{result_name(after)}: the values were {', '.join(before.values)}, and are {', '.join(after.values)}."
    if before.dimensions != after.dimensions:
        shared = len(set(before.dimensions) & set(after.dimensions))
        yield f"{result_name(after)}: the selection differs, and keeps {shared} of {len(before.dimensions)} dimensions."
    was, now = before.curves.nmi[-1], after.curves.nmi[-1]
    if abs(was - now) > _SAME_SCORE:
        yield f"{result_name(after)}: the last NMI was {was:.6f}, and is {now:.6f}."
