"""The job table, as its users see it and as workers and the sweeper do.

A worker's every write names the lease under which it is made, in the statement that makes it. So a worker that was
cancelled, or given up for dead, can change nothing however late it wakes.
"""

import json
import secrets
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Text,
    case,
    cast,
    delete,
    func,
    insert,
    literal,
    select,
    update,
)
from sqlalchemy.exc import IntegrityError

from probing.errors import DimprobeError
from tasks.job import (
    ID_PREFIX,
    MAX_ATTEMPTS,
    Job,
    KeyReusedError,
    LeaseLostError,
    NewJob,
    NotFoundError,
    QueueFullError,
    State,
    WrongStateError,
    is_job_id,
)
from tasks.table.database import (
    JOB_COLUMNS,
    NOW,
    UNFINISHED,
    UNSTARTED,
    WAITING,
    LeasingStore,
    SqlStore,
    add_to_outbox,
    end_jobs,
    erasures,
    jobs,
    outbox,
    outcomes,
    storable,
    to_job,
    workers,
)

_JOBS = select(*JOB_COLUMNS)
_MEMBERS = jobs.alias("members")
_QUEUE_LENGTH = select(func.count()).where(jobs.c.state == State.QUEUED, ~jobs.c.local)
_UNSUCCESSFUL = jobs.c.state.in_([State.FAILED, State.CANCELLED])
_REQUEST = ("kind", "settings", "name", "tags", "rerun_of", "local")
_AFRESH = {
    **UNSTARTED,
    **dict.fromkeys(["error", "error_field", "started_at", "finished_at", "experiment_id", "run_id"]),
    **{"state": State.QUEUED, "attempts": 0, "logged": False, "result_runs": []},
}


@dataclass(frozen=True)
class Page:
    jobs: list[Job]
    next_cursor: str | None
    """Pass it as `after` for the next page. None on the last."""


