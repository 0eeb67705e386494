"""The stores of one installation, and what a user may ask of them."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from probing.errors import DimprobeError
from probing.schema.fields import Input, Settings
from tasks.artifacts import ArtifactStore
from tasks.config import Config
from tasks.inputs import confined, reference
from tasks.job import Job, NotFoundError, State
from tasks.kinds.registry import kind_named
from tasks.table.database import open_database
from tasks.table.leases import LeaseStore
from tasks.table.outbox import Outbox
from tasks.table.roster import Roster
from tasks.table.store import JobStore, NewJob
from tasks.uploads import UploadStore, is_upload_id

if TYPE_CHECKING:
    from tasks.dispatch import Dispatcher

log = logging.getLogger(__name__)


class Backend:
    """Safe to share between threads, but not across a fork."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.scratch = config.home / "scratch"
        """For files on their way in or out: on the same disk, so that they can be renamed into place."""
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DimprobeError(
                f"Cannot write in {config.home}: {error.strerror}. Set DIMPROBE_HOME to a folder of yours."
            ) from None
        self.engine = open_database(config.database_url)
        self.jobs = JobStore(self.engine)
        self.leases = LeaseStore(self.engine, config.lease_seconds)
        self.outbox = Outbox(self.engine, config.lease_seconds)
        self.roster = Roster(self.engine, config.lease_seconds)
        self.uploads = UploadStore(config.home / "uploads", self.scratch)
        self.artifacts = ArtifactStore(config.home / "jobs", self.leases)

    @cached_property
    def dispatcher(self) -> "Dispatcher":
        # A run without the service has no use for Celery.
        from tasks.broker import make_celery
        from tasks.dispatch import Dispatcher

        return Dispatcher(self.engine, self.roster, make_celery(self.config))

    def close(self) -> None:
        self.engine.dispose()

    def submit(
        self,
        kind: str,
        settings: Settings,
        *,
        idempotency_key: str | None = None,
        time_limit: float | None = None,
        vet: Callable[[Input], None] | None = None,
    ) -> Job:
        """Check what a request names, store it, and tell the workers if the broker is up.

        `vet` sees each input, a study's members' too, and may raise to refuse the request.
        """
        if time_limit is not None and not 0 < time_limit <= self.config.time_limit:
            raise DimprobeError(
                f"time_limit must be above 0 and at most this service's limit, {self.config.time_limit:g} seconds.",
                field="time_limit",
            )

        def admit(named: Input) -> str:
            text = confined(named, self.config.data_dirs)
            self.check_reference(named)
            if vet:
                vet(named)
            return text

        request, members = plan(kind, settings, time_limit or self.config.time_limit, admit)
        job = self.jobs.add(
            request,
            members,
            idempotency_key=idempotency_key,
            max_queued=self.config.max_queued,
            reserve=self.artifacts.reserve,
        )
        log.info("Accepted a %s job", kind, extra={"job_id": job.id})
        self.dispatcher.send_new(job.id)
        return job

    def cancel(self, job_id: str) -> Job:
        job = self.jobs.cancel(job_id)
        log.info("Cancelled", extra={"job_id": job_id})
        return job

    def retry(self, job_id: str) -> Job:
        job = self.jobs.retry(job_id)
        log.info("Queued again at a user's request", extra={"job_id": job_id})
        self.dispatcher.send_new(job_id)
        return job

    def waiting_reason(self, job: Job) -> str | None:
        """Why no worker can take this job, or the members that it waits for."""
        if job.state.is_final or job.worker:
            return None
        devices = {job.device} if job.ready else self.jobs.waiting_devices(job.id)
        served = self.roster.served_queues()
        if devices and not served:
            return "No worker is running. Start one with `dimprobe worker`."
        if "cuda" in devices and "gpu" not in served:
            return (
                "No worker takes the gpu queue. Start one on a machine with a GPU, or ask for device 'auto'."
            )
        if "cpu" in devices and "cpu" not in served:
            return "No worker takes the cpu queue. Start one with `dimprobe worker --queue cpu`."
        return None

    def check_reference(self, named: Input) -> None:
        """Raise if the input names an upload or a trained tagger that is not there."""
        name = reference(named)
        try:
            if name and is_upload_id(name):
                self.uploads.get(name)
            elif name and ((job := self.jobs.get(name)).kind, job.state) != ("tagger", State.SUCCEEDED):
                raise DimprobeError(
                    f"Job {name} holds no trained tagger: it is a {job.kind} job, and {job.state}. "
                    "Name a tagger job that has succeeded.",
                    field=named.field,
                )
        except NotFoundError as error:
            raise DimprobeError(str(error), field=named.field) from None

    def clear_scratch(self) -> None:
        """Delete what killed processes left, once it is too old to belong to a running job."""
        cutoff = time.time() - self.config.time_limit - 24 * 3600
        for entry in self.scratch.iterdir():
            with suppress(FileNotFoundError):
                if entry.stat().st_mtime < cutoff:
                    shutil.rmtree(entry, ignore_errors=True)


def plan(
    kind_name: str, settings: Settings, time_limit: float, admit: Callable[[Input], str]
) -> tuple[NewJob, list[NewJob]]:
    """A request as rows of the job table: its own, and its members'."""
    kind = kind_named(kind_name)
    settings = kind.settle(kind.with_inputs(settings, admit))
    members = [plan(name, member, time_limit, admit)[0] for name, member in kind.members(settings)]
    # For the filters of the list. A study is found through its members.
    first = {} if members else {named.role: named.text for named in reversed(kind.inputs(settings))}
    request = NewJob(
        kind=kind_name,
        settings=settings.model_dump(mode="json"),
        treebank=_indexable(first.get("treebank")),
        model=_indexable(first.get("model")),
        device=kind.device(settings),
        time_limit=time_limit,
    )
    return request, members


def _indexable(text: str | None) -> str | None:
    """PostgreSQL cannot index more than about 2,700 bytes."""
    return text and text[:600]
