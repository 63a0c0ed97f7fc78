"""Rounds of retries, sessions, workers' time, and tallies of how jobs ended."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# By pattern, since Postgres cannot take a value out of JSON that has a NUL anywhere. In users' text a quote is escaped.
_TALLY_RESULTS = r"""
    INSERT INTO tallies (run_id, worker, kind, label, count, example)
    SELECT run_id, '', 'finish_reason', found[1], count(*), NULL
    FROM results, regexp_matches(outcome, '"finish_reason":"(\w+)"', 'g') AS found
    WHERE run_id IN (SELECT id FROM runs) GROUP BY run_id, found[1]
    UNION ALL
    SELECT run_id, '', 'error', found[1], count(*), min(found[2])
    FROM results, regexp_matches(outcome, '"error":\{"code":"(\w+)","message":("([^"\\]|\\.)*")') AS found
    WHERE status = 'failed' AND run_id IN (SELECT id FROM runs) GROUP BY run_id, found[1]
"""


def upgrade() -> None:
    for table in ("runs", "jobs", "chunks"):
        op.add_column(table, sa.Column("round", sa.Integer, nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("retry_options", sa.Text))
    op.add_column("runs", sa.Column("session", sa.Text))
    op.add_column("chunks", sa.Column("prefers", sa.Text))
    op.add_column("usage", sa.Column("replaced", sa.BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "tallies",
        sa.Column("run_id", sa.BigInteger, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("worker", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("label", sa.Text, primary_key=True),
        sa.Column("count", sa.BigInteger, nullable=False),
        sa.Column("example", sa.Text),
    )
    op.create_table(
        "stints",
        sa.Column("run_id", sa.BigInteger, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("worker", sa.Text, primary_key=True),
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("setup", sa.Text, primary_key=True),
        sa.Column("seconds", sa.Float, nullable=False),
        sa.Column("has_results", sa.Boolean, nullable=False),
    )
    op.execute(_TALLY_RESULTS.replace(":", r"\:"))