class JobStore(SqlStore):
    def add(
        self,
        job: NewJob,
        members: Sequence[NewJob] = (),
        *,
        idempotency_key: str | None = None,
        max_queued: float | None = None,
        reserve: Callable[[str], None],
    ) -> Job:
        """Store a job with its members, all or none. A repeated key gives the job it first made.

        `reserve` gets the id of the job once it is accepted, before any worker can see it.
        """
        job_id = uuid.uuid4().hex
        queued = insert(jobs).values(state=State.QUEUED, created_at=NOW)
        try:
            with self._engine.begin() as connection:
                row = {"id": job_id, "idempotency_key": idempotency_key, "ready": not members, **asdict(job)}
                connection.execute(queued.values(row))
                if members:
                    connection.execute(
                        queued.values(parent_id=job_id, ready=True),
                        [{"id": uuid.uuid4().hex, **asdict(member)} for member in members],
                    )
                _check_room(connection, max_queued)
                reserve(job_id)
        except IntegrityError:
            if idempotency_key and (first := self.replay(idempotency_key, job)):
                return first
            raise
        return self.get(job_id)

    def replay(self, idempotency_key: str, job: NewJob) -> Job | None:
        """The job that this key made before, if it did."""
        first = next(iter(self._jobs(_JOBS.filter_by(idempotency_key=idempotency_key))), None)
        if first and any(getattr(first, part) != getattr(job, part) for part in _REQUEST):
            raise KeyReusedError(
                f"This key already made job {first.id}, from a different request. Use a new key for each request.",
                field="Idempotency-Key",
            )
        return first

    def forget_key(self, idempotency_key: str) -> None:
        """Let the key make a new job."""
        self._change(update(jobs).filter_by(idempotency_key=idempotency_key).values(idempotency_key=None))

    def get(self, job_id: str) -> Job:
        if is_job_id(job_id) and (found := self._jobs(_JOBS.filter_by(id=job_id))):
            return found[0]
        raise NotFoundError(f"There is no job {job_id!r}. List the jobs to see their ids.")

    def find(self, text: str) -> Job:
        """The job with this id, or the only one whose id starts so."""
        query = _JOBS.where(jobs.c.id.startswith(text)).limit(2)
        found = self._jobs(query) if ID_PREFIX.fullmatch(text) else []
        if len(found) > 1:
            raise DimprobeError(
                f"Both {found[0].id} and {found[1].id} start with {text}. Give more of the id."
            )
        return found[0] if found else self.get(text)

    def page(
        self,
        *,
        after: str | None = None,
        limit: int = 50,
        tags: Mapping[str, str] | None = None,
        **filters: str | list[str] | None,
    ) -> Page:
        """The jobs whose columns equal `filters`, or are among them, newest first. New jobs shift no page."""
        query = _JOBS.order_by(jobs.c.number.desc()).limit(limit + 1)
        for name, wanted in filters.items():
            if wanted is not None:
                among = [storable(wanted)] if isinstance(wanted, str) else wanted
                matches: ColumnElement[bool] = jobs.c[name].in_(among)
                if name in ("dataset", "model") and filters.get("kind"):
                    # A study has no dataset or model of its own, so it matches through its members.
                    matches |= jobs.c.id.in_(select(_MEMBERS.c.parent_id).where(_MEMBERS.c[name].in_(among)))
                query = query.where(matches)
        for name, wanted in (tags or {}).items():
            query = query.where(jobs.c.tags[name].as_string() == wanted)
        if after is not None:
            last = self._read(select(jobs.c.number).filter_by(id=storable(after))).scalar()
            if last is None:
                raise DimprobeError(
                    "This cursor is not from a page of jobs. Start again without it.", field="cursor"
                )
            query = query.where(jobs.c.number < last)
        found = self._jobs(query)
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    def values_of(self, column: str) -> list[str]:
        return self._column(select(jobs.c[column]).distinct().where(jobs.c[column].is_not(None)))

    def unfinished_local(self) -> list[Job]:
        return self._jobs(_JOBS.where(UNFINISHED, jobs.c.local, jobs.c.parent_id.is_(None)))

    def ended_before(self, moment: datetime) -> list[Job]:
        """The jobs that ended before a moment, less members, which go with their studies."""
        return self._jobs(_JOBS.where(jobs.c.finished_at < moment.timestamp(), jobs.c.parent_id.is_(None)))

    def requests(self) -> Iterator[tuple[str, State, str]]:
        """For every job: its id or its study's, its state, and its request as text."""
        root_id = func.coalesce(jobs.c.parent_id, jobs.c.id)
        for job_id, state, request in self._read(select(root_id, jobs.c.state, cast(jobs.c.settings, Text))):
            yield job_id, State(state), request

    def members(self, job_id: str) -> list[Job]:
        """A study's members, in the order of its request."""
        return self._jobs(_JOBS.filter_by(parent_id=job_id).order_by(jobs.c.number))

    def members_with_outcomes(self, job_id: str) -> list[tuple[Job, str | None]]:
        members = self.members(job_id)
        return [(job, self.outcome(job.id) if job.state == State.SUCCEEDED else None) for job in members]

    def member_counts(self, job_id: str) -> dict[State, int]:
        """How many members are in each state. Empty for a job that has none."""
        query = select(jobs.c.state, func.count()).where(jobs.c.parent_id == job_id).group_by(jobs.c.state)
        return {State(state): count for state, count in self._read(query)}

    def waiting_devices(self, job_id: str) -> set[str]:
        """The devices that this job's queued members ask for."""
        query = select(jobs.c.device).distinct().where(jobs.c.parent_id == job_id, jobs.c.ready)
        return set(self._column(query))

    def outcome(self, job_id: str) -> str:
        """The result, as JSON."""
        job = self.get(job_id)
        document = self._read(select(outcomes.c.document).where(outcomes.c.job_id == job_id)).scalar()
        if document is None:
            why = f"its state is {job.state}. {job.error or ''}".strip()
            raise WrongStateError(f"Job {job_id} has no results: {why}")
        return document

    def queue_length(self) -> int:
        return self._read(_QUEUE_LENGTH).scalar_one()

    def cancel(self, job_id: str) -> Job:
        """Cancel a job and its unfinished members. Their workers find out when they next renew a lease."""
        self.get(job_id)
        self.end(job_id, State.CANCELLED)
        job = self.get(job_id)
        if job.state in (State.SUCCEEDED, State.FAILED):
            raise WrongStateError(f"Job {job_id} has already {job.state}, so there is nothing to cancel.")
        return job

    def end(self, job_id: str, state: State, error: str | None = None) -> None:
        """End whatever of a job and its members is unfinished, whoever holds it."""
        with self._engine.begin() as connection:
            # The study's row is locked before its members', here and everywhere, which rules out a deadlock.
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(ready=False))
            end_jobs(connection, jobs.c.parent_id == job_id, State.CANCELLED)
            end_jobs(connection, jobs.c.id == job_id, state, error)

    def remove(self, *job_ids: str) -> None:
        """Delete finished jobs' rows and their members', all or none, and note that their files and runs must go."""
        with self._engine.begin() as connection:
            for job_id in sorted(job_ids):
                _remove(connection, job_id)

    def removed(self) -> list[str]:
        """The deleted jobs whose files or runs may still exist."""
        return self._column(select(erasures.c.job_id))

    def retry(self, job_id: str, max_queued: float | None = None) -> Job:
        """Queue a failed or cancelled job again; of a study, only the members that did not succeed."""
        job = self.get(job_id)
        if job.parent_id:
            raise WrongStateError(f"Job {job_id} is a member of a study. Retry the study, {job.parent_id}.")
        if not job.state.is_final:
            raise WrongStateError(f"Job {job_id} is still {job.state}. Wait for it to end, or cancel it.")
        with self._engine.begin() as connection:
            # Of two retries at once, only the first still finds the job as it ended.
            as_it_ended = update(jobs).filter_by(id=job_id, state=job.state)
            if connection.execute(as_it_ended.values(**_AFRESH, ready=False)).rowcount:
                self._retry_members(connection, job)
                _check_room(connection, max_queued)
        return self.get(job_id)

    def _jobs(self, query: Select[Any]) -> list[Job]:
        return [to_job(row) for row in self._read(query)]

    def _retry_members(self, connection: Connection, job: Job) -> None:
        again = update(jobs).where(jobs.c.parent_id == job.id, _UNSUCCESSFUL).values(**_AFRESH, ready=True)
        if not connection.execute(again).rowcount:
            if job.state == State.SUCCEEDED:
                raise WrongStateError(f"Nothing in job {job.id} failed, so there is nothing to retry.")
            connection.execute(update(jobs).where(jobs.c.id == job.id).values(ready=True))
        # A study's summary, and the event that would log it, no longer describe its members.
        connection.execute(delete(outcomes).where(outcomes.c.job_id == job.id))
        connection.execute(delete(outbox).filter_by(job_id=job.id, ending=State.SUCCEEDED))


