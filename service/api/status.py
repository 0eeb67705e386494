"""Jobs as the API shows them, and `/jobs`, which finds a job of any kind."""

from contextlib import suppress

from flask import Response
from flask_openapi3 import APIBlueprint
from pydantic import BaseModel, ConfigDict, Field

from probing.errors import DimprobeError
from probing.schema.fields import LongText, Name
from service.api.context import backend
from service.api.openapi import api_blueprint, problems, reply
from service.documents import JobPage, JobStatus, StageProgress
from tasks.job import Job, State
from tasks.uploads import is_upload_id


class Parameters(BaseModel):
    """A misspelt filter is refused: ignoring it would list the wrong things."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class JobPath(Parameters):
    id: str


class Paging(Parameters):
    limit: int = Field(50, ge=1, le=200)
    cursor: Name | None = None
    """`next_cursor` of the page before."""


class JobFilter(Paging):
    state: State | None = None
    treebank: LongText | None = None
    """Exactly as the request named it, as is `model`."""
    model: LongText | None = None
    parent_id: Name | None = None
    """Only the members of this study."""


def status_of(job: Job) -> JobStatus:
    shown_as_stored = {name: getattr(job, name) for name in JobStatus.model_fields if hasattr(job, name)}
    return JobStatus(
        **shown_as_stored,
        progress=StageProgress(done=job.done, total=job.total),
        treebank_name=_name_of(job.treebank),
        waiting=backend().waiting_reason(job),
        members={str(state): count for state, count in backend().jobs.member_counts(job.id).items()},
        mlflow_url=job.mlflow_link(backend().config.mlflow_url),
    )


def _name_of(treebank: str | None) -> str | None:
    if treebank and is_upload_id(treebank):
        with suppress(DimprobeError):  # Its folder may have been deleted.
            return backend().uploads.get(treebank).name
    return treebank


def page_of(kind: str | None, query: JobFilter) -> JobPage:
    page = backend().jobs.page(kind=kind, after=query.cursor, **query.model_dump(exclude={"cursor"}))
    return JobPage(items=[status_of(job) for job in page.jobs], next_cursor=page.next_cursor)


def any_job_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/jobs", "Jobs of every kind.")

    @blueprint.get("", responses={200: JobPage})
    def list_all(query: JobFilter) -> Response:
        """List jobs of every kind"""
        return reply(page_of(None, query))

    @blueprint.get("/<id>", responses={200: JobStatus, **problems(404)})
    def status(path: JobPath) -> Response:
        """See where a job of any kind stands"""
        return reply(status_of(backend().jobs.get(path.id)))

    return blueprint
