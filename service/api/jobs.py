"""The routes of jobs: those that every kind has, and those by which a remote worker gets and hands in files."""

import re
from typing import Annotated, Literal
from urllib.parse import quote, unquote, urljoin

from flask import Blueprint, Response, current_app, g, request, send_file, url_for
from flask_openapi3 import APIBlueprint
from pydantic import BaseModel, Field, StringConstraints

from probing.errors import DimprobeError
from probing.report.rows import to_csv
from probing.schema.fields import LongText, Name, Settings, parse_settings
from service.api.routing import (
    DryRun,
    IdPath,
    Paging,
    Parameters,
    api_blueprint,
    backend,
    deleting,
    in_api_words,
    json_body,
    json_content,
    limits,
    problems,
    read_json,
    reply,
    signed,
)
from service.documents import (
    API_PREFIX,
    ArtifactList,
    Changes,
    Deletion,
    DeletionRequest,
    JobPage,
    JobStatus,
    StageProgress,
)
from tasks.job import Job, NotFoundError, State, WrongStateError
from tasks.kinds import Kind, kind_named
from tasks.network import LEASE_HEADER
from tasks.planning import Filing, changes, filing_of, settings_from_anywhere, split_filing
from tasks.queue.tracker import outcome_with_ids
from tasks.storage.artifacts import REPORT, pack, staging, unpack, with_addresses
from tasks.table.database import storable
from tasks.table.job_store import Lease

LINKS_TO_FILES = "LINKS_TO_FILES"
"""The setting of an app that ends with one command, so that a link to the app itself would be dead."""
# Artifacts hold users' words. In a sandbox a page has an origin of its own, and runs no script.
_ARTIFACT_POLICY = (
    "sandbox allow-downloads; default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
)
_ANY_FILE = {"content": {"*/*": {"schema": {"type": "string", "format": "binary"}}}}
_SHOWN_IN_PLACE = (".html", ".json", ".png", ".svg")


class JobFilter(Paging):
    state: State | None = None
    dataset: LongText | None = None
    """A dataset, like a `model`, is given as the request named it, or by its upload's, file's or folder's name."""
    model: LongText | None = None
    parent_id: Name | None = None
    """Only the members of this study."""
    name: Name | None = None
    tag: list[LongText] = Field([], max_length=50)
    """NAME=VALUE. Repeat it for jobs that have all of several."""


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


class ArtifactPath(IdPath):
    name: str


def job_blueprint(kind: Kind) -> APIBlueprint:
    blueprint = api_blueprint(kind.route, kind.description)
    _add_submission(blueprint, kind)
    _add_status_and_deletion(blueprint, kind)
    _add_control(blueprint, kind)
    _add_results(blueprint, kind)
    return blueprint


def any_job_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/jobs", "Jobs of every kind.")

    @blueprint.get("", responses={200: JobPage})
    def list_all(query: JobFilter) -> Response:
        """List jobs of every kind"""
        return reply(_page_of(None, query))

    _add_status_and_deletion(blueprint, None)
    return blueprint


def deletions_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/deletions", "Several jobs and uploads at once, by id or by age.")

    @blueprint.post(
        "",
        responses={200: Deletion, **problems(400, 404, 409, 413, 415)},
        openapi_extensions=json_body(blueprint, DeletionRequest, {"older_than_days": 365, "dry_run": True}),
    )
    def remove() -> Response:
        """Delete jobs and uploads, with their files and their MLflow runs"""
        asked = parse_settings(DeletionRequest, read_json())
        return deleting(asked.ids, asked.older_than_days, dry_run=asked.dry_run)

    return blueprint


