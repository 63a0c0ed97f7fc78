"""What a run was made from, results that it took from another run, and the usage of runs that have been deleted."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("runs", sa.Column("source", sa.Text))
    op.add_column("runs", sa.Column("templates", sa.Text, nullable=False, server_default="{}"))
    op.add_column("runs", sa.Column("input_schema", sa.LargeBinary))
    op.add_column("runs", sa.Column("reuse", sa.Text))
    op.add_column("runs", sa.Column("former_name", sa.Text))
    op.add_column("usage", sa.Column("reused", sa.BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "past_usage",
        sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("worker", sa.Text, nullable=False),
        sa.Column("day", sa.Date, nullable=False),
        sa.Column("jobs", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_tokens", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Float, nullable=False),
    )
