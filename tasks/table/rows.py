"""What the stores share: reading a row as a `Job`, and ending jobs."""

import dataclasses
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, insert, literal, select, update

from tasks.job import Job, State
from tasks.table.database import NOW
from tasks.table.schema import jobs, outbox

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
