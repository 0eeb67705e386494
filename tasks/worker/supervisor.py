"""Seeing one job through: its lease, its time limit, and the process that runs it.

The work is in another process, so the lease is renewed whatever a kernel does with the interpreter's lock,
and a job can be stopped in the middle of any call.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sqlalchemy.exc import OperationalError

from probing.progress import in_words
from tasks.job import Job, LeaseLostError, NotFoundError
from tasks.queue.backend import Backend
from tasks.queue.child import Child
from tasks.storage.packing import staging
from tasks.stores import patiently
from tasks.table.database import reason
from tasks.table.leases import Lease, Position
from tasks.worker.attempts import (
    KILLED_FOR_MEMORY,
    Failure,
    Order,
    Stop,
    Stopped,
    Success,
    describe_exit,
    memory_kills,
    was_killed_for_memory,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 0.1
_GRACE = 1.0
"""Seconds in which a job may stop by itself, which keeps its model loaded, before it is killed."""


class Supervisor:
    def __init__(self, backend: Backend, name: str, runner_environment: dict[str, str]) -> None:
        self.stopping = threading.Event()
        self.is_busy = False
        self.messages_seen = 0
        self._backend = backend
        self._name = name
        self._environment = runner_environment
        # A renewal is also how a cancellation is noticed.
        self._renew_period = min(0.5, backend.config.lease_seconds / 4)
        self._runner = self._start_runner()

    def close(self) -> None:
        self._runner.kill()

    def look_at(self, job_id: str) -> None:
        """Run the job, if it is still there to be claimed."""
        self.messages_seen += 1
        self.is_busy = True
        try:
            if not self.stopping.is_set():
                self._claim_and_run(job_id)
        finally:
            self.is_busy = False

    def _claim_and_run(self, job_id: str) -> None:
        claimed = self._write(lambda: self._backend.leases.claim(job_id, self._name))
        if claimed is None:
            self._warn_if_unknown(job_id)
            return
        job, lease = claimed
        log.info("Started attempt %d", job.attempts, extra={"job_id": job.id})
        self._ensure_runner()
        try:
            self._follow_study(job)
            with staging(self._backend.scratch) as scratch:
                self._attend(Order(job, lease, scratch))
        except LeaseLostError:
            log.info("Stopped: cancelled, or given to another worker", extra={"job_id": job.id})
        self._follow_study(job)
        self._write(lambda: self._backend.dispatcher.send_new(job.parent_id or job.id))
        if not self.stopping.is_set():
            self._ensure_runner()

    def _attend(self, order: Order) -> None:
        job, lease, leases = order.job, order.lease, self._backend.leases
        kills_before = memory_kills()
        try:
            ending = self._watch(order)
        except (EOFError, ConnectionError):
            status = self._runner.kill()
            if was_killed_for_memory(status, kills_before, memory_kills()):
                ending = Failure(KILLED_FOR_MEMORY)
            elif self.stopping.is_set():
                ending = Stopped()
            else:
                log.error(describe_exit(status), extra={"job_id": job.id})
                self._write(lambda: leases.lose(lease, describe_exit(status)))
                return
        except BaseException:
            self._stop_job()
            raise

        if isinstance(ending, Success):
            self._write(lambda: leases.succeed(lease, ending.outcome))
            log.info("Succeeded", extra={"job_id": job.id})
        elif isinstance(ending, Failure):
            if not ending.expected:
                self._runner.kill()
            self._write(lambda: leases.fail(lease, ending.message, ending.field))
            log.warning("Failed: %s", ending.message, extra={"job_id": job.id})
        else:
            self._write(lambda: leases.hand_back(lease))
            log.info("Handed back", extra={"job_id": job.id})

    def _watch(self, order: Order) -> Success | Failure | Stopped:
        pipe = self._runner.pipe
        started = renewed = time.monotonic()
        position = None
        pipe.send(order)
        while True:
            if pipe.poll(_TICK):
                if not isinstance(message := pipe.recv(), Position):
                    return message
                position = message
            if self.stopping.is_set():
                self._runner.kill()
                return Stopped()
            if time.monotonic() > started + order.job.time_limit:
                self._stop_job()
                return Failure(_over_time(order.job, position), "time_limit", expected=True)
            if time.monotonic() > renewed + self._renew_period:
                self._renew(order.lease, position)
                renewed = time.monotonic()

    def _renew(self, lease: Lease, position: Position | None) -> None:
        try:
            self._backend.leases.renew(lease, position)
        except OperationalError as error:
            # Work on: if the job is given away meanwhile, the table will refuse this worker's result.
            log.warning("Cannot renew the lease: %s", reason(error), extra={"job_id": lease.job_id})

    def _stop_job(self) -> None:
        deadline = time.monotonic() + _GRACE
        with suppress(EOFError, OSError):
            self._runner.pipe.send(Stop())
            while (left := deadline - time.monotonic()) > 0 and self._runner.pipe.poll(left):
                message = self._runner.pipe.recv()
                if isinstance(message, Success | Stopped):
                    return
                if isinstance(message, Failure):
                    break
        self._runner.kill()

    def _warn_if_unknown(self, job_id: str) -> None:
        try:
            self._backend.jobs.get(job_id)
        except NotFoundError:
            log.warning(
                "The broker named a job that this worker's database lacks. "
                "Unless it was deleted, give the worker the same DIMPROBE_DATABASE_URL as the API.",
                extra={"job_id": job_id},
            )

    def _follow_study(self, job: Job) -> None:
        """Update the job's study now, without waiting for the sweeper to do it."""
        if job.parent_id:
            self._write(self._backend.leases.follow_members)

    def _ensure_runner(self) -> None:
        if not self._runner.is_alive:
            self._runner.kill()
            self._runner = self._start_runner()

    def _start_runner(self) -> Child:
        return Child("tasks.worker.job_process", self._backend.config, self._environment)

    def _write(self, step: Callable[[], T]) -> T:
        return patiently(step, give_up=self.stopping.is_set)


def _over_time(job: Job, position: Position | None) -> str:
    stage = in_words(position.stage) if position else "starting"
    return (
        f"The job passed its time limit of {job.time_limit:g} seconds, at the stage '{stage}'. "
        "Ask for less, or raise the request's time_limit or the service's DIMPROBE_TIME_LIMIT."
    )
