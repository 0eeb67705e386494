"""The tables, and what their stores share: reading a row as a `Job`, and ending jobs.

A change to a table needs a migration, whose revision is the format's version. Times are seconds since the
epoch, on the database's clock.
"""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from probing.schema import migrations
from tasks.job import Job, State
from tasks.table.database import NOW

# SQLite counts by itself only in a column declared exactly INTEGER.
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

metadata = sa.MetaData()

# The columns that `Job` shows are described there.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("number", _Serial, primary_key=True),  # the order of submission
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("parent_id", sa.Text),
    sa.Column("idempotency_key", sa.Text, unique=True),
    sa.Column("settings", sa.JSON, nullable=False),
    sa.Column("treebank", sa.Text, key="dataset"),
    sa.Column("model", sa.Text),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("time_limit", sa.Double, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("stage", sa.Text),
    sa.Column("done", sa.BigInteger, nullable=False, default=0),
    sa.Column("total", sa.BigInteger, nullable=False, default=0),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("error", sa.Text),
    sa.Column("error_field", sa.Text),
    sa.Column("ready", sa.Boolean, nullable=False),
    sa.Column("queue", sa.Text),
    sa.Column("sent_at", sa.Double),
    sa.Column("worker", sa.Text),
    sa.Column("lease", sa.Text),
    sa.Column("lease_expires", sa.Double),
    sa.Column("snapshot", sa.Text),
    sa.Column("logged", sa.Boolean, nullable=False, default=False),
    # A second lease, for whoever is writing this job and its members to MLflow.
    sa.Column("tracking_lease", sa.Text),
    sa.Column("tracking_lease_expires", sa.Double),
    sa.Column("tracking_error", sa.Text),
    sa.Column("experiment_id", sa.Text),
    sa.Column("run_id", sa.Text),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("name", sa.Text),
    sa.Column("tags", sa.JSON, nullable=False, server_default="{}"),
    sa.Column("rerun_of", sa.Text),
    sa.Column("local", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("workdir", sa.Text),
    sa.Column("result_runs", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("lead_curve", sa.Text, nullable=False, server_default="lbnmi"),
    sa.Index("jobs_by_name", "name", "number"),
    sa.Index("jobs_by_kind", "kind", "number"),
    sa.Index("jobs_by_state", "state", "kind", "number"),
    sa.Index("jobs_by_parent", "parent_id", "number"),
    sa.Index("jobs_by_treebank", "dataset", "kind", "number"),
    sa.Index("jobs_by_model", "model", "kind", "number"),
)

# Apart from the jobs, so that a status request never reads a result.
outcomes = sa.Table(
    "outcomes",
    metadata,
    sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("document", sa.Text, nullable=False),
)

# What MLflow has yet to hear: a row for each attempt that ended or is under way, deleted once it is logged.
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("number", _Serial, primary_key=True),
    sa.Column("root_id", sa.Text, sa.ForeignKey("jobs.id"), nullable=False, index=True),  # it, or its study
    sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id"), nullable=False),
    sa.Column("ending", sa.Text, nullable=False),  # a final state, "lost" or "running"
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("started_at", sa.Double, nullable=False),
    sa.Column("ended_at", sa.Double, nullable=False),
)

# Deleted jobs whose runs MLflow still has.
erasures = sa.Table(
    "erasures",
    metadata,
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("due_at", sa.Double, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("queues", sa.JSON, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)


JOB_COLUMNS = [jobs.c[field.name].label(field.name) for field in dataclasses.fields(Job)]
UNFINISHED = jobs.c.state.in_([State.QUEUED, State.RUNNING])
WAITING = UNFINISHED & jobs.c.ready
"""Jobs that could be claimed now. The states are named so that their index is used."""

_NO_LEASE = {"lease": None, "lease_expires": None}
UNSTARTED = dict.fromkeys([*_NO_LEASE, "sent_at", "worker", "stage"]) | {"done": 0, "total": 0}
_LONGEST_ERROR = 4000


def to_job(row: sa.Row[Any]) -> Job:
    values = row._asdict()
    for name in ("created_at", "started_at", "finished_at"):
        if values[name] is not None:
            values[name] = datetime.fromtimestamp(values[name], UTC)
    values["settings"] = migrations.request(values["settings"])
    values["error_field"] = migrations.field_name(values["error_field"])
    return Job(**{**values, "state": State(values["state"])})


def end_jobs(
    connection: sa.Connection,
    which: sa.ColumnElement[bool],
    state: State,
    error: str | None = None,
    error_field: str | None = None,
) -> list[Job]:
    """Give a final state to the unfinished jobs among `which`, and tell the outbox."""
    rows = connection.execute(
        sa.update(jobs)
        .where(which, UNFINISHED)
        .values(state=state, error=storable(error), error_field=storable(error_field), finished_at=NOW)
        .values(ready=False, logged=False, stage=None, **_NO_LEASE)
        .returning(*JOB_COLUMNS)
    )
    ended = [to_job(row) for row in rows]
    # A study's members that never started would only bury its run in empty ones.
    add_to_outbox(connection, [job.id for job in ended if job.started_at or not job.parent_id], state, error)
    unlogged = [job.id for job in ended if job.parent_id and not job.started_at]
    if unlogged:
        connection.execute(sa.update(jobs).where(jobs.c.id.in_(unlogged)).values(logged=True))
    return ended


def add_to_outbox(
    connection: sa.Connection, job_ids: Sequence[str], ending: str, error: str | None = None
) -> None:
    # Whatever is said now makes an earlier "running" old news.
    connection.execute(sa.delete(outbox).filter_by(ending=State.RUNNING).where(outbox.c.job_id.in_(job_ids)))
    event: dict[str, sa.ColumnElement[Any]] = {
        "root_id": sa.func.coalesce(jobs.c.parent_id, jobs.c.id),
        "job_id": jobs.c.id,
        "ending": sa.literal(str(ending)),
        "attempt": jobs.c.attempts,
        "error": sa.literal(storable(error), outbox.c.error.type),
        "started_at": sa.func.coalesce(jobs.c.started_at, jobs.c.created_at),
        "ended_at": NOW,
    }
    events = sa.select(*event.values()).where(jobs.c.id.in_(job_ids))
    connection.execute(sa.insert(outbox).from_select(list(event), events))


def storable(text: str | None) -> str | None:
    """Messages quote users' files, and no database takes NUL or a lone surrogate."""
    if text is None:
        return None
    if len(text) > _LONGEST_ERROR:
        text = text[:_LONGEST_ERROR] + "…"
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode()