def _check_room(connection: Connection, max_queued: float | None) -> None:
    """Raise if too many jobs are queued. It is called after queuing, so that raising rolls that back."""
    if max_queued is not None and (length := connection.execute(_QUEUE_LENGTH).scalar_one()) > max_queued:
        raise QueueFullError(
            f"The queue holds at most {max_queued} jobs, and this would make {length}. Try again later, or raise "
            "DIMPROBE_MAX_QUEUED."
        )


def _remove(connection: Connection, job_id: str) -> None:
    family = (jobs.c.id == job_id) | (jobs.c.parent_id == job_id)
    # Locks the row against a retry. Whoever is logging the job has stopped when its lease ends.
    holder = connection.execute(
        update(jobs)
        .where(jobs.c.id == job_id, ~UNFINISHED)
        .values(ready=False)
        .returning(jobs.c.tracking_lease, jobs.c.tracking_lease_expires)
    ).first()
    if holder is None:
        raise WrongStateError(f"Job {job_id} was retried or deleted just now. Look at it again.")
    due_at = holder.tracking_lease_expires if holder.tracking_lease else 0.0
    doomed = select(jobs.c.id, literal(due_at)).where(family)
    connection.execute(insert(erasures).from_select(["job_id", "due_at"], doomed))
    connection.execute(delete(outbox).where(outbox.c.root_id == job_id))
    connection.execute(delete(outcomes).where(outcomes.c.job_id.in_(select(jobs.c.id).where(family))))
    connection.execute(delete(jobs).where(family))


# A local job lives as long as its command does, whatever the clock says.
_OVERDUE = (jobs.c.state == State.RUNNING) & (jobs.c.lease_expires < NOW) & ~jobs.c.local
_BACK_IN_LINE = {**UNSTARTED, "state": State.QUEUED, "ready": True}


@dataclass(frozen=True)
class Lease:
    job_id: str
    token: str


@dataclass(frozen=True)
class Position:
    """How far a job has come."""

    stage: str
    done: int
    total: int


