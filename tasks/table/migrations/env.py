"""Alembic's entry point. `tasks.table.database` hands it a connection that holds the migration lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="dimprobe_version")
context.run_migrations()
