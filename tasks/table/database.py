"""The database, SQLite or PostgreSQL: its tables, opening and migrating it, and its clock.

A change to a table needs a migration, whose revision is the format's version. Times are seconds since the
epoch, on the database's clock.
"""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy import Connection, Engine, bindparam, func, insert, select, update
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from probing.errors import DimprobeError
from probing.schema import migrations
from tasks.job import Job, State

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

# What MLflow has yet to be told: a row for each attempt that ended or is under way, deleted once it is logged.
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
"""The condition for jobs that could be claimed now. It names the states, so that their index is used."""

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
    # A new event supersedes an earlier "running" one.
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
    """The text without NUL or lone surrogates, which users' files may hold and no database takes."""
    if text is None:
        return None
    if len(text) > _LONGEST_ERROR:
        text = text[:_LONGEST_ERROR] + "…"
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode()


def adopt_local_jobs(engine: Engine, file: Path) -> None:
    """Move jobs from the first release's separate table of local jobs, all or none.

    Its file stays, under another name.
    """
    if not file.exists():
        return
    with FileLock(f"{file}.adopting"):
        if not file.exists():
            return
        older = open_database(f"sqlite:///{file}")
        with older.connect() as source, engine.begin() as target:
            # A crash before the file was renamed leaves them in both.
            new = set(source.scalars(select(jobs.c.id))) - set(target.scalars(select(jobs.c.id)))
            for table, job_id, changes in (
                (jobs, "id", {"local": True, "idempotency_key": None}),
                (outcomes, "job_id", {}),
                (outbox, "job_id", {}),
            ):
                columns = [column.label(column.key) for column in table.c if column.name != "number"]
                for row in source.execute(select(*columns).order_by(*table.primary_key)).mappings():
                    if row[job_id] in new:
                        target.execute(insert(table).values({**row, **changes}))
            if new:
                _renumber_by_age(target)
        older.dispose()
        file.rename(f"{file}.adopted")


def _renumber_by_age(connection: Connection) -> None:
    """Number the jobs by age, below every number in use and so below all that are to come."""
    lowest = min(0, connection.execute(select(func.min(jobs.c.number))).scalar_one())
    by_age = select(jobs.c.id).order_by(jobs.c.created_at.desc(), jobs.c.number.desc())
    connection.execute(
        update(jobs).where(jobs.c.id == bindparam("job")),
        [{"job": job_id, "number": lowest - age} for age, job_id in enumerate(connection.scalars(by_age), 1)],
    )


REVISION = "0003"
_MIGRATION_LOCK = int.from_bytes(b"dimprobe")


class DatabaseDownError(DimprobeError):
    """The job database could not be opened."""


class _Now(FunctionElement[float]):
    type = sa.Double()
    inherit_cache = True


@compiles(_Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


NOW = _Now()
"""Seconds since the epoch by the database's clock, so that machines need not agree on the time."""


class SqlStore:
    """Runs single statements. What must happen together takes a transaction from the engine."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def _read(self, query: sa.Executable) -> sa.Result:
        with self._engine.connect() as connection:
            return connection.execute(query).freeze()()

    def _column(self, query: sa.Executable) -> list[Any]:
        return list(self._read(query).scalars())

    def _change(self, statement: sa.Executable) -> int:
        """Run a statement, and return how many rows it changed."""
        with self._engine.begin() as connection:
            return connection.execute(statement).rowcount


class LeasingStore(SqlStore):
    """A store that grants leases, which run out unless they are renewed."""

    def __init__(self, engine: sa.Engine, lease_seconds: float) -> None:
        super().__init__(engine)
        self._expiry = NOW + lease_seconds


def open_database(database_url: str) -> sa.Engine:
    """Connect, and bring the tables up to date if no other process has."""
    url = _parse(database_url)
    try:
        return _open_sqlite(url) if url.get_backend_name() == "sqlite" else _open_postgresql(url)
    except OSError as error:
        raise DimprobeError(
            f"Cannot open the job database: {error}. Correct DIMPROBE_DATABASE_URL."
        ) from None
    except DBAPIError as error:
        raise DatabaseDownError(
            f"Cannot open the job database {url.render_as_string(hide_password=True)}: {reason(error)}. "
            "Start it, or correct DIMPROBE_DATABASE_URL."
        ) from None


def reason(error: DBAPIError) -> str:
    """The driver's own words, without the statement."""
    return str(error.orig).strip().partition("\n")[0]


def _parse(database_url: str) -> sa.URL:
    try:
        url = sa.make_url(database_url)
    except (ArgumentError, ValueError):
        url = None
    if url and url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url and url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise DimprobeError(
        "DIMPROBE_DATABASE_URL names neither a SQLite file nor a PostgreSQL database. "
        "Set it like sqlite:////var/lib/dimprobe/jobs.db or postgresql://user:password@host/dimprobe."
    )


def _open_sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 30}, max_overflow=-1)
    with FileLock(f"{url.database}.lock"), engine.begin() as connection:
        # With a write-ahead log, a status request never waits for a writer.
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        # The driver begins no transaction for DDL, and a crash would leave half a schema.
        connection.exec_driver_sql("BEGIN")
        _migrate(connection)
    return engine


def _open_postgresql(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url, pool_pre_ping=True, connect_args={"connect_timeout": 5, "tcp_user_timeout": 15_000}
    )
    with engine.begin() as connection:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        _migrate(connection)
    return engine


def _migrate(connection: sa.Connection) -> None:
    found = None
    if sa.inspect(connection).has_table("dimprobe_version"):
        found = connection.scalar(sa.text("SELECT version_num FROM dimprobe_version"))
    if found == REVISION:
        return
    if found and found > REVISION:
        raise DimprobeError(
            f"The job database has format {found}, and this dimprobe knows only up to {REVISION}. "
            "Upgrade dimprobe on this machine."
        )
    # Alembic is slow to import, and needed once per upgrade.
    from alembic import command, config  # noqa: PLC0415

    alembic = config.Config(attributes={"connection": connection})
    alembic.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(alembic, "head")
