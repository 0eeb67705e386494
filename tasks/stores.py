"""The stores of one installation: opening them, waiting out their outages, and deleting from all at once."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import filterfalse
from pathlib import Path, PurePath
from typing import Any, TypeVar

import tenacity
from filelock import FileLock, Timeout
from sqlalchemy.exc import OperationalError

from probing.errors import DimprobeError
from probing.io.disk import prune_answers
from probing.schema.fields import Input, Role
from tasks.config import Config
from tasks.job import Job, NotFoundError, Removed, State, WrongStateError, is_job_id
from tasks.kinds import kind_named
from tasks.storage.artifacts import ArtifactStore, files_under, staging, sweep_staging
from tasks.storage.backups import finish_restore
from tasks.storage.inputs import UploadStore, is_upload_id, reference
from tasks.table.database import DatabaseDownError, adopt_local_jobs, open_database
from tasks.table.job_store import JobStore, LeaseStore, Roster
from tasks.table.outbox import Outbox

log = logging.getLogger(__name__)

T = TypeVar("T")


class Stores:
    """The job table, uploads and artifacts. Safe to share between threads, but not across a fork."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.scratch = config.scratch
        config.open_home()
        finish_restore(config.home)
        self.engine = open_database(config.database_url)
        adopt_local_jobs(self.engine, config.home / "local-jobs.db")
        self.jobs = JobStore(self.engine)
        self.leases = LeaseStore(self.engine, config.lease_seconds)
        self.outbox = Outbox(self.engine, config.lease_seconds)
        self.roster = Roster(self.engine, config.lease_seconds)
        self.uploads = UploadStore(config.home)
        self.artifacts = ArtifactStore(config.home / "jobs", self.leases)
        self.clear_leftovers()

    def close(self) -> None:
        self.engine.dispose()

    def check_reference(self, named: Input) -> None:
        """Raise if the input names an upload, a trained tagger or a result that is not there."""
        is_result = named.role is Role.RESULT
        kind, content = ("probe", "result") if is_result else ("tagger", "trained tagger")
        name = reference(named)
        try:
            if name and is_upload_id(name):
                self.uploads.get(name)
            elif name and ((job := self.jobs.get(name)).kind, job.state) != (kind, State.SUCCEEDED):
                raise DimprobeError(
                    f"Job {name} holds no {content}: it is a {job.kind} job, and {job.state}. Name a {kind} job "
                    "that has succeeded.",
                    field=named.field,
                )
        except NotFoundError as error:
            raise DimprobeError(str(error), field=named.field) from None

    def outcome(self, job_id: str) -> Any:
        """A job's outcome, parsed into its kind's model."""
        model = kind_named(self.jobs.get(job_id).kind).outcome_model
        return model.model_validate_json(self.jobs.outcome(job_id))

    def folder(self, name: str) -> Path:
        """Where an upload, or a job's files, lie in this home folder."""
        return self.artifacts.folder(self.jobs.get(name)) if is_job_id(name) else self.uploads.folder(name)

    def spellings(self, column: str, name: str | None) -> list[str] | None:
        """The datasets or models of past jobs that go by this name: as uploads, as paths, or as it stands."""
        if name is None:
            return None
        stored = self.jobs.values_of(column)
        return [text for text in stored if name in (text, PurePath(text).name, self.uploads.name_of(text))]

    def command_lock(self, job_id: str) -> FileLock:
        """A local job's command holds this for as long as it lives."""
        return FileLock(self.artifacts.place(job_id) / "command.lock")

    def is_left_here(self, job: Job) -> bool:
        """Whether a local job was run in this home folder, by a command that has ended."""
        if not self.artifacts.is_reserved(job):
            return False
        with suppress(Timeout), self.command_lock(job.id).acquire(blocking=False):
            return True
        return False

    def end_abandoned(self) -> None:
        """Fail the local jobs whose commands were killed."""
        for job in filter(self.artifacts.is_reserved, self.jobs.unfinished_local()):
            with suppress(Timeout), self.command_lock(job.id).acquire(blocking=False):
                self.jobs.end(job.id, State.FAILED, "The command that ran it was killed. Run it again.")

    def clear_leftovers(self) -> None:
        """Delete what killed processes left: their staging folders, and the files of jobs that they were deleting."""
        sweep_staging(self.scratch)
        sweep_staging(self.config.home)
        for job_id in self.jobs.removed():
            self.artifacts.discard(job_id)


