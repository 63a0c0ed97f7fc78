"""Indexes that keep the store quick with many or large runs, and how often a chunk's lease was lost."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("chunks", sa.Column("losses", sa.Integer, nullable=False, server_default="0"))
    is_open = sa.text("finished_at IS NULL")
    has_weights = sa.text("finished_at IS NULL AND weights IS NOT NULL")
    op.create_index("ix_runs_open", "runs", ["model", "state", "priority", "id"], postgresql_where=is_open)
    op.create_index(
        "ix_runs_weights", "runs", ["model", "state", "weights", "priority", "id"], postgresql_where=has_weights
    )
    op.create_index("ix_chunks_under_way", "chunks", ["run_id"], postgresql_where=sa.text("state <> 'pending'"))
    op.drop_index("ix_jobs_custom_id", "jobs")
    op.create_index("ix_jobs_custom_id", "jobs", ["run_id", "custom_id"], postgresql_where=sa.text("custom_id > ''"))
