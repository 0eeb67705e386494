"""The tables. A change here needs a migration, whose revision is the format's version.

Times are seconds since the epoch, on the database's clock.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
)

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
