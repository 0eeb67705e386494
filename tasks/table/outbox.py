"""The outbox: events that MLflow has yet to be told of.

A job and its members are logged by one process at a time, in order, under a lease on the job.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, exists, func, select, update

from tasks.job import LeaseLostError
from tasks.pages import MOST_CURVES
from tasks.table.database import NOW, UNFINISHED, LeasingStore, erasures, jobs, outbox, outcomes, storable
from tasks.table.job_store import Lease

_WITH_ROOTS = outbox.join(jobs, outbox.c.root_id == jobs.c.id)
_FREE = func.coalesce(jobs.c.tracking_lease_expires, 0) < NOW


@dataclass(frozen=True)
class Event:
    """The end of one attempt, or news of one that is under way."""

    number: int
    root_id: str
    job_id: str
    ending: str
    """A final state, `running`, or `lost` for an attempt that died and was queued again."""
    attempt: int
    error: str | None
    started_at: float
    ended_at: float


@dataclass(frozen=True)
class Logged:
    """Where a job is in MLflow."""

    experiment_id: str
    run_id: str
    outcome: str | None = None
    """The job's outcome, which now holds the ids of its runs."""
    result_runs: Sequence[str] = ()
    lead_curve: str = ""

    @property
    def ids(self) -> dict[str, str]:
        return {"experiment_id": self.experiment_id, "run_id": self.run_id}


class Outbox(LeasingStore):
    def backlog(self) -> tuple[int, str | None]:
        """How many events wait, and why if logging one of them has failed."""
        query = select(func.count(), func.max(jobs.c.tracking_error)).select_from(_WITH_ROOTS)
        count, error = self._read(query).one()
        return count, error

    def due(self) -> list[str]:
        """The jobs with events that nobody is logging, oldest first."""
        roots = select(outbox.c.root_id).select_from(_WITH_ROOTS).where(_FREE).group_by(outbox.c.root_id)
        return self._column(roots.order_by(func.min(outbox.c.number)))

    def claim(self, root_id: str, *, force: bool = False) -> Lease | None:
        """Take the lease for logging this job. `force` is for a caller that knows the last holder to be dead."""
        lease = Lease(root_id, secrets.token_hex(16))
        claim = update(jobs).where(jobs.c.id == root_id)
        claim = claim.values(tracking_lease=lease.token, tracking_lease_expires=self._expiry)
        return lease if self._change(claim if force else claim.where(_FREE)) else None

    def renew(self, lease: Lease) -> None:
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease_expires=self._expiry)

    def release(self, lease: Lease, *, error: str | None = None, pause: float = 0) -> None:
        """Give the lease back. After an error, nobody tries this job again for `pause` seconds."""
        error, until = storable(error), NOW + pause if pause else None
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease=None, tracking_lease_expires=until, tracking_error=error)
            # Whoever waits for a member sees only that member's status.
            members = update(jobs).where(jobs.c.parent_id == lease.job_id)
            behind = members.where(~UNFINISHED, ~jobs.c.logged).values(tracking_error=error)
            cleared = members.where(jobs.c.tracking_error.is_not(None)).values(tracking_error=None)
            connection.execute(behind if error else cleared)

    def events(self, root_id: str) -> list[Event]:
        query = select(outbox).where(outbox.c.root_id == root_id).order_by(outbox.c.number)
        return [Event(**row._asdict()) for row in self._read(query)]

    def opened(self, lease: Lease, job_id: str, logged: Logged) -> None:
        """SqlStore where a job and its study are, so that their run can be watched from its start."""
        with self._engine.begin() as connection:
            _write(connection, lease, **logged.ids)
            connection.execute(update(jobs).filter_by(id=job_id).values(logged.ids))

    def complete(self, lease: Lease, event: Event, logged: Logged) -> None:
        """Strike an event off, and store what came of it."""
        this_event = (outbox.c.number == event.number) & (outbox.c.ended_at == event.ended_at)
        job = update(jobs).where(jobs.c.id == event.job_id)
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease_expires=self._expiry)
            # Locks the row, so that the job cannot end between the look at the outbox and the write.
            connection.execute(job.values(logged=False))
            if not connection.execute(delete(outbox).where(this_event)).rowcount:
                return  # A newer event superseded it, or its study was retried.
            if logged.outcome:
                _store(connection, event.job_id, logged)
            more = exists().where(outbox.c.root_id == event.root_id, outbox.c.job_id == event.job_id)
            caught_up = job.where(~UNFINISHED, ~more)
            connection.execute(caught_up.values(logged=True, tracking_error=None, **logged.ids))

    def amend(self, lease: Lease, job_id: str, logged: Logged) -> None:
        """SqlStore where a member is, now that it has been logged again."""
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease_expires=self._expiry)
            _store(connection, job_id, logged)

    def due_erasures(self, limit: int) -> list[str]:
        """Deleted jobs whose runs can go now."""
        return self._column(select(erasures.c.job_id).where(erasures.c.due_at < NOW).limit(limit))

    def erased(self, job_id: str) -> None:
        self._change(delete(erasures).where(erasures.c.job_id == job_id))


def _write(connection: Connection, lease: Lease, **values: Any) -> None:
    held = update(jobs).where(jobs.c.id == lease.job_id, jobs.c.tracking_lease == lease.token)
    if not connection.execute(held.values(values)).rowcount:
        raise LeaseLostError(lease.job_id)


def _store(connection: Connection, job_id: str, logged: Logged) -> None:
    connection.execute(update(outcomes).filter_by(job_id=job_id).values(document=logged.outcome))
    shown = {"result_runs": logged.result_runs[:MOST_CURVES], "lead_curve": logged.lead_curve}
    connection.execute(update(jobs).filter_by(id=job_id).values(**shown, **logged.ids))