class LeaseStore(LeasingStore):
    def claim(self, job_id: str, worker: str, *, local: bool = False) -> tuple[Job, Lease] | None:
        """Take a job, unless it is taken, finished, or waiting for its members."""
        lease = Lease(job_id, secrets.token_hex(16))
        with self._engine.begin() as connection:
            row = connection.execute(
                update(jobs)
                .where(jobs.c.id == job_id, WAITING, jobs.c.local == local)
                .values(state=State.RUNNING, ready=False, worker=worker, attempts=jobs.c.attempts + 1)
                .values(lease=lease.token, lease_expires=self._expiry, stage="starting", done=0, total=0)
                # A study has been running since its first member started.
                .values(started_at=case((jobs.c.state == State.RUNNING, jobs.c.started_at), else_=NOW))
                .returning(*JOB_COLUMNS)
            ).first()
            if row:
                add_to_outbox(connection, [job_id], State.RUNNING)
        return (to_job(row), lease) if row else None

    def renew(self, lease: Lease, position: Position | None = None) -> None:
        values: dict[str, Any] = {"lease_expires": self._expiry}
        if position:
            values |= {"stage": storable(position.stage), "done": position.done, "total": position.total}
        with self._engine.begin() as connection:
            _write(connection, lease, values)

    def save_snapshot(self, lease: Lease, snapshot: str) -> None:
        """Make the folder of this name the job's files."""
        with self._engine.begin() as connection:
            _write(connection, lease, {"lease_expires": self._expiry, "snapshot": snapshot})
            add_to_outbox(connection, [lease.job_id], State.RUNNING)

    def succeed(self, lease: Lease, outcome: str) -> None:
        """Store the result, the state and the outbox event in one transaction."""
        # A request that names only a stored probe says nothing of its model or dataset, and the outcome does.
        told = json.loads(outcome)
        known = {
            name: func.coalesce(jobs.c[name], told[name][:600])
            for name in ("dataset", "model")
            if name in told
        }
        with self._engine.begin() as connection:
            _write(connection, lease, {"done": jobs.c.total, **known})
            end_jobs(connection, _held(lease), State.SUCCEEDED)
            connection.execute(insert(outcomes).values(job_id=lease.job_id, document=outcome))

    def fail(self, lease: Lease, error: str, field: str | None = None) -> None:
        with self._engine.begin() as connection:
            if not end_jobs(connection, _held(lease), State.FAILED, error, field):
                raise LeaseLostError(lease.job_id)

    def hand_back(self, lease: Lease) -> None:
        """Return a job to the queue without using up an attempt."""
        with self._engine.begin() as connection:
            _write(connection, lease, {**_BACK_IN_LINE, "attempts": jobs.c.attempts - 1})

    def lose(self, lease: Lease, cause: str) -> None:
        """End an attempt that died, without waiting for its lease to run out."""
        self._lose(_held(lease), cause)

    def overdue(self) -> set[str]:
        """The jobs whose leases have run out."""
        return set(self._column(select(jobs.c.id).where(_OVERDUE)))

    def expire(self, job_id: str) -> bool:
        """End the job's attempt, if its lease is still overdue."""
        return self._lose(_OVERDUE & (jobs.c.id == job_id), "Its worker stopped answering.")

    def _lose(self, which: ColumnElement[bool], cause: str) -> bool:
        last_words = (
            f"The job was given up after {MAX_ATTEMPTS} attempts that died. {cause} "
            "It may need more memory than the workers have; see their logs."
        )
        with self._engine.begin() as connection:
            if end_jobs(connection, which & (jobs.c.attempts >= MAX_ATTEMPTS), State.FAILED, last_words):
                return True
            requeue = update(jobs).where(which, jobs.c.attempts < MAX_ATTEMPTS).values(_BACK_IN_LINE)
            requeued = connection.scalars(requeue.returning(jobs.c.id)).all()
            add_to_outbox(connection, requeued, "lost", cause)
        return bool(requeued)

    def follow_members(self) -> None:
        """Bring each waiting study's state and progress up to date, and free it once its members have ended."""
        member = jobs.alias("member")
        count = select(func.count()).where(member.c.parent_id == jobs.c.id)
        total = count.scalar_subquery()
        done = count.where(member.c.finished_at.is_not(None)).scalar_subquery()
        begun = count.where(member.c.state != State.QUEUED).scalar_subquery() > 0
        blocked = UNFINISHED & ~jobs.c.ready & jobs.c.lease.is_(None)
        behind = blocked & begun & ((jobs.c.state == State.QUEUED) | (jobs.c.done != done))
        for job_id in self._column(select(jobs.c.id).where(behind)):
            self._change(
                update(jobs)
                .where(jobs.c.id == job_id, blocked)
                .values(state=State.RUNNING, started_at=func.coalesce(jobs.c.started_at, NOW))
                .values(stage="members", done=done, total=total, ready=done == total)
            )


class Roster(LeasingStore):
    """Which workers are alive. Celery's own ping does nothing on SQLite, and a busy worker cannot answer it."""

    def sign_in(self, name: str, queues: Sequence[str]) -> None:
        """Count this worker as alive for the length of one lease."""
        with self._engine.begin() as connection:
            connection.execute(delete(workers).where((workers.c.name == name) | (workers.c.expires < NOW)))
            connection.execute(insert(workers).values(name=name, queues=list(queues), expires=self._expiry))

    def sign_out(self, name: str) -> None:
        self._change(delete(workers).where(workers.c.name == name))

    def alive(self) -> dict[str, list[str]]:
        """Each live worker's queues."""
        rows = self._read(select(workers.c.name, workers.c.queues).where(workers.c.expires > NOW))
        return {row.name: row.queues for row in rows}

    def served_queues(self) -> set[str]:
        return {queue for queues in self.alive().values() for queue in queues}


def _held(lease: Lease) -> ColumnElement[bool]:
    return (jobs.c.id == lease.job_id) & (jobs.c.lease == lease.token)


def _write(connection: Connection, lease: Lease, values: dict[str, Any]) -> None:
    if not connection.execute(update(jobs).where(_held(lease)).values(values)).rowcount:
        raise LeaseLostError(lease.job_id)
