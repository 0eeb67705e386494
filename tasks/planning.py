"""From a request, with its name and tags, to its rows of the job table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, StringConstraints, field_validator

from probing.errors import DimprobeError
from probing.schema.fields import Input, Name, Role, Settings, parse_settings
from tasks.job import Job, NewJob
from tasks.kinds import kind_named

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
    # A pattern is admitted as what it becomes in each member.
    admitted = settings.with_inputs(
        lambda named: named.text if named.role is Role.MODEL_PATTERN else admit(named)
    )
    settings = kind.settle(admitted, name_of)
    members = [
        replace(plan(member_kind, member, time_limit, admit, filing, **columns)[0], name=name, rerun_of=None)
        for name, member_kind, member in kind.members(settings)
    ]
    # For the filters of the list. A study is found through its members.
    first = {} if members else {named.role: named.text for named in reversed(settings.inputs())}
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
    """PostgreSQL cannot index more than about 2,700 bytes."""
    return text and text[:600]