def _add_submission(blueprint: APIBlueprint, kind: Kind) -> None:
    body = json_body(blueprint, kind.settings_model, kind.example)
    schema = blueprint.components_schemas[f"{kind.settings_model.__name__}Request"]
    for name, field in Filing.model_json_schema()["properties"].items():
        schema["properties"].setdefault(name, field)

    @blueprint.post("", responses={202: JobStatus, **problems(400, 413, 415, 429)}, openapi_extensions=body)
    def submit(header: SubmitHeaders, query: SubmitOptions) -> Response:
        """Queue a job
        The `Location` header is where to ask for its status.
        """
        filing, settings = split_filing(read_json())
        return queue(parse_settings(kind.settings_model, settings), filing, header, query)

    @blueprint.post("/<id>/rerun", responses={202: JobStatus, **problems(404, 409, 429)})
    def rerun(path: IdPath, header: SubmitHeaders, query: SubmitOptions) -> Response:
        """Queue a new job with the settings of one that has succeeded
        Once it has too, its `changes` say what differs.
        """
        job = _find(kind, path.id)
        backend().jobs.outcome(job.id)  # Raises unless it has succeeded.
        return queue(settings_from_anywhere(job), filing_of(job), header, query, rerun_of=job.id)

    def queue(
        settings: Settings,
        filing: Filing,
        header: SubmitHeaders,
        query: SubmitOptions,
        rerun_of: str | None = None,
    ) -> Response:
        job = backend().submit(
            kind.name,
            settings,
            idempotency_key=header.idempotency_key or None,
            time_limit=query.time_limit,
            vet=limits().check_model,
            filing=filing,
            rerun_of=rerun_of,
        )
        return _accepted(job)


def _add_status_and_deletion(blueprint: APIBlueprint, kind: Kind | None) -> None:
    @blueprint.get("/<id>", responses={200: JobStatus, **problems(404)})
    def status(path: IdPath) -> Response:
        """See where a job stands"""
        return reply(_status_of(_find(kind, path.id)))

    @blueprint.delete("/<id>", responses={200: Deletion, **problems(404, 409)})
    def remove(path: IdPath, query: DryRun) -> Response:
        """Delete a finished job, with its files and its MLflow runs"""
        return deleting([_find(kind, path.id).id], dry_run=query.dry_run)


def _add_control(blueprint: APIBlueprint, kind: Kind) -> None:
    @blueprint.get("", responses={200: JobPage})
    def list_jobs(query: JobFilter) -> Response:
        """List jobs"""
        return reply(_page_of(kind.name, query))

    @blueprint.post("/<id>/cancel", responses={200: JobStatus, **problems(404, 409)})
    def cancel(path: IdPath) -> Response:
        """Stop a queued or running job"""
        return reply(_status_of(backend().cancel(_find(kind, path.id).id)))

    @blueprint.post("/<id>/retry", responses={202: JobStatus, **problems(404, 409, 429)})
    def retry(path: IdPath) -> Response:
        """Queue again what failed or was cancelled"""
        return _accepted(backend().retry(_find(kind, path.id).id))


def _add_results(blueprint: APIBlueprint, kind: Kind) -> None:
    formats = json_content(blueprint, kind.outcome_model, "serialization")
    formats["text/csv"] = {"schema": {"type": "string"}}

    @blueprint.get("/<id>/results", responses={200: {"content": formats}, **problems(404, 409)})
    def results(path: IdPath, query: ResultFormat) -> Response:
        """Get a finished job's results, as JSON or CSV"""
        outcome = outcome_with_ids(backend(), _find(kind, path.id))
        accepts_csv = request.accept_mimetypes.best_match(list(formats)) == "text/csv"
        if query.format == "csv" or (query.format is None and accepts_csv):
            return Response(to_csv(outcome.rows()), mimetype="text/csv", headers={"Vary": "Accept"})
        return Response(outcome.model_dump_json(), mimetype="application/json", headers={"Vary": "Accept"})

    @blueprint.get("/<id>/changes", responses={200: Changes, **problems(404, 409)})
    def changes_of_rerun(path: IdPath) -> Response:
        """See how a finished rerun differs from the job that it repeats"""
        job = _find(kind, path.id)
        if not job.rerun_of:
            raise WrongStateError(f"Job {job.id} repeats no other. Rerun it, and ask this of the new job.")
        before, after = map(backend().outcome, (job.rerun_of, job.id))
        return reply(Changes(rerun_of=job.rerun_of, items=changes(before, after)))

    @blueprint.get("/<id>/artifacts", responses={200: ArtifactList, **problems(404, 409)})
    def artifacts(path: IdPath) -> Response:
        """List a finished job's files, with links that a browser can open"""
        job = _find(kind, path.id)
        names = backend().artifacts.names(job)
        return reply(ArtifactList(items=names, links={name: _link(job, name) for name in names}))

    @blueprint.get("/<id>/artifacts/<path:name>", responses={200: _ANY_FILE, **problems(404, 409)})
    def artifact(path: ArtifactPath) -> Response:
        """Get one file, such as report.html"""
        job = _find(kind, path.id)
        file = backend().artifacts.path(job, path.name)
        if file.suffix == ".html" and "signature" in request.args:
            response = Response(_with_signed_links(job, path.name), mimetype="text/html")
        else:
            response = send_file(file, as_attachment=file.suffix not in _SHOWN_IN_PLACE, conditional=False)
        response.headers["Content-Security-Policy"] = _ARTIFACT_POLICY
        return response


