"""The tables, and what their stores share: reading a row as a `Job`, and ending jobs.

A change to a table needs a migration, whose revision is the format's version. Times are seconds since the
epoch, on the database's clock.
"""

import dataclasses
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Row,
    Table,
    Text,
    func,
    insert,
    literal,
    select,
    update,
)

from tasks.job import Job, State
from tasks.table.database import NOW

# SQLite counts by itself only in a column declared exactly INTEGER.
_Serial = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

# The columns that `Job` shows are described there.
jobs = Table(
    "jobs",
    metadata,
    Column("number", _Serial, primary_key=True),  # the order of submission
    Column("id", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("parent_id", Text),
    Column("idempotency_key", Text, unique=True),
    Column("settings", JSON, nullable=False),
    Column("treebank", Text),
    Column("model", Text),
    Column("device", Text, nullable=False),
    Column("time_limit", Double, nullable=False),
    Column("state", Text, nullable=False),
    Column("stage", Text),
    Column("done", BigInteger, nullable=False, default=0),
    Column("total", BigInteger, nullable=False, default=0),
    Column("attempts", Integer, nullable=False, default=0),
    Column("error", Text),
    Column("error_field", Text),
    Column("ready", Boolean, nullable=False),
    Column("queue", Text),
    Column("sent_at", Double),
    Column("worker", Text),
    Column("lease", Text),
    Column("lease_expires", Double),
    Column("snapshot", Text),
    Column("logged", Boolean, nullable=False, default=False),
    # A second lease, for whoever is writing this job and its members to MLflow.
    Column("tracking_lease", Text),
    Column("tracking_lease_expires", Double),
    Column("tracking_error", Text),
    Column("experiment_id", Text),
    Column("run_id", Text),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Index("jobs_by_kind", "kind", "number"),
    Index("jobs_by_state", "state", "kind", "number"),
    Index("jobs_by_parent", "parent_id", "number"),
    Index("jobs_by_treebank", "treebank", "kind", "number"),
    Index("jobs_by_model", "model", "kind", "number"),
)

# Apart from the jobs, so that a status request never reads a result.
outcomes = Table(
    "outcomes",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id"), primary_key=True),
    Column("document", Text, nullable=False),
)

# What MLflow has yet to hear: one row for each attempt that ended, deleted once it is logged.
outbox = Table(
    "outbox",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("root_id", Text, ForeignKey("jobs.id"), nullable=False, index=True),  # the job, or its study
    Column("job_id", Text, ForeignKey("jobs.id"), nullable=False),
    Column("ending", Text, nullable=False),  # a final state, or "lost"
    Column("attempt", Integer, nullable=False),
    Column("error", Text),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("queues", JSON, nullable=False),
    Column("expires", Double, nullable=False),
)


JOB_COLUMNS = [jobs.c[field.name] for field in dataclasses.fields(Job)]
UNFINISHED = jobs.c.state.in_([State.QUEUED, State.RUNNING])
WAITING = UNFINISHED & jobs.c.ready
"""Jobs that a worker could claim now. The states are named so that their index is used."""

NO_LEASE = {"lease": None, "lease_expires": None}
_LONGEST_ERROR = 4000


def to_job(row: Row[Any]) -> Job:
    values = row._asdict()
    for name in ("created_at", "started_at", "finished_at"):
        if values[name] is not None:
            values[name] = datetime.fromtimestamp(values[name], UTC)
    return Job(**{**values, "state": State(values["state"])})


def end_jobs(
    connection: Connection,
    which: ColumnElement[bool],
    state: State,
    error: str | None = None,
    error_field: str | None = None,
) -> list[Job]:
    """Give a final state to the unfinished jobs among `which`, and tell the outbox."""
    rows = connection.execute(
        update(jobs)
        .where(which, UNFINISHED)
        .values(state=state, error=storable(error), error_field=storable(error_field), finished_at=NOW)
        .values(ready=False, logged=False, stage=None, **NO_LEASE)
        .returning(*JOB_COLUMNS)
    )
    ended = [to_job(row) for row in rows]
    # A study's members that never started would only bury its run in empty ones.
    add_to_outbox(connection, [job.id for job in ended if job.started_at or not job.parent_id], state, error)
    unlogged = [job.id for job in ended if job.parent_id and not job.started_at]
    if unlogged:
        connection.execute(update(jobs).where(jobs.c.id.in_(unlogged)).values(logged=True))
    return ended


def add_to_outbox(connection: Connection, job_ids: Iterable[str], ending: str, error: str | None) -> None:
    entry: dict[str, ColumnElement[Any]] = {
        "root_id": func.coalesce(jobs.c.parent_id, jobs.c.id),
        "job_id": jobs.c.id,
        "ending": literal(str(ending)),
        "attempt": jobs.c.attempts,
        "error": literal(storable(error), outbox.c.error.type),
        "started_at": func.coalesce(jobs.c.started_at, jobs.c.created_at),
        "ended_at": NOW,
    }
    entries = select(*entry.values()).where(jobs.c.id.in_(job_ids))
    connection.execute(insert(outbox).from_select(list(entry), entries))


def storable(text: str | None) -> str | None:
    """Messages quote users' files, and no database takes NUL or a lone surrogate."""
    if text is None:
        return None
    if len(text) > _LONGEST_ERROR:
        text = text[:_LONGEST_ERROR] + "…"
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode()
