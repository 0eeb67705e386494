"""The routes that every kind of job has."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from flask import Response, g, request, send_file, url_for
from flask_openapi3 import APIBlueprint
from pydantic import BaseModel, Field, StringConstraints

from probing.report.rows import Row, to_csv
from probing.schema.fields import parse_settings
from service.api.bodies import read_json
from service.api.context import backend, limits
from service.api.openapi import BINARY, api_blueprint, json_content, problems, reply
from service.api.status import JobFilter, JobPath, Parameters, page_of, status_of
from service.documents import ArtifactList, JobPage, JobStatus
from service.resources import Outcome, Resource
from tasks.job import Job, NotFoundError

# Artifacts hold users' words. In a sandbox a page has an origin of its own, and runs no script.
_ARTIFACT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class SubmitHeaders(BaseModel):
    idempotency_key: Annotated[str, StringConstraints(max_length=200, pattern=r"^[ -~]*$")] | None = Field(
        None,
        alias="Idempotency-Key",
        description="Any text of your own. The same request with the same key gives the job it first made.",
    )


class SubmitOptions(Parameters):
    time_limit: Annotated[int, Field(ge=1, le=10**8)] | None = None
    """Seconds that the job may run, if fewer than the server allows."""


class ResultFormat(Parameters):
    format: Literal["json", "csv"] | None = None
    """Default: by the Accept header, or else JSON."""


class ArtifactPath(JobPath):
    name: str


def job_blueprint(
    resource: Resource[Outcome],
    description: str,
    *,
    example: dict[str, Any],
    rows: Callable[[Outcome], list[Row]],
) -> APIBlueprint:
    """`example` is a request for the docs page. `rows` makes the CSV of an outcome."""
    blueprint = api_blueprint(resource.route, description)
    _add_submission(blueprint, resource, example)
    _add_control(blueprint, resource)
    _add_results(blueprint, resource, rows)
    return blueprint


def _add_submission(blueprint: APIBlueprint, resource: Resource[Any], example: dict[str, Any]) -> None:
    content = json_content(blueprint, resource.settings, "validation")
    content["application/json"]["example"] = example

    @blueprint.post(
        "",
        responses={202: JobStatus, **problems(400, 413, 415, 429)},
        openapi_extensions={"requestBody": {"required": True, "content": content}},
    )
    def submit(header: SubmitHeaders, query: SubmitOptions) -> Response:
        """Queue a job
        The `LongText` header is where to ask for its status.
        """
        settings = parse_settings(resource.settings, read_json())
        job = backend().submit(
            resource.kind,
            settings,
            idempotency_key=header.idempotency_key or None,
            time_limit=query.time_limit,
            vet=limits().check_model,
        )
        return _accepted(job)


def _add_control(blueprint: APIBlueprint, resource: Resource[Any]) -> None:
    @blueprint.get("", responses={200: JobPage})
    def list_jobs(query: JobFilter) -> Response:
        """List jobs"""
        return reply(page_of(resource.kind, query))

    @blueprint.get("/<id>", responses={200: JobStatus, **problems(404)})
    def status(path: JobPath) -> Response:
        """See where a job stands"""
        return reply(status_of(_find(resource, path.id)))

    @blueprint.post("/<id>/cancel", responses={200: JobStatus, **problems(404, 409)})
    def cancel(path: JobPath) -> Response:
        """Stop a queued or running job"""
        return reply(status_of(backend().cancel(_find(resource, path.id).id)))

    @blueprint.post("/<id>/retry", responses={202: JobStatus, **problems(404, 409, 429)})
    def retry(path: JobPath) -> Response:
        """Queue again what failed or was cancelled"""
        return _accepted(backend().retry(_find(resource, path.id).id))


def _add_results(
    blueprint: APIBlueprint, resource: Resource[Outcome], rows: Callable[[Outcome], list[Row]]
) -> None:
    formats = {
        **json_content(blueprint, resource.outcome, "serialization"),
        "text/csv": {"schema": {"type": "string"}},
    }

    @blueprint.get("/<id>/results", responses={200: {"content": formats}, **problems(404, 409)})
    def results(path: JobPath, query: ResultFormat) -> Response:
        """Get a finished job's results, as JSON or CSV"""
        document = backend().jobs.outcome(_find(resource, path.id).id)
        accepts_csv = request.accept_mimetypes.best_match(list(formats)) == "text/csv"
        if query.format == "csv" or (query.format is None and accepts_csv):
            table = to_csv(rows(resource.outcome.model_validate_json(document)))
            return Response(table, mimetype="text/csv", headers={"Vary": "Accept"})
        return Response(document, mimetype="application/json", headers={"Vary": "Accept"})

    @blueprint.get("/<id>/artifacts", responses={200: ArtifactList, **problems(404, 409)})
    def artifacts(path: JobPath) -> Response:
        """List a finished job's files"""
        return reply(ArtifactList(items=backend().artifacts.names(_find(resource, path.id))))

    @blueprint.get(
        "/<id>/artifacts/<path:name>", responses={200: {"content": {"*/*": BINARY}}, **problems(404, 409)}
    )
    def artifact(path: ArtifactPath) -> Response:
        """Get one file, such as report.html"""
        response = send_file(backend().artifacts.path(_find(resource, path.id), path.name), conditional=False)
        response.headers["Content-Security-Policy"] = _ARTIFACT_POLICY
        return response


def _find(resource: Resource[Any], job_id: str) -> Job:
    job = backend().jobs.get(job_id)
    g.job_id = job.id
    if job.kind != resource.kind:
        raise NotFoundError(f"Job {job_id} is not under {resource.route}: its kind is {job.kind}.")
    return job


def _accepted(job: Job) -> Response:
    g.job_id = job.id
    response = reply(status_of(job), 202)
    response.headers["LongText"] = url_for(".status", id=job.id)
    return response