def _find(kind: Kind | None, job_id: str) -> Job:
    job = backend().jobs.find(job_id)
    g.job_id = job.id
    if kind and job.kind != kind.name:
        raise NotFoundError(f"Job {job_id} is not under {kind.route}: its kind is {job.kind}.")
    return job


def _link(job: Job, name: str) -> str:
    """The path at which a browser opens one of a job's files without the token."""
    route = f"{request.script_root}{API_PREFIX}{kind_named(job.kind).route}"
    return signed(f"{route}/{job.id}/artifacts/{quote(name)}")


def _with_signed_links(job: Job, page: str) -> str:
    """A browser does not carry a page's signature over to its links, so each of the job's files gets its own."""
    names = backend().artifacts.names(job)

    def sign(address: str) -> str:
        name = urljoin(page, unquote(address))
        return _link(job, name) if name in names else address

    return with_addresses(backend().artifacts.path(job, page).read_text(encoding="utf-8"), sign)


def _report_url(job: Job) -> str | None:
    if not (file := backend().artifacts.report(job)):
        return None
    return (
        file.as_uri()
        if current_app.config.get(LINKS_TO_FILES)
        else urljoin(request.host_url, _link(job, REPORT))
    )


def _accepted(job: Job) -> Response:
    g.job_id = job.id
    response = reply(_status_of(job), 202)
    response.headers["Location"] = url_for(".status", id=job.id)
    return response


def _status_of(job: Job) -> JobStatus:
    shown_as_stored = {name: getattr(job, name) for name in JobStatus.model_fields if hasattr(job, name)}
    dataset_name = job.dataset and backend().uploads.name_of(job.dataset)
    return JobStatus(
        **shown_as_stored | {"error": job.error and in_api_words(job.error, job.kind)},
        progress=StageProgress(done=job.done, total=job.total),
        dataset_name=dataset_name,
        waiting=backend().waiting_reason(job),
        members={str(state): count for state, count in backend().jobs.member_counts(job.id).items()},
        report_url=_report_url(job),
        mlflow_url=job.mlflow_link(backend().config.mlflow_url),
        curves_url=job.curves_link(backend().config.mlflow_url),
    )


def _page_of(kind: str | None, query: JobFilter) -> JobPage:
    tags = dict(tag.split("=", 1) for tag in query.tag if re.fullmatch(r"[A-Za-z0-9_.-]+=.+", tag))
    if len(tags) < len(set(query.tag)):
        raise DimprobeError(
            "Give each tag once, as NAME=VALUE. A name has only letters, digits, _, - and dots.", field="tag"
        )
    page = backend().jobs.page(
        kind=kind,
        after=query.cursor,
        tags=tags,
        dataset=backend().spellings("dataset", query.dataset),
        model=backend().spellings("model", query.model),
        **query.model_dump(include={"limit", "state", "parent_id", "name"}),
    )
    return JobPage(items=[_status_of(job) for job in page.jobs], next_cursor=page.next_cursor)


def exchange_blueprint() -> Blueprint:
    """Not public. Both routes take the job's lease in a header, and answer 409 once it has ended."""
    blueprint = Blueprint("exchange", __name__, url_prefix="/internal/jobs/<job_id>")

    @blueprint.get("/inputs/<name>")
    def send_input(job_id: str, name: str) -> Response:
        """A zip of an upload, or of a job's files."""
        _held_lease(job_id)
        return send_file(pack(backend().folder(name), backend().scratch), mimetype="application/zip")

    @blueprint.put("/files")
    def take_files(job_id: str) -> Response:
        """A zip that replaces the job's files."""
        lease = _held_lease(job_id)
        with staging(backend().scratch) as folder:
            unpack(request.stream, folder, backend().scratch)
            backend().artifacts.save(lease, folder)
        return Response(status=204)

    return blueprint


def _held_lease(job_id: str) -> Lease:
    g.job_id = job_id
    lease = Lease(backend().jobs.get(job_id).id, storable(request.headers.get(LEASE_HEADER)) or "")
    backend().leases.renew(lease)
    return lease
