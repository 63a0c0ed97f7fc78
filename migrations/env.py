"""Runs the migrations in the transaction that `migrate_schema` opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="tokenmill_version")
context.run_migrations()