class ApiDownError(Exception):
    """The API did not answer a worker."""


def patiently(step: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T:
    """Wait out an outage, so that a restart of the database or the API costs no finished work."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((OperationalError, DatabaseDownError, ApiDownError)),
        wait=tenacity.wait_exponential(0.2, max=5),
        stop=lambda _: give_up(),
        before_sleep=_log_outage,
        reraise=True,
    )(step)


def _log_outage(state: tenacity.RetryCallState) -> None:
    # Only the first line: the rest is the statement, with its values.
    cause = str(state.outcome and state.outcome.exception()).partition("\n")[0]
    log.warning("Trying again in %.1f s: %s", state.upcoming_sleep, cause)


_ID = re.compile(r"(?:upload-)?[0-9a-f]{32}")


def delete(
    stores: Stores, ids: Sequence[str], days: float | None, *, dry_run: bool
) -> tuple[list[Removed], dict[str, str]]:
    """Delete all of `ids` or none; or whatever is older than `days` and free to go, and say why the rest is not."""
    stores.end_abandoned()
    if days is None:
        jobs = [*{job.id: job for job in map(stores.jobs.find, filterfalse(is_upload_id, ids))}.values()]
        uploads = [stores.uploads.get(each) for each in dict.fromkeys(ids) if is_upload_id(each)]
    else:
        cutoff = datetime.now(UTC) - timedelta(days=days)
        jobs = stores.jobs.ended_before(cutoff)
        uploads = [upload for upload in stores.uploads.all() if upload.created_at < cutoff]
    families = {job.id: [job, *stores.jobs.members(job.id)] for job in jobs}
    kept = _obstacles(stores, families, [upload.id for upload in uploads])
    if kept and days is None:
        raise WrongStateError(" ".join([*list(kept.values())[:5], "Nothing was deleted."]))

    jobs = [each for each in jobs if each.id not in kept]
    uploads = [each for each in uploads if each.id not in kept]
    deleted = [_described(stores, families[job.id]) for job in jobs]
    deleted += [Removed(upload.id, "upload", upload.name, sum(upload.files.values())) for upload in uploads]
    if not dry_run:
        stores.jobs.remove(*(job.id for job in jobs))
        stores.clear_leftovers()
        prune_answers(0)  # Cached cards quote the data, and do not record which job asked for them.
        for upload in uploads:
            with staging(stores.scratch) as aside:  # Moved first, so that nobody sees half of it.
                stores.uploads.folder(upload.id).rename(aside / upload.id)
    return deleted, kept


def _obstacles(stores: Stores, families: dict[str, list[Job]], upload_ids: list[str]) -> dict[str, str]:
    """Why each job or upload cannot be deleted.

    A job is in use while an unfinished one names it, and an upload while any does.
    """
    users, unfinished = defaultdict(list), set()
    for root_id, state, request in stores.jobs.requests():
        for named in _ID.findall(request):
            users[named].append(root_id)
        if not state.is_final:
            unfinished.add(root_id)
    found = {}
    for job, *members in families.values():
        if job.parent_id:
            found[job.id] = f"Job {job.id} is a member of a study. Delete the study, {job.parent_id}."
        elif job.id in unfinished:
            found[job.id] = f"Job {job.id} is still {job.state}. Wait for it to end, or cancel it."
        elif busy := [user for each in (job, *members) for user in users[each.id] if user in unfinished]:
            found[job.id] = f"Job {job.id} is in use by job {busy[0]}. Wait for that to end, or cancel it."
    for upload_id in upload_ids:
        if staying := [user for user in users[upload_id] if user not in families or user in found]:
            found[upload_id] = f"{upload_id} is in use by job {staying[0]}. Delete the jobs that name it."
    return found


def _described(stores: Stores, family: list[Job]) -> Removed:
    job = family[0]
    files = (file for each in family for file in files_under(stores.artifacts.place(each.id)).values())
    name = job.name or (job.dataset and stores.uploads.name_of(job.dataset))
    return Removed(job.id, job.kind, name, sum(file.stat().st_size for file in files))
