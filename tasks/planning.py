"""From a request, new or repeated, to its rows of the job table."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, field_validator

from probing.data.values import value_key
from probing.errors import DimprobeError
from probing.outcomes.probe import ProbeOutcome
from probing.report.rows import result_name
from probing.schema.fields import Input, Name, Role, Settings, parse_settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result
from tasks.job import Job, NewJob
from tasks.kinds import kind_named, probe_results, settings_of
from tasks.storage.inputs import named_path, pointing_at

TagName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=100)]
# What dimprobe itself sets on runs, besides those that start with `dimprobe.`.
_OWN_TAGS = {
    "attribute", "data_hash", "dataset", "dimension_names", "encoder_revision", "estimator", "language", "layer",
    "method", "model", "model_labelled", "model_revision", "notes", "position", "site",  "warnings",
}  # fmt: skip


class Filing(Settings):
    """The name and tags that a job of any kind may be given. They are no part of its settings."""

    name: Name | None = None
    """What lists and MLflow call the job."""
    tags: dict[TagName, Name] = Field({}, max_length=50)
    """Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`."""

    @field_validator("tags")
    @classmethod
    def _refuse_own_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for name in tags:
            if name in _OWN_TAGS or name.startswith(("mlflow.", "dimprobe.")):
                raise DimprobeError(f"dimprobe sets the tag {name} itself; choose another name")
        return tags


UNFILED = Filing()


def split_filing(request: Any) -> tuple[Filing, Any]:
    """A request's name and tags, and the rest of it."""
    if not isinstance(request, dict):
        return UNFILED, request
    rest = dict(request)
    filed = {name: rest.pop(name) for name in Filing.model_fields if name in rest}
    return parse_settings(Filing, filed), rest


def filing_of(job: Job) -> Filing:
    """The filing for a rerun of this job. A member's name was made by its study, and is dropped."""
    return Filing(name=None if job.parent_id else job.name, tags=job.tags)


def plan(
    kind_name: str,
    settings: Settings,
    time_limit: float,
    admit: Callable[[Input], str],
    filing: Filing = UNFILED,
    name_of: Callable[[str], str] = str,
    **columns: Any,
) -> tuple[NewJob, list[NewJob]]:
    """A request as rows of the job table: its own, and its members'. All get the tags and `columns`."""
    kind = kind_named(kind_name)
    # A study's name is a setting too, since it heads the report.
    if filing.name and "name" in type(settings).model_fields:
        settings = settings.model_copy(update={"name": filing.name})
    # A model's pattern is checked later, once it has been filled in for each member.
    admitted = settings.with_inputs(
        lambda named: named.text if named.role is Role.MODEL_PATTERN else admit(named)
    )
    settings = kind.settle(admitted, name_of)
    members = [
        replace(plan(member_kind, member, time_limit, admit, filing, **columns)[0], name=name, rerun_of=None)
        for name, member_kind, member in kind.members(settings)
    ]
    # The dataset and the model get columns, for the filters of the list. A study is found through its members.
    first = (
        {}
        if members
        else {named.role: named.text for named in reversed(settings.inputs()) if named.field != "judge"}
    )
    request = NewJob(
        kind=kind_name,
        settings=settings.model_dump(mode="json"),
        dataset=_indexable(first.get(Role.DATASET)),
        model=_indexable(first.get(Role.MODEL)),
        device=kind.device(settings),
        time_limit=time_limit,
        name=getattr(settings, "name", filing.name),
        tags=filing.tags,
        **columns,
    )
    return request, members


def _indexable(text: str | None) -> str | None:
    """The text, cut short since PostgreSQL cannot index more than about 2,700 bytes."""
    return text and text[:600]


_SAME_SCORE = 1e-6
_ORIGINS = {
    "data_hash": "The data",
    "model_revision": "The model's weights",
    "encoder_revision": "The encoder",
}


def settings_from_anywhere(job: Job) -> Settings:
    """A job's settings, with the relative paths of a local one starting where its command ran."""

    def anchored(named: Input) -> str:
        path = named_path(replace(named, role=Role.MODEL) if named.role is Role.MODEL_PATTERN else named)
        if path is None and job.workdir and os.path.exists(Path(job.workdir, named.text)):  # noqa: PTH110
            # If a folder there had the name of the sample, a treebank or a repository, that folder was read.
            path = Path(named.text)
        if path is None or path.is_absolute():
            return named.text
        if not job.workdir:
            raise DimprobeError(
                f"Job {job.id} did not record the folder in which it found {named.text}. Run its command again.",
                field=named.field,
            )
        return pointing_at(named, job.workdir / path)

    settings = settings_of(job.kind, job.settings)
    return settings.with_inputs(anchored) if job.local else settings


def request_behind(outcome: ProbeOutcome) -> ProbeSettings:
    """The outcome's settings. Where its study narrowed the values, they name those that were kept."""
    unshared = (values for result in outcome.results for values in result.unshared_values.values())
    left_out = {value_key(value) for values in unshared for value in values}
    if not left_out:
        return outcome.settings
    kept = sorted({value for result in outcome.results for value in result.values})
    if both := [value for value in kept if value_key(value) in left_out]:
        raise DimprobeError(
            f"This probe's study kept the value {both[0]} for one attribute and left it out of another, which no "
            f"request can say. Rerun it where the study ran, by its id: {outcome.results[0].job_id}."
        )
    return outcome.settings.model_copy(update={"values": kept})


def changes(before: BaseModel, after: BaseModel) -> list[str]:
    """How a repeat differs from the original: in what it was made from, then in what it found."""
    old, new = _by_place(before), _by_place(after)
    if not (old or new):
        first, second = (
            one.model_dump(exclude={"run_id", "settings", "notes", "verdict", "format_version"})
            for one in (before, after)
        )
        found = [f"{name} differs." for name in first if first[name] != second[name] and name not in _ORIGINS]
        return [*_origins(first, second), *found]
    pairs = [(old[key], new[key]) for key in old if key in new]
    lines = [line for first, second in pairs for line in _origins(first.model_dump(), second.model_dump())]
    lines += [line for first, second in pairs for line in _findings(first, second)]
    lines += [f"{result_name(result)}: no longer a result." for key, result in old.items() if key not in new]
    lines += [f"{result_name(result)}: a new result." for key, result in new.items() if key not in old]
    return list(dict.fromkeys(lines))


def _by_place(outcome: BaseModel) -> dict[tuple[int, str], Result]:
    return {(getattr(result, "member", 0), result.folder): result for result in probe_results(outcome)}


def _origins(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for field, what in _ORIGINS.items():
        if before.get(field) != after.get(field):
            yield f"{what} changed: {field} was {str(before[field])[:12]}, and is {str(after[field])[:12]}."
    if before.get("sae") and before["sae"]["revision"] != after["sae"]["revision"]:
        yield "The SAE's weights changed."
    if after.get("software") and not before["software"]:
        yield "The original did not record its software."
    for name, was in (before.get("software") or {}).items():
        if was and was != after["software"][name]:
            yield f"{name} was {was}, and is {after['software'][name] or 'unknown'}."


def _findings(before: Result, after: Result) -> Iterator[str]:
    name = result_name(after)
    if before.estimator != after.estimator:
        yield f"{name}: the estimator was {before.estimator}, and is {after.estimator}."
    if before.values != after.values:
        yield f"{name}: the values were {', '.join(before.values)}, and are {', '.join(after.values)}."
    if before.dimensions != after.dimensions:
        shared = len(set(before.dimensions) & set(after.dimensions))
        yield f"{name}: the selection differs, and keeps {shared} of {len(before.dimensions)} dimensions."
    if (lead := after.curves.lead) != before.curves.lead:
        return
    was, now = (getattr(each.curves, lead.name)[-1] for each in (before, after))
    if abs(was - now) > _SAME_SCORE:
        yield f"{name}: the last {lead.label} was {was:.6f}, and is {now:.6f}."
