"""What the tokens of runs have cost, and the budgets at which runs pause. Earlier usage has no price."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("runs", sa.Column("budget", sa.Numeric))
    op.add_column("snapshots", sa.Column("prices", sa.ARRAY(sa.Numeric)))
    for table in ("usage", "past_usage"):
        op.add_column(table, sa.Column("cost", sa.Numeric))
        op.add_column(table, sa.Column("priced_tokens", sa.BigInteger, nullable=False, server_default="0"))
