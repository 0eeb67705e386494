"""Give jobs names and tags, let local ones in, and note the runs to link to and to delete."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for column in (
        sa.Column("name", sa.Text),
        sa.Column("tags", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("rerun_of", sa.Text),
        sa.Column("local", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("workdir", sa.Text),
        sa.Column("result_runs", sa.JSON, nullable=False, server_default="[]"),
    ):
        op.add_column("jobs", column)
    op.create_index("jobs_by_name", "jobs", ["name", "number"])
    op.create_table(
        "erasures",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("due_at", sa.Double, nullable=False),
    )

    connection = op.get_bind()
    jobs = sa.table(
        "jobs",
        *map(sa.column, ["id", "kind", "name"]),
        sa.column("settings", sa.JSON),
        sa.column("result_runs", sa.JSON),
    )
    connection.execute(
        sa.update(jobs).where(jobs.c.kind == "study").values(name=jobs.c.settings["name"].as_string())
    )
    # One at a time, since together they may not fit in memory.
    for job_id in connection.scalars(sa.text("SELECT job_id FROM outcomes")).all():
        document = connection.scalar(
            sa.text("SELECT document FROM outcomes WHERE job_id = :id"), {"id": job_id}
        )
        runs = [
            result["run_id"] for result in json.loads(document).get("results", []) if result.get("run_id")
        ]
        connection.execute(sa.update(jobs).where(jobs.c.id == job_id).values(result_runs=runs[:40]))
