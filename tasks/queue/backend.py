"""What a user may ask of the service."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from probing.errors import DimprobeError
from probing.schema.fields import Input, Settings
from tasks.job import Job, WrongStateError
from tasks.planning import UNFILED, Filing, plan
from tasks.queue.broker import Dispatcher, make_celery
from tasks.storage.inputs import confined, with_whole_id
from tasks.stores import Stores

log = logging.getLogger(__name__)

NO_WORKER = "No worker is running, or none can hear the broker. Start one with `dimprobe worker`."


class Backend(Stores):
    """The stores, with a way to tell the workers."""

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.engine, self.roster, make_celery(self.config))

    def submit(
        self,
        kind: str,
        settings: Settings,
        *,
        idempotency_key: str | None = None,
        time_limit: float | None = None,
        vet: Callable[[Input], None] | None = None,
        filing: Filing = UNFILED,
        rerun_of: str | None = None,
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
            named = replace(named, text=with_whole_id(named, lambda start: self.jobs.find(start).id))
            text = confined(named, self.config.data_dirs)
            self.check_reference(named)
            if vet:
                vet(named)
            return text

        request, members = plan(
            kind,
            settings,
            time_limit or self.config.time_limit,
            admit,
            filing,
            self.uploads.name_of,
            rerun_of=rerun_of,
        )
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
        if self.jobs.get(job_id).local:
            raise WrongStateError(f"Job {job_id} was run by a command, not a worker. Run that command again.")
        job = self.jobs.retry(job_id, self.config.max_queued)
        log.info("Queued again at a user's request", extra={"job_id": job_id})
        self.dispatcher.send_new(job_id)
        return job

    def waiting_reason(self, job: Job) -> str | None:
        """Why no worker can take this job, or the members that it waits for."""
        if job.state.is_final or job.worker or job.local:
            return None
        devices = {job.device} if job.ready else self.jobs.waiting_devices(job.id)
        served = self.roster.served_queues()
        if devices and not served:
            return NO_WORKER
        if "cuda" in devices and "gpu" not in served:
            return "No worker takes the gpu queue. Start one where there is a GPU, or ask for device 'auto'."
        if "cpu" in devices and "cpu" not in served:
            return "No worker takes the cpu queue. Start one with `dimprobe worker --queue cpu`."
        return None
