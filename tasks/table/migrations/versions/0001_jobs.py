"""Create the jobs, their outcomes, the MLflow outbox and the list of workers."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "jobs",
        sa.Column("number", serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("parent_id", sa.Text),
        sa.Column("idempotency_key", sa.Text, unique=True),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("treebank", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("time_limit", sa.Double, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("stage", sa.Text),
        sa.Column("done", sa.BigInteger, nullable=False),
        sa.Column("total", sa.BigInteger, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("error_field", sa.Text),
        sa.Column("ready", sa.Boolean, nullable=False),
        sa.Column("queue", sa.Text),
        sa.Column("sent_at", sa.Double),
        sa.Column("worker", sa.Text),
        sa.Column("lease", sa.Text),
        sa.Column("lease_expires", sa.Double),
        sa.Column("snapshot", sa.Text),
        sa.Column("logged", sa.Boolean, nullable=False),
        sa.Column("tracking_lease", sa.Text),
        sa.Column("tracking_lease_expires", sa.Double),
        sa.Column("tracking_error", sa.Text),
        sa.Column("experiment_id", sa.Text),
        sa.Column("run_id", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
    )
    op.create_index("jobs_by_kind", "jobs", ["kind", "number"])
    op.create_index("jobs_by_state", "jobs", ["state", "kind", "number"])
    op.create_index("jobs_by_parent", "jobs", ["parent_id", "number"])
    op.create_index("jobs_by_treebank", "jobs", ["treebank", "kind", "number"])
    op.create_index("jobs_by_model", "jobs", ["model", "kind", "number"])
    op.create_table(
        "outcomes",
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_table(
        "outbox",
        sa.Column("number", serial, primary_key=True),
        sa.Column("root_id", sa.Text, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("ending", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("queues", sa.JSON, nullable=False),
        sa.Column("expires", sa.Double, nullable=False),
    )
