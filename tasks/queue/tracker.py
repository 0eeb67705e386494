"""Working through the outbox. `main` is the sweeper's process that writes to MLflow."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

from filelock import FileLock
from sqlalchemy.exc import DBAPIError

from probing.outcomes.folders import read_if_there
from probing.schema.plots import Undrawn
from tasks.config import Config
from tasks.job import Job, LeaseLostError, NotFoundError, State
from tasks.queue.child import Child
from tasks.queue.recorder import Recorder
from tasks.stores import Stores, patiently
from tasks.table.leases import Lease
from tasks.table.outbox import Event
from tasks.tracking.mlflow_store import erase_runs, experiment_id, prepare_store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_MOST_SWEEPS_OF_PAUSE = 8


class Tracker:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._failures: Counter[str] = Counter()
        self._renewed = 0.0

    @cached_property
    def client(self) -> Any:
        return prepare_store(self._stores.config)

    def due(self) -> Iterator[Job]:
        """The jobs to log from here. A local one is for its own command, and then for its own home folder."""
        stores = self._stores
        for root_id in stores.outbox.due():
            with suppress(NotFoundError):
                job = stores.jobs.get(root_id)
                if not job.local or (job.state.is_final and stores.is_left_here(job)):
                    yield job

    def erase(self) -> bool:
        """Delete the runs of some deleted jobs. False once there are none."""
        job_ids = self._stores.outbox.due_erasures(limit=20)
        for job_id in job_ids:
            self._stores.artifacts.discard(job_id)  # In case the deletion was killed before it got to them.
            erase_runs(self.client, self._stores.config, job_id)
            self._stores.outbox.erased(job_id)
        return bool(job_ids)

    def catch_up(self, root_id: str, *, force: bool = False) -> bool:
        """Log what the outbox has on a job and its members. False if that failed, or another process is at it."""
        outbox = self._stores.outbox
        lease = outbox.claim(root_id, force=force)
        if lease is None:
            return False
        try:
            for event in outbox.events(root_id):
                self._log(event, lease)
            outbox.release(lease)
        except LeaseLostError:
            return False
        except Exception as error:
            self._put_off(lease, error)
            return False
        del self._failures[root_id]
        return True

    def finish(self, job_id: str) -> None:
        """Log a local job that has ended, and then whatever earlier local runs could not."""
        if self.catch_up(job_id, force=True):
            for earlier in self.due():
                if earlier.local:
                    self.catch_up(earlier.id)

    def _put_off(self, lease: Lease, error: Exception) -> None:
        """Each job pauses by itself, so that one that cannot be logged holds up no other."""
        self._failures[lease.job_id] += 1
        tries = self._failures[lease.job_id]
        message = str(error).replace(self._stores.config.tracking_uri, "MLFLOW_TRACKING_URI")
        cause = f"{type(error).__name__}: {message}".partition("\n")[0][:500]
        if tries == 1:
            log.info("Cannot log to MLflow yet: %s", cause, exc_info=error, extra={"job_id": lease.job_id})
        pause = min(tries, _MOST_SWEEPS_OF_PAUSE) * self._stores.config.sweep_seconds
        with suppress(LeaseLostError):
            self._stores.outbox.release(lease, error=cause, pause=pause)

    def _log(self, event: Event, lease: Lease) -> None:
        if event.ending == State.SUCCEEDED:
            draw_if_undrawn(self._stores, self._stores.jobs.get(event.job_id))
        experiment = experiment_id(self.client, self._stores.config)
        recorder = Recorder(self._stores, self.client, experiment, lease, lambda: self._keep(lease))
        logged = recorder.record(event)
        self._stores.outbox.complete(lease, event, logged)
        if event.ending != State.RUNNING:
            log.info("Logged to MLflow run %s", logged.run_id, extra={"job_id": event.job_id})

    def _keep(self, lease: Lease) -> None:
        if time.monotonic() > self._renewed + self._stores.config.lease_seconds / 10:
            self._stores.outbox.renew(lease)
            self._renewed = time.monotonic()


def draw_if_undrawn(stores: Stores, job: Job) -> None:
    """Release 0.2 could end a local probe before its figures were drawn. Draw them now, once."""
    if not (job.local and job.state == State.SUCCEEDED and stores.artifacts.is_reserved(job)):
        return
    folder = stores.artifacts.folder(job)
    with FileLock(stores.artifacts.place(job.id) / "drawing.lock"):
        if undrawn := read_if_there(Undrawn, folder / "undrawn.json"):
            from probing.report.probe_page import draw_result  # noqa: PLC0415 (Matplotlib)

            outcome = stores.outcome(job.id)
            for result in outcome.results:
                if plots := undrawn.plots.get(result.folder):
                    draw_result(result, plots, folder / result.folder)
            outcome.write_report(folder)
            (folder / "undrawn.json").unlink()


def main(config: Config, pipe: Connection) -> None:
    """The pipe brings None to work for the service. Or it brings a local job's id, and later word of its end."""
    if only := pipe.recv():
        logging.disable()  # The command itself says how logging went.
    stores = patiently(lambda: Stores(config))
    tracker = Tracker(stores)
    # Open the store now, so that the first job need not wait. If that fails, logging it will say why.
    with suppress(Exception):
        _ = tracker.client
    # Jobs and status requests come first.
    os.nice(5)
    erase_at = math.inf if only else 0.0
    while True:
        # The sweeper reports a database that is down.
        with suppress(DBAPIError):
            for root_id in {only} & {*stores.outbox.due()} if only else (job.id for job in tracker.due()):
                tracker.catch_up(root_id)
        if time.monotonic() > erase_at:
            try:
                tracker.erase()
            except Exception as error:
                log.warning("Cannot delete runs in MLflow yet: %s", type(error).__name__)
                erase_at = time.monotonic() + _MOST_SWEEPS_OF_PAUSE * config.sweep_seconds
        with suppress(EOFError):  # The parent is gone, and this process is about to follow.
            if pipe.poll(_POLL_SECONDS):
                tracker.finish(pipe.recv())
                pipe.send(None)


def start_tracker(config: Config, only: str | None = None) -> Child:
    child = Child(__name__, config)
    child.pipe.send(only)
    return child
