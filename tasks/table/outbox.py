"""What MLflow has yet to hear.

A job and its members are logged by one process at a time, in order, under a lease on the job.
"""

import secrets
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, delete, exists, func, select, update

from tasks.job import LeaseLostError, State
from tasks.table.database import NOW, Store
from tasks.table.leases import Lease
from tasks.table.schema import UNFINISHED, jobs, outbox, outcomes, storable

_FREE = func.coalesce(jobs.c.tracking_lease_expires, 0) < NOW


@dataclass(frozen=True)
class Entry:
    """The end of one attempt."""

    number: int
    root_id: str
    job_id: str
    ending: str
    """A final state, or `lost` for an attempt that died and was queued again."""
    attempt: int
    error: str | None
    started_at: float
    ended_at: float


class Outbox(Store):
    def __init__(self, engine: Engine, lease_seconds: float) -> None:
        super().__init__(engine)
        self._expiry = NOW + lease_seconds

    def backlog(self) -> tuple[int, str | None]:
        """How many entries wait, and why if logging one of them has failed."""
        query = select(func.count(), func.max(jobs.c.tracking_error)).join_from(
            outbox, jobs, outbox.c.root_id == jobs.c.id
        )
        count, error = self._read(query).one()
        return count, error

    def due(self) -> list[str]:
        """The jobs with entries that nobody is logging, oldest first."""
        query = (
            select(outbox.c.root_id)
            .join(jobs, outbox.c.root_id == jobs.c.id)
            .where(_FREE)
            .group_by(outbox.c.root_id)
            .order_by(func.min(outbox.c.number))
        )
        return list(self._read(query).scalars())

    def claim(self, root_id: str, *, force: bool = False) -> Lease | None:
        """`force` is for a caller that knows the last holder to be dead."""
        lease = Lease(root_id, secrets.token_hex(16))
        claim = update(jobs).where(jobs.c.id == root_id)
        claim = claim.values(tracking_lease=lease.token, tracking_lease_expires=self._expiry)
        return lease if self._change(claim if force else claim.where(_FREE)) else None

    def renew(self, lease: Lease) -> None:
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease_expires=self._expiry)

    def release(self, lease: Lease, *, error: str | None = None, pause: float = 0) -> None:
        """After an error, nobody tries this job again for `pause` seconds."""
        with self._engine.begin() as connection:
            _write(
                connection,
                lease,
                tracking_lease=None,
                tracking_lease_expires=NOW + pause if pause else None,
                tracking_error=storable(error),
            )
            # Whoever waits for a member sees only that member's status.
            members = update(jobs).where(jobs.c.parent_id == lease.job_id)
            behind = members.where(~UNFINISHED, ~jobs.c.logged).values(tracking_error=storable(error))
            cleared = members.where(jobs.c.tracking_error.is_not(None)).values(tracking_error=None)
            connection.execute(behind if error else cleared)

    def entries(self, root_id: str) -> list[Entry]:
        query = select(outbox).where(outbox.c.root_id == root_id).order_by(outbox.c.number)
        return [Entry(**row._asdict()) for row in self._read(query)]

    def complete(
        self, lease: Lease, entry: Entry, experiment_id: str, run_id: str, outcome: str | None
    ) -> None:
        """Strike an entry off, and store the run's id and the result that now holds its children's."""
        this_entry = (outbox.c.number == entry.number) & (outbox.c.ended_at == entry.ended_at)
        job = update(jobs).where(jobs.c.id == entry.job_id)
        with self._engine.begin() as connection:
            _write(connection, lease, tracking_lease_expires=self._expiry)
            # Locks the row, so that the job cannot end between the look at the outbox and the write.
            connection.execute(job.values(logged=False))
            if not connection.execute(delete(outbox).where(this_entry)).rowcount:
                return  # The study was retried meanwhile, and this summary is of no use.
            ids = {"experiment_id": experiment_id, "run_id": run_id}
            if entry.root_id != entry.job_id:
                # A study's run can be watched from its first member on.
                connection.execute(update(jobs).where(jobs.c.id == entry.root_id).values(ids))
            if entry.ending == State.SUCCEEDED:
                connection.execute(update(outcomes).filter_by(job_id=entry.job_id).values(document=outcome))
            more = exists().where(outbox.c.root_id == entry.root_id, outbox.c.job_id == entry.job_id)
            connection.execute(job.where(~UNFINISHED, ~more).values(logged=True, tracking_error=None, **ids))


def _write(connection: Connection, lease: Lease, **values: Any) -> None:
    held = update(jobs).where(jobs.c.id == lease.job_id, jobs.c.tracking_lease == lease.token)
    if not connection.execute(held.values(values)).rowcount:
        raise LeaseLostError(lease.job_id)
