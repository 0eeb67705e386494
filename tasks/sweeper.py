"""Putting right what crashes and outages leave behind. Safe to run in several processes at once."""

import logging
import threading
import time

from sqlalchemy.exc import DBAPIError

from tasks.backend import Backend
from tasks.broker import BrokerDownError
from tasks.child import Child
from tasks.table.database import reason

log = logging.getLogger(__name__)

_SCRATCH_PERIOD = 3600


def sweep(backend: Backend) -> None:
    """Queue again the jobs whose workers died, and send the messages that the broker lacks."""
    for job_id in backend.leases.expire():
        log.warning("The lease ran out", extra={"job_id": job_id})
    backend.leases.follow_members()
    if count := backend.dispatcher.send_missing(grace=backend.config.sweep_seconds):
        log.info("Sent %d waiting jobs to the broker", count)


class Sweeper:
    """Sweeps in a thread, and keeps alive the process that writes to MLflow.

    That is a process because logging is slow Python, which in a thread would hold up status requests.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sweeper", daemon=True)
        self._outage: str | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        tracker: Child | None = None
        cleared = -float(_SCRATCH_PERIOD)
        while not self._stopping.is_set():
            try:
                if tracker and not tracker.is_alive:
                    log.error("The process that writes to MLflow ended with status %d", tracker.kill())
                    tracker = None
                tracker = tracker or Child("tasks.tracking.tracker", self._backend.config)
                self._sweep()
                if time.monotonic() > cleared + _SCRATCH_PERIOD:
                    self._backend.clear_scratch()
                    cleared = time.monotonic()
            except Exception:
                log.exception("The sweep failed, and will be tried again")
            self._stopping.wait(self._backend.config.sweep_seconds)
        if tracker:
            tracker.kill()

    def _sweep(self) -> None:
        outage = None
        try:
            sweep(self._backend)
        except BrokerDownError as error:
            outage = f"The broker is down: {error}"
        except DBAPIError as error:
            outage = f"The job database is down: {reason(error)}"
        if outage and outage != self._outage:
            log.warning(outage)
        self._outage = outage
